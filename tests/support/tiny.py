"""Pipelines with Stable Diffusion's architecture and a few thousand random weights."""

from dataclasses import replace

import torch
from diffusers import AutoencoderKL, ControlNetModel, DDIMScheduler, UNet2DConditionModel
from diffusers.models.attention_processor import Attention
from peft import LoraConfig, get_peft_model_state_dict
from transformers import (
    CLIPImageProcessor,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPVisionConfig,
    CLIPVisionModelWithProjection,
)

from training.prompts import build_tokenizer
from videocontrolnet import PRESETS, VideoControlNetPipeline

TEXT_EMBEDDING_SIZE = 16  # of the text embeddings
DENOISER_CONFIG = {
    "block_out_channels": (8, 16),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "layers_per_block": 1,
    "cross_attention_dim": TEXT_EMBEDDING_SIZE,
    "attention_head_dim": 2,
    "norm_num_groups": 4,
}


def make_tiny_controlnet():
    controlnet = ControlNetModel(**DENOISER_CONFIG, conditioning_embedding_out_channels=(4, 8, 8))
    # With the default initialization (zero convolutions), the condition would not affect the output.
    for weight in (*controlnet.controlnet_cond_embedding.parameters(), *controlnet.controlnet_down_blocks.parameters()):
        torch.nn.init.normal_(weight, std=0.25)
    return controlnet.eval()


def make_tiny_components(in_channels=4):
    torch.manual_seed(0)
    tokenizer = build_tokenizer()
    token_ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    text_config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_EMBEDDING_SIZE,
        intermediate_size=TEXT_EMBEDDING_SIZE,
        num_hidden_layers=2,
        num_attention_heads=2,
        **token_ids,
    )
    unet = UNet2DConditionModel(
        **DENOISER_CONFIG, in_channels=in_channels, up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), sample_size=8
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(8, 8, 8),
        norm_num_groups=4,
    )
    return {
        "vae": vae.eval(),
        "text_encoder": CLIPTextModel(text_config).eval(),
        "tokenizer": tokenizer,
        "unet": unet.eval(),
        "controlnet": make_tiny_controlnet(),
        "scheduler": DDIMScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1, clip_sample=False
        ),
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }


def make_tiny_pipeline(in_channels=4, **overrides):
    components = dict.fromkeys(VideoControlNetPipeline._optional_components) | make_tiny_components(in_channels)
    pipe = VideoControlNetPipeline(**components | {"conditions": "canny"} | overrides)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def make_tiny_ip_adapter_pipeline():
    vision_config = CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, projection_dim=8, num_hidden_layers=1, num_attention_heads=1
    )
    pipe = make_tiny_pipeline(
        image_encoder=CLIPVisionModelWithProjection(vision_config), feature_extractor=CLIPImageProcessor()
    )
    projection = {
        "proj.weight": torch.randn(4 * TEXT_EMBEDDING_SIZE, 8),
        "proj.bias": torch.zeros(4 * TEXT_EMBEDDING_SIZE),
    }
    projection |= {"norm.weight": torch.ones(TEXT_EMBEDDING_SIZE), "norm.bias": torch.zeros(TEXT_EMBEDDING_SIZE)}
    cross_attentions = [
        layer for layer in pipe.unet.modules() if isinstance(layer, Attention) and layer.is_cross_attention
    ]
    adapter = {
        f"{2 * index + 1}.to_{kind}_ip.weight": torch.randn(layer.inner_dim, TEXT_EMBEDDING_SIZE)
        for index, layer in enumerate(cross_attentions)
        for kind in "kv"
    }
    pipe.load_ip_adapter({"image_proj": projection, "ip_adapter": adapter}, subfolder=None, weight_name=None)
    return pipe


def reduce_overscan(monkeypatch):
    """Limit the overscan to one latent cell. The default would multiply a 48×32 frame's area by 5."""
    for name, preset in PRESETS.items():
        monkeypatch.setitem(PRESETS, name, replace(preset, overscan=min(preset.overscan, 4)))


def save_lora(directory, targets=("to_q", "to_v")):
    unet = make_tiny_components()["unet"]
    unet.add_adapter(LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False))
    VideoControlNetPipeline.save_lora_weights(directory, unet_lora_layers=get_peft_model_state_dict(unet))
    return str(directory)
