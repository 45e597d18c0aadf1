"""The backend for templates that name a diffusers pipeline."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from diffusers import DiffusionPipeline

from ..compat import get_execution_device
from ..diffusion.conditioning import DepthComponents, align_conditioning_frames
from ..diffusion.options import split_stream_options
from ..diffusion.pipeline_signature import NEUTRAL_ARGUMENT_VALUES, PipelineSignature, get_native_side
from ..diffusion.prompts import VideoPrompt
from ..engine.propagate import propagate_with_config
from ..flow.estimator import FlowEstimator
from ..hub.diffusers_pipelines import load_diffusers_pipeline
from ..hub.template_format import PipelineTemplate
from ..propagation.output import OutputFrame
from ..propagation.presets import get_preset
from .painter import DiffusersPainter


class DiffusersTranslator:
    """A `Backend` that combines `pipe`, a diffusers pipeline, with its template's settings and a flow estimator."""

    def __init__(
        self,
        pipe: DiffusionPipeline,
        template: PipelineTemplate,
        flow: FlowEstimator,
        depth: DepthComponents | None = None,
    ) -> None:
        self.pipe, self.template, self.flow, self.depth = pipe, template, flow, depth
        self._signature = PipelineSignature.from_class(type(pipe))
        self._conditions = "+".join(net["condition"] for net in template.controlnets)
        self.set_progress_bar_config(disable=True)  # the pipeline would show one bar per image

    @classmethod
    def from_template(
        cls,
        template: str | os.PathLike[str] | PipelineTemplate,
        *,
        base: str | os.PathLike[str] | None = None,
        flow: Any = None,
        dtype: torch.dtype = torch.float32,
        **from_pretrained_options: Any,
    ) -> Self:
        """Load "sdxl", "flux-klein", "qwen-edit" or a JSON file. See `VideoControlNetPipeline.from_template`.

        Raises:
            OSError: A model could not be fetched.
            ValueError: The template has no "pipeline" field, or `base` belongs to another model family.
        """
        return cls(*load_diffusers_pipeline(template, base, flow, dtype, from_pretrained_options))

    @property
    def components(self) -> dict[str, Any]:
        return self.pipe.components | {"flow": self.flow, "depth_estimator": self.depth and self.depth[0]}

    @property
    def fingerprint_settings(self) -> list[Any]:
        template, guidance_scale = self.template, self.template.guidance_scale
        if guidance_scale is None:
            guidance_scale = self._signature.defaults.get(self._signature.guidance_argument)
        return [self._conditions, guidance_scale, self.pipeline_name, template.steps, template.control_scale]

    @property
    def pipeline_name(self) -> str:
        return type(self.pipe).__name__

    @property
    def execution_device(self) -> torch.device:
        return get_execution_device(self.pipe)

    @property
    def denoiser_dtype(self) -> torch.dtype:
        """`pipe.dtype` may be that of the VAE, which SDXL upcasts."""
        return (getattr(self.pipe, "unet", None) or self.pipe.transformer).dtype

    @property
    def controlnet_count(self) -> int:
        return len(self.template.controlnets)

    @property
    def default_strength(self) -> float:
        return self._signature.resolve_call_options({}, is_distilled=False).get("strength", 1)

    def supports_feature(self, feature: str) -> bool:
        return self._signature.supports_feature(feature, self.pipe.config)

    def set_progress_bar_config(self, **options: Any) -> None:
        self.pipe.set_progress_bar_config(**options)

    def to(self, device: torch.device | str) -> Self:
        self.pipe.to(device)
        return self

    def stream(
        self,
        video: Iterable[Any],
        prompt: VideoPrompt = None,
        *,
        conditions: Any = None,
        conditioning_frames: Any = None,
        generator: torch.Generator | None = None,
        **options: Any,
    ) -> Iterator[OutputFrame]:
        """Lazily yield the frames. `options` are those of `propagate`, of `DiffusersPainter` and of the pipeline."""
        config, options = split_stream_options({"flow": self.flow, "device": self.execution_device} | options)
        if config.repair is None and get_preset(config.preset).repair is None:
            config = replace(config, repair=self.template.repair)
        for model in (self.flow, *(self.depth or ())):
            if isinstance(model, torch.nn.Module):
                model.to(self.execution_device)  # these are small, and are never offloaded
        # A UNet degrades below its training resolution. A transformer supports any size, and smaller is faster.
        side = None if hasattr(self.pipe, "unet") else get_native_side(self.pipe)
        defaults = {
            "num_inference_steps": self.template.steps,
            "guidance_scale": self.template.guidance_scale,
            "controlnet_conditioning_scale": self.template.control_scale,
            "seed": generator and generator.initial_seed(),
            "condition": conditions or self._conditions or None,
            "conditioning_frames": align_conditioning_frames(video, conditioning_frames, self.controlnet_count),
            "depth": self.depth,
            "overscan": get_preset(config.preset).overscan,
            "native_area": side and min(side**2, config.max_area),
        }
        options = {name: value for name, value in options.items() if not self._is_ignorable(name, value)}
        options = {name: value for name, value in [*defaults.items(), *options.items()] if value is not None}
        return propagate_with_config(video, replace(config, painter=DiffusersPainter(self.pipe, prompt, **options)))

    def _is_ignorable(self, name: str, value: Any) -> bool:
        """Whether the pipeline lacks the argument, and omitting it does not change the output."""
        is_neutral = name in NEUTRAL_ARGUMENT_VALUES and value == NEUTRAL_ARGUMENT_VALUES[name]
        return not self._signature.accepts(name) and (is_neutral or name == "callback_on_step_end")
