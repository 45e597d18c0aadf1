"""The Stable Diffusion 1.5 architecture with random weights, which has the real compute cost but outputs noise.

Run as a module, it translates three 960×540 frames with two denoising steps.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, ControlNetModel, DDIMScheduler, UNet2DConditionModel
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import save_file
from transformers import CLIPConfig, CLIPImageProcessor, CLIPTextConfig, CLIPTextModel

from training.prompts import build_tokenizer
from videocontrolnet import VideoControlNetPipeline

from .paired_clips import make_paired_clips

LCM_RANK = 64
LCM_LAYERS = (
    *("to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"),
    *("conv1", "conv2", "conv_shortcut", "samplers.0.conv", "time_emb_proj"),
)


def build_components(device: str, dtype: torch.dtype) -> dict[str, Any]:
    text_config = CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    with torch.device(device):
        models = {
            "unet": UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
            "controlnet": ControlNetModel(cross_attention_dim=768),
            "text_encoder": CLIPTextModel(text_config),
            "vae": AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                block_out_channels=(128, 256, 512, 512),
                layers_per_block=2,
                sample_size=512,
            ),
        }
    return {name: model.to(dtype).eval() for name, model in models.items()} | {
        "tokenizer": build_tokenizer(),
        "scheduler": DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1),
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }


def build_safety_components(device: str, dtype: torch.dtype) -> dict[str, Any]:
    """The checker's thresholds are initialized to 1, so it flags no image."""
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24}
    config = CLIPConfig(vision_config=vision | {"patch_size": 14}, projection_dim=768)
    with torch.device(device):
        checker = StableDiffusionSafetyChecker(config)
    return {"safety_checker": checker.to(dtype).eval(), "feature_extractor": CLIPImageProcessor()}


def build_pipeline(components: dict[str, Any], **options: Any) -> Any:
    defaults: dict[str, Any] = dict.fromkeys(VideoControlNetPipeline._optional_components)
    return VideoControlNetPipeline(**defaults | components | options)


def write_lcm_lora(unet: Any, directory: Path) -> None:
    """Write a random LoRA with the rank and target layers of the published LCM-LoRA."""
    tensors = {}
    for name, layer in unet.named_modules():
        if name.endswith(LCM_LAYERS):
            out_channels, in_channels, *kernel_size = layer.weight.shape
            tensors[f"unet.{name}.lora_A.weight"] = 1e-3 * torch.randn(LCM_RANK, in_channels, *kernel_size)
            tensors[f"unet.{name}.lora_B.weight"] = 1e-3 * torch.randn(out_channels, LCM_RANK, *[1] * len(kernel_size))
    save_file(tensors, directory / "pytorch_lora_weights.safetensors")


def select_device() -> tuple[str, torch.dtype]:
    return ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    clip = make_paired_clips(3, size=(960, 540), pan=(6, 0))[0]
    pipe = build_pipeline(build_components(*select_device()))
    result = pipe(clip, "a swan", num_inference_steps=2, output_type="np")
    print(result.frame_types, result.frames.shape, f"values {result.frames.min():.2f} to {result.frames.max():.2f}")
