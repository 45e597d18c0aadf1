"""The noise prediction of the ControlNets and the UNet for one step, with classifier-free guidance."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import ControlNetModel, DiffusionPipeline
from torch import Tensor


def get_controlnets(pipe: DiffusionPipeline) -> list[ControlNetModel]:
    return list(getattr(pipe.controlnet, "nets", [pipe.controlnet]))


def predict_noise(
    pipe: DiffusionPipeline,
    latents: Tensor,
    timestep: Tensor,
    prompt_embeds: Tensor,
    *,
    mask_channels: Sequence[Tensor],
    conditions: list[Tensor],
    scales: list[float],
    image_embeds: list[Tensor] | None,
) -> Tensor:
    """`latents` is [B,4,h,w]. `prompt_embeds` has one row per guidance branch: 2 (negative first), or 1.

    The models' batch is the concatenation of the branches. `conditions` must match it, or have batch size 1.
    """
    batch_size, branch_count = len(latents), len(prompt_embeds)
    prompt_embeds = prompt_embeds.repeat_interleave(batch_size, dim=0)
    inputs: dict[str, Any] = {}
    if any(scales):
        is_multi, dtype = hasattr(pipe.controlnet, "nets"), pipe.controlnet.dtype
        down, middle = pipe.controlnet(
            latents.repeat(branch_count, 1, 1, 1).to(dtype),
            timestep,
            encoder_hidden_states=prompt_embeds.to(dtype),
            controlnet_cond=conditions if is_multi else conditions[0],
            conditioning_scale=scales if is_multi else scales[0],
            return_dict=False,
        )
        # Outputs are copied, here and below, because the next CUDA graph replay overwrites them.
        inputs["down_block_additional_residuals"] = [residual.to(latents.dtype, copy=True) for residual in down]
        inputs["mid_block_additional_residual"] = middle.to(latents.dtype, copy=True)
    if image_embeds is not None:
        image_embeds = [embeds[-branch_count:].repeat_interleave(batch_size, dim=0) for embeds in image_embeds]
        inputs["added_cond_kwargs"] = {"image_embeds": image_embeds}
    prediction = pipe.unet(
        torch.cat([latents, *mask_channels], dim=1).repeat(branch_count, 1, 1, 1),
        timestep,
        encoder_hidden_states=prompt_embeds.to(latents.dtype),
        cross_attention_kwargs=pipe.cross_attention_kwargs,
        **inputs,
    ).sample
    if branch_count == 1:
        return prediction.clone()
    negative, positive = prediction.chunk(2)
    return negative + pipe.guidance_scale * (positive - negative)
