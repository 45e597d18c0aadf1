"""Opening and validating a job's input files before any model is loaded."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ..media.formats import Encoding, choose_encoding
from ..media.frame_sequence import FrameSequence
from ..media.video import Video
from ..pictures import KeyframeFiles, read_conditions, read_masks, read_picture
from ..reading import open_video
from .settings import HUB_PREFIX, MISSING_PROMPT_MESSAGE, Job


@dataclass(frozen=True)
class Inputs:
    job: Job  # uses frame numbers; all other fields use zero-based indices
    video: Video
    keyframes: Mapping[int, np.ndarray]
    mask: np.ndarray | FrameSequence | None
    conditions: list[FrameSequence | None]
    reference: np.ndarray | None

    @property
    def encoding(self) -> Encoding:
        job = self.job
        return choose_encoding(job.output, like=self.video, codec=job.codec, quality=job.quality, alpha=job.layer_only)

    @cached_property
    def opaque_keyframe_indices(self) -> list[int]:
        from ..components.user_keyframes.roles import is_layer

        return [index for index, image in self.keyframes.items() if not is_layer(image)]

    @property
    def indexed_job(self) -> Job:
        return _convert_frame_numbers(self.job, self.video)

    def find_edited_frames(self) -> Collection[int]:
        """Return the indices of the frames that are known to be edited without running mask tracking."""
        job, indices = self.job, range(len(self.video))
        if job.click or job.box or job.track_mask is not None:
            return indices if job.invert_mask else [self.indexed_job.track_mask or 0]
        masks = self.iterate_masks(flow=None, device=None)
        return indices if masks is None else [index for index, mask in zip(indices, masks, strict=False) if mask.any()]

    def iterate_masks(
        self, *, flow: Any, device: Any, on_note: Callable[[str], object] = warnings.warn
    ) -> Iterable[np.ndarray] | None:
        """Return a new iterator of per-frame uint8 [H,W] masks, or None if the full frame is edited."""
        job, frame = self.job, self.indexed_job.track_mask or 0
        masks: Iterable[np.ndarray]
        if job.click or job.box:
            from ..components.hub.library_warnings import suppress_loading_progress
            from ..segmenting import segment

            with suppress_loading_progress():
                masks = segment(self.video, points=job.click, box=job.box, frame=frame, device=device, on_note=on_note)
        elif self.mask is None:
            return None
        elif job.track_mask is not None:
            from ..tracking import track_mask

            masks = track_mask(self.video, self.mask, frame=frame, flow=flow, device=device, on_note=on_note)
        else:
            masks = self.mask if isinstance(self.mask, FrameSequence) else repeat(self.mask)
        return (255 - mask for mask in masks) if job.invert_mask else iter(masks)

    def check_aspect_ratios(self) -> None:
        """Separate from `open_inputs` because it imports torch."""
        from ..components.ops.images import check_aspect_ratio

        job, numbers = self.job, self.video.numbers
        conditions = zip((f"{path}: the condition" for path in job.condition_frames), self.conditions, strict=True)
        keyframes = ((f"{job.keyframes}: keyframe {numbers[index]}", image) for index, image in self.keyframes.items())
        for label, images in chain([(f"{job.mask}: the mask", self.mask)], conditions, keyframes):
            if images is not None:
                first_image = next(iter(images)) if isinstance(images, FrameSequence) else images
                check_aspect_ratio(first_image, (self.video.height, self.video.width), label)


def open_inputs(job: Job) -> Inputs:
    if job.fps is not None and job.source.is_file():
        raise ValueError(f"{job.source}: --fps applies only to a directory of frames, not to a file")
    video = open_video(job.source, start=job.start, end=job.end, rate=24 if job.fps is None else job.fps)
    keyframes = KeyframeFiles(job.keyframes, video) if job.keyframes else {}
    _convert_frame_numbers(job, video)  # raises for a frame number outside the video
    _check_selection(job, video)
    for name in _list_weight_files(job):
        _check_weight_file(name)
    conditions = [read_conditions(path, video) if path else None for path in job.condition_frames]
    reference = read_picture(job.reference_image) if job.reference_image else None
    mask = read_masks(job.mask, video) if job.mask else None
    if job.track_mask is not None and isinstance(mask, FrameSequence):
        raise ValueError(f"{job.mask}: --track-mask requires a single image, not a directory or a video")
    return Inputs(job, video, keyframes, mask, conditions, reference)


def list_input_paths(job: Job) -> list[Path]:
    media = (job.source, job.mask, job.keyframes, job.reference_image, *job.condition_frames)
    models = (job.template, job.model, job.vae, job.flow, *dict(job.controlnet), *_list_weight_files(job))
    return [*filter(None, media), *(Path(name) for name in models if name and os.path.isfile(name))]  # noqa: PTH113


def _list_weight_files(job: Job) -> list[str]:
    return [*job.lora, *job.textual_inversion, *([job.ip_adapter] if job.ip_adapter else [])]


def _convert_frame_numbers(job: Job, video: Video) -> Job:
    """Return `job` with its frame numbers converted to indices into `video`."""
    prompt_at = [(video.get_index(number, "--prompt-at"), text) for number, text in job.prompt_at]
    if prompt_at and job.prompt is None and 0 not in dict(prompt_at):
        raise ValueError(MISSING_PROMPT_MESSAGE)
    track_mask = job.track_mask and video.get_index(job.track_mask, "--track-mask")  # 0 always means the first frame
    return replace(job, prompt_at=prompt_at, track_mask=track_mask)


def _check_selection(job: Job, video: Video) -> None:
    bounds = f"the {video.width}×{video.height} frame"
    for x, y in job.click:
        if not (0 <= x < video.width and 0 <= y < video.height):
            raise ValueError(f"{video.path}: --click {x},{y} is outside {bounds}")
    if job.box:
        left, top, right, bottom = job.box
        if not (0 <= left < right <= video.width and 0 <= top < bottom <= video.height):
            raise ValueError(f"{video.path}: --box must have X0 < X1 and Y0 < Y1 within {bounds}, got {job.box}")


def _check_weight_file(name: str) -> None:
    if not name.endswith(".safetensors"):
        raise ValueError(f"{name}: only .safetensors files are supported, because other formats can execute code")
    if name.startswith(HUB_PREFIX):
        if name.count("/") < 4:
            raise ValueError(f"{name}: a Hub file must have the form {HUB_PREFIX}OWNER/REPO/PATH")
        return
    if not Path(name).is_file():
        raise FileNotFoundError(f"{name}: no such file")
    try:
        safe_open(name, framework="numpy")
    except SafetensorError as error:
        raise ValueError(f"{name}: invalid or truncated safetensors file ({error})") from error
