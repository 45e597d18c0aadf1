"""The keyword arguments of `stream`, which are the fields of `PropagationConfig` and of `GenerationOptions`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ..engine.config import PropagationConfig


@dataclass(frozen=True, kw_only=True, eq=False)
class GenerationOptions:
    """`VideoControlNetPipeline.__call__` documents these fields."""

    height: int | None = None
    width: int | None = None
    shot_prompts: Sequence[str] | None = None
    negative_prompt: str | None = None
    prompt_embeds: Tensor | None = None
    negative_prompt_embeds: Tensor | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    strength: float = 1.0
    eta: float = 0.0
    generator: torch.Generator | list[torch.Generator] | None = None
    latents: Tensor | None = None
    conditions: Any = None
    conditioning_frames: Any = None
    controlnet_conditioning_scale: float | Sequence[float] = 1.0
    control_guidance_start: float | Sequence[float] = 0.0
    control_guidance_end: float | Sequence[float] = 1.0
    ip_adapter_image: Any = None
    cross_attention_kwargs: dict[str, Any] | None = None
    callback_on_step_end: Callable[..., dict[str, Any]] | None = None
    callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",)
    cuda_graphs: bool = False
    output_type: str = "pil"

    def __post_init__(self) -> None:
        if not 0 < self.strength <= 1:
            raise ValueError(f"`strength` must be in (0, 1], got {self.strength}.")
        if self.latents is not None and self.strength < 1:
            raise ValueError(f"`latents` is pure noise and requires `strength=1`, got {self.strength}.")
        if isinstance(self.generator, list) and len(self.generator) != 1:
            raise ValueError(f"`generator` must be a single generator, got a list of {len(self.generator)}.")

    @property
    def callback_tensor_names(self) -> Sequence[str]:
        return getattr(self.callback_on_step_end, "tensor_inputs", self.callback_on_step_end_tensor_inputs)


def split_stream_options(options: Mapping[str, Any]) -> tuple[PropagationConfig, dict[str, Any]]:
    """Return the engine's configuration and the remaining keyword arguments."""
    if "painter" in options:
        raise TypeError("stream() got an unexpected keyword argument 'painter'")
    remaining = dict(options)
    engine = {field.name: remaining.pop(field.name) for field in fields(PropagationConfig) if field.name in options}
    return PropagationConfig(**engine), remaining
