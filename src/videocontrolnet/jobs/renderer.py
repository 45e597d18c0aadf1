"""Converts a job's settings into calls of a backend or, without one, of the propagation engine."""

import copy
import math
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import torch

from ..components.diffusion.backend import Backend
from ..components.diffusion.prompts import PromptSchedule
from ..components.engine.propagate import propagate
from ..components.flow.cache import CachedFlow
from ..components.flow.dis import DisEstimator
from ..components.flow.estimator import FlowEstimator
from ..components.footage.scene_detection import mark_shots
from ..components.footage.source_frames import DEFAULT_MAX_AREA, read_frames
from ..components.propagation.output import Checkpoint, OutputFrame
from .capabilities import check_backend_options
from .devices import choose_device
from .inputs import Inputs
from .listener import Listener
from .provenance import compute_fingerprint, compute_model_digest
from .settings import Job, is_option_set


class Renderer:
    """Holds the loaded models. The listener can cancel between frames and, without CUDA graphs, between steps."""

    def __init__(self, job: Job, pipe: Backend | None, *, local_rank: int, listener: Listener) -> None:
        self._raise_if_cancelled, self._log_once = listener.raise_if_cancelled, cache(listener.on_note)
        self.device = choose_device(job.device, local_rank) if pipe is None else pipe.execution_device
        if pipe is None and job.template is not None:
            from .models import load_pipeline  # imports diffusers, which takes seconds

            pipe = load_pipeline(job, self.device)
        self.pipe, self.flow = pipe, load_job_flow(job, self.device) if pipe is None else pipe.flow
        if pipe is not None:
            pipe.set_progress_bar_config(disable=True)
            check_backend_options(job, pipe)

    def describe_models(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the models' and device's entries of the resume fingerprint, with and without the safety checker."""
        pipe, device = self.pipe, self.device.type
        if pipe is None:
            return ({"models": compute_model_digest(self.flow), "device": device},) * 2
        digests = {name: compute_model_digest(model) for name, model in pipe.components.items() if model is not None}
        runtime = {"device": device, "dtype": str(pipe.denoiser_dtype).removeprefix("torch.")}
        description = {"models": compute_fingerprint([digests, pipe.fingerprint_settings])} | runtime
        digests.pop("safety_checker", None)
        return description, description | {"models": compute_fingerprint([digests, pipe.fingerprint_settings])}

    def find_shots(self, inputs: Inputs) -> list[range]:
        video = self._poll_cancellation(inputs.video)
        frames = mark_shots(read_frames(video, None, feather=0, max_area=get_max_area(inputs.job)))
        starts = [start for start, _ in groupby(frame.shot.start for frame in frames)]
        return list(map(range, starts, [*starts[1:], len(inputs.video)]))

    def stream(
        self, inputs: Inputs, *, shots: Collection[int], resume: tuple[int, Mapping[str, np.ndarray]] | None
    ) -> Generator[OutputFrame]:
        """Yield the frames of `shots`, with records. `resume` is a keyframe index in the first, and its checkpoint."""
        options: dict[str, Any] = {"shots": shots, "keyframes": inputs.keyframes, "mask": self._iterate_masks(inputs)}
        if resume is not None:
            options["resume"] = Checkpoint(resume[0], {name: torch.tensor(array) for name, array in resume[1].items()})
        yield from self._render_frames(inputs.indexed_job, inputs.video, inputs.conditions, inputs.reference, **options)

    def render_previews(self, inputs: Inputs, shots: list[range]) -> Iterator[OutputFrame]:
        """Yield the first frame of every shot, identical to that of `stream`, in one pass over the video."""
        job, opaque = inputs.indexed_job, inputs.opaque_keyframe_indices
        layers = inputs.keyframes.keys() - opaque
        sequences = (inputs.video, self._iterate_masks(inputs), *inputs.conditions)
        iterators = [None if images is None else enumerate(images) for images in sequences]
        for shot_index, shot in enumerate(shots):
            # Only a shot's first opaque keyframe and its first layer are propagated back to its first frame.
            first_indices = (min(filter(shot.__contains__, group), default=shot.start) for group in (opaque, layers))
            span = range(shot.start, max(first_indices) + 1)
            keyframes = {index - shot.start: inputs.keyframes[index] for index in inputs.keyframes if index in span}
            video, masks, *conditions = (iterator and _read_range(span, iterator) for iterator in iterators)
            prompt = PromptSchedule(job.prompts_by_frame or None, job.shot_prompt).get_prompt(shot.start, shot_index)
            shot_job = replace(job, prompt=prompt, prompt_at=(), shot_prompt=())
            frames = self._render_frames(shot_job, video, conditions, inputs.reference, keyframes=keyframes, mask=masks)
            yield replace(next(frames), index=shot.start, shot=shot_index)

    def _poll_cancellation(self, video: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for frame in video:
            self._raise_if_cancelled()
            yield frame

    def _iterate_masks(self, inputs: Inputs) -> Iterable[np.ndarray] | None:
        return inputs.iterate_masks(flow=self.flow, device=self.device, on_note=self._log_once)

    def _render_frames(
        self, job: Job, video: Any, conditions: list[Any], reference_image: Any, **options: Any
    ) -> Iterator[OutputFrame]:
        options |= build_engine_options(job, self.flow) | {"records": True}
        frames = self._poll_cancellation(video)
        if self.pipe is None:
            return propagate(frames, device=self.device, layer_only=job.layer_only, **options)

        def on_step_end(*_: Any) -> dict[str, Any]:
            self._raise_if_cancelled()
            return {}

        options |= _omit_unset(
            prompt=job.prompts_by_frame or None,
            shot_prompts=job.shot_prompt,
            negative_prompt=job.negative_prompt,
            num_inference_steps=job.steps,
            guidance_scale=job.guidance_scale,
            strength=job.strength,
            conditions=job.condition,
            conditioning_frames=conditions[0] if len(conditions) == 1 else conditions,
            controlnet_conditioning_scale=job.control_scale,
            control_guidance_start=job.control_start,
            control_guidance_end=job.control_end,
            cuda_graphs=job.cuda_graphs or None,
            callback_on_step_end=None if job.cuda_graphs else on_step_end,  # a callback disables graph replay
        )
        # A CPU generator makes the noise independent of the device.
        generator = torch.Generator().manual_seed(job.seed or 0)
        return self.pipe.stream(frames, generator=generator, ip_adapter_image=reference_image, **options)


def load_job_flow(job: Job, device: torch.device) -> FlowEstimator:
    """Load the flow estimator of a job without a backend. DIS does not import diffusers."""
    if job.flow is None or job.flow == "dis":
        return DisEstimator()
    from ..components.hub.templates import load_flow

    flow = load_flow(job.flow)
    if isinstance(flow, torch.nn.Module):
        flow.to(device)
    return flow


def build_engine_options(job: Job, flow: Any) -> dict[str, Any]:
    """Return the arguments common to `plan`, `propagate` and `stream`. `flow` is shared, so it is not modified."""
    if job.half_flow and "half_precision" in getattr(flow, "config", ()):
        flow = copy.copy(flow)
        flow.register_to_config(half_precision=True)
    flow = flow if job.flow_cache is None else CachedFlow(flow, job.flow_cache)
    optional = _omit_unset(gop_size=job.gop_size, repair=job.repair, mask_feather=job.mask_feather)
    return {"preset": job.preset, "max_area": get_max_area(job), "flow": flow, **optional}


def get_max_area(job: Job) -> int:
    return math.prod(job.size) if job.size else DEFAULT_MAX_AREA


def _omit_unset(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if is_option_set(value)}


def _read_range(span: range, indexed_images: Iterator[tuple[int, np.ndarray]]) -> Iterator[np.ndarray]:
    """Yield the images whose indices are in `span`, without consuming later ones."""
    for index, image in indexed_images:
        if index in span:
            yield image
        if index == span[-1]:
            return
