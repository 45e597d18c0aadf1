"""The painter of `VideoControlNetPipeline`."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from ..compat import has_compiled_module, offload_models
from ..ops.images import to_image
from ..propagation.painter import PainterTraits, PaintRequest
from ..propagation.presets import Preset
from .conditioning import broadcast_per_controlnet, make_annotator, parse_control_inputs
from .crop import Crop
from .denoiser import predict_noise
from .denoising_loop import ControlSchedule, DenoisingConfig
from .options import GenerationOptions
from .painter import DiffusionPainter, GenerationResult, PreparedRequest, draw_random_seed, select_results
from .pipeline_signature import get_native_side
from .prompts import PromptSchedule, VideoPrompt, embed_prompts
from .samplers import activate_sampler, select_sampler
from .shared_layers import deduplicate_layer_calls
from .step_graphs import StepGraphs

GENERATOR_ADVANCE = 2**20  # draws from the caller's generator; more than a frame's noise, so that the next call differs


class ControlNetPainter(DiffusionPainter):
    def __init__(
        self, pipe: DiffusionPipeline, prompt: VideoPrompt, options: GenerationOptions, preset: Preset
    ) -> None:
        if sum(value is not None for value in (prompt, options.shot_prompts or None, options.prompt_embeds)) != 1:
            raise ValueError("Pass exactly one of `prompt`, `shot_prompts` and `prompt_embeds`.")
        self._pipe, self._options, self._prompts = pipe, options, PromptSchedule(prompt, options.shot_prompts)
        sampler = select_sampler(pipe, preset, options.num_inference_steps, options.guidance_scale)
        if int(sampler.steps * options.strength) < 1:
            raise ValueError(f"{sampler.steps} steps at strength {options.strength} leave no step to run.")
        conditions, count = options.conditions or pipe.config.conditions, pipe.controlnet_count
        controls = parse_control_inputs("conditions", conditions, options.conditioning_frames, count)
        schedules, depth = _parse_control_schedules(options, count), (pipe.depth_estimator, pipe.depth_processor)
        annotators = [make_annotator(control, pipe.execution_device, depth) for control in controls]
        generator = options.generator[0] if isinstance(options.generator, list) else options.generator
        generator = generator or torch.Generator().manual_seed(draw_random_seed())
        image_embeds = _embed_ip_adapter_image(pipe, options.ip_adapter_image)
        super().__init__(annotators, pipe.masker, generator, fresh_noise=preset.fresh_noise)
        torch.rand(GENERATOR_ADVANCE, generator=generator, device=generator.device)

        self._config = DenoisingConfig(options, sampler, schedules, image_embeds)
        self._overscan = preset.overscan if options.latents is None else 0  # `latents` has the frame's size
        self._graphs = StepGraphs()
        self._inspected_gop_start: int | None = None
        self._prompt_cache: dict[str, tuple[Tensor, ...]] = {}
        is_invariant = options.strength == 1 and all(control.is_illumination_invariant for control in controls)
        self.traits = PainterTraits(
            is_aligned=True,
            is_illumination_invariant=is_invariant,
            repaint_at=self._prompts.change_indices,
            accepts_batches=True,
        )

    def _select_crop(self, request: PaintRequest) -> Crop:
        cell_size, noise, side = self._pipe.vae_scale_factor, self._options.latents, get_native_side(self._pipe) or 0
        make_crop = partial(Crop.from_mask, native_side=side, cell_size=cell_size, overscan=self._overscan)
        crop, full_frame = make_crop(request.edit), make_crop(np.ones_like(request.edit))
        if noise is not None and noise.shape[-2:] == tuple(-(-length // cell_size) for length in full_frame.shape):
            crop = full_frame  # the caller's noise covers the full frame, including any letterbox
        return crop.restrict_to_repair(request.mask) if request.is_repair else crop

    def _compose_initial_image(self, request: PaintRequest) -> np.ndarray:
        if self._options.strength == 1:
            return request.canvas
        return np.where(request.holes[..., None], request.source, request.canvas)

    def _run_model(self, batch: list[PreparedRequest]) -> list[GenerationResult]:
        pipe, request = self._pipe, batch[0].request
        if request.gop_start != self._inspected_gop_start:
            self._inspect_models()
            self._inspected_gop_start = request.gop_start
        embeddings = self._embed_prompt(batch[0].prompt)
        # Compiling for the repair sizes would take minutes and save seconds.
        stance = torch.compiler.set_stance("force_eager") if request.is_repair else nullcontext()
        predict = self._graphs if self._can_replay and (request.is_repair or not self._is_compiled) else predict_noise
        with (
            activate_sampler(pipe, self._config.sampler),
            deduplicate_layer_calls(self._eager_models, len(batch)),
            stance,
        ):
            offload_models(pipe)
            latents = pipe.denoise_latents(batch, embeddings, self._config, predict)
            offload_models(pipe)
            decoded = pipe.vae.decode((latents / pipe.vae.config.scaling_factor).to(pipe.vae.dtype)).sample
        finite_flags = decoded.isfinite().flatten(1).all(dim=1).tolist()
        _, blocked_flags = pipe.run_safety_checker(decoded.nan_to_num(), latents.device, latents.dtype)
        return select_results(map(to_image, (decoded.float() / 2 + 0.5).split(1)), finite_flags, blocked_flags)

    def _inspect_models(self) -> None:
        """Runs once per GoP: it costs as much as a repair step, and streams pause only between GoPs."""
        pipe, options, models = self._pipe, self._options, (self._pipe.unet, self._pipe.controlnet)
        if pipe.execution_device.type == "cpu":
            _align_weight_memory(*models)
        self._eager_models = [model for model in models if not has_compiled_module(model)]
        self._is_compiled = len(self._eager_models) < len(models)
        self._can_replay = (
            options.cuda_graphs
            and options.callback_on_step_end is None  # a callback may modify the models between steps
            and set(options.cross_attention_kwargs or ()) <= {"scale"}
            and self._graphs.refresh_cache(pipe)
        )

    def _embed_prompt(self, prompt: str) -> tuple[Tensor, ...]:
        """Return the positive and negative embeddings. Only those of the most recent prompt are cached."""
        if prompt not in self._prompt_cache:
            pipe, options = self._pipe, self._options
            lora_scale = (options.cross_attention_kwargs or {}).get("scale")
            if options.prompt_embeds is None and options.negative_prompt_embeds is None:
                embeddings = tuple(embed_prompts(pipe, prompt, options.negative_prompt, lora_scale).values())
            else:
                inputs = (options.negative_prompt, options.prompt_embeds, options.negative_prompt_embeds)
                embeddings = pipe.encode_prompt(prompt, pipe.execution_device, 1, True, *inputs, lora_scale=lora_scale)
            self._prompt_cache = {prompt: embeddings}
        return self._prompt_cache[prompt]


def _parse_control_schedules(options: GenerationOptions, controlnet_count: int) -> list[ControlSchedule]:
    names = ("controlnet_conditioning_scale", "control_guidance_start", "control_guidance_end")
    scales, starts, ends = (broadcast_per_controlnet(name, getattr(options, name), controlnet_count) for name in names)
    for start, end in zip(starts, ends, strict=True):
        if not 0 <= start < end <= 1:
            raise ValueError(
                f"Expected 0 <= `control_guidance_start` < `control_guidance_end` <= 1, got {start}, {end}."
            )
    return list(map(ControlSchedule, map(float, scales), starts, ends))


def _embed_ip_adapter_image(pipe: DiffusionPipeline, image: Any) -> list[Tensor] | None:
    has_adapter = pipe.unet.config.encoder_hid_dim_type == "ip_image_proj"
    if has_adapter != (image is not None):
        raise ValueError("`ip_adapter_image` must be passed if and only if `load_ip_adapter` has loaded an adapter.")
    return pipe.prepare_ip_adapter_image_embeds(image, None, pipe.execution_device, 1, True) if has_adapter else None


def _align_weight_memory(*models: torch.nn.Module) -> None:
    """Memory-mapped weights may be unaligned, which changes the rounding of matrix-vector products on some CPUs."""
    for model in models:
        for weight in model.parameters():
            if weight.ndim == 2 and weight.data_ptr() % 64:
                with torch.inference_mode(weight.is_inference()):  # an inference tensor must remain one, and vice versa
                    weight.data = weight.detach().clone()
