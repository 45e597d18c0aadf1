"""Selection of the scheduler, step count and guidance scale."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from diffusers import DDIMScheduler, DiffusionPipeline, DPMSolverMultistepScheduler, LCMScheduler, SchedulerMixin

from ..compat import has_offload_hook, replace_attribute
from ..propagation.presets import Preset
from .attention_memory import limit_attention_memory
from .lcm_lora import LoraLayer, load_lcm_lora, merge_lora_weights, register_lora_hooks

DEFAULT_STEP_COUNT = 20
LCM_STEP_COUNT = 4
LCM_GUIDANCE_SCALE = 1.0  # guidance is distilled into the LoRA


class Sampler(NamedTuple):
    scheduler: SchedulerMixin
    steps: int
    guidance_scale: float
    lcm_lora: list[LoraLayer] | None = None


def select_sampler(pipe: DiffusionPipeline, preset: Preset, steps: int | None, guidance_scale: float | None) -> Sampler:
    """DPM-Solver replaces only DDIM, the templates' default, and only if `steps` is None."""
    scheduler, default_guidance = pipe.scheduler, pipe.config.default_guidance_scale
    sampler = Sampler(scheduler, DEFAULT_STEP_COUNT, default_guidance)
    if isinstance(scheduler, LCMScheduler):
        sampler = Sampler(scheduler, LCM_STEP_COUNT, LCM_GUIDANCE_SCALE)
    elif preset.use_lcm and (lora := load_lcm_lora(pipe)):
        sampler = Sampler(LCMScheduler.from_config(scheduler.config), LCM_STEP_COUNT, LCM_GUIDANCE_SCALE, lora)
    elif preset.solver_steps is not None and steps is None and isinstance(scheduler, DDIMScheduler):
        # With so few steps, DDIM's default spacing, "leading", would skip the noisiest tenth of the schedule.
        spacing = "trailing" if scheduler.config.timestep_spacing == "trailing" else "linspace"
        solver = DPMSolverMultistepScheduler.from_config(scheduler.config, timestep_spacing=spacing)
        sampler = Sampler(solver, preset.solver_steps, default_guidance)
    sampler = sampler if steps is None else sampler._replace(steps=steps)
    return sampler if guidance_scale is None else sampler._replace(guidance_scale=guidance_scale)


def compute_noise_weights(scheduler: SchedulerMixin, timestep: torch.Tensor) -> list[float]:
    """Return the weights of the clean latents and the noise at `timestep` [1]. Empty means after the last step."""
    return scheduler.add_noise(*torch.eye(2)[:, None], timestep)[0].tolist() if len(timestep) else [1.0, 0.0]


@contextmanager
def activate_sampler(pipe: DiffusionPipeline, sampler: Sampler) -> Iterator[None]:
    """Enter once per batch, so that a paused stream does not affect other calls.

    Inherited pipeline methods and user callbacks read the scheduler from `pipe.scheduler`.
    """
    # Offloaded weights are unavailable until their layer runs, and offloading implies too little memory for a backup.
    apply_lora = register_lora_hooks if has_offload_hook(pipe.unet) else merge_lora_weights
    lora = nullcontext() if sampler.lcm_lora is None else apply_lora(pipe.unet, sampler.lcm_lora)
    with replace_attribute(pipe, "scheduler", sampler.scheduler), limit_attention_memory(pipe), lora:
        yield
