"""Train the `demo` template's VAE, text encoder, UNet and Canny ControlNet from scratch.

The image models have no self-attention and normalize all channels as one group, so that they generalize from small
crops to full frames, at a cost linear in the frame area.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, ControlNetModel, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from .images import sample_image
from .optimization import train_model
from .prompts import build_tokenizer, sample_prompt
from .styles import STYLES

IMAGE_SIZE = 192
VAE_SCALE = 4
TEXT_EMBEDDING_DIM = 32
PROMPT_DROPOUT = 0.12
LABELS = (*STYLES, None)
DENOISER_CONFIG: dict[str, Any] = {
    "block_out_channels": (32, 64, 96),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
    "mid_block_type": "UNetMidBlock2D",
    "layers_per_block": 1,
    "only_cross_attention": True,
    "cross_attention_dim": TEXT_EMBEDDING_DIM,
    "attention_head_dim": 1,
    "norm_num_groups": 1,
    "norm_eps": 0.1,
}


class Examples(NamedTuple):
    targets: Tensor  # uint8 [N,3,S,S]
    edges: Tensor  # uint8 [N,1,S,S], 0 or 255
    labels: Tensor  # [N], indices into LABELS


def make_examples(rng: np.random.Generator, example_count: int) -> Examples:
    labels = np.arange(example_count) % len(STYLES)
    targets, edge_maps = [], []
    for label in labels:
        image = sample_image(rng, IMAGE_SIZE)
        edges = cv2.Canny(image, 100, 200)[..., None]
        target = list(STYLES.values())[label](image / np.float32(255), edges / np.float32(255), rng)
        targets.append((target.clip(0, 1) * 255).round().astype(np.uint8))
        edge_maps.append(edges)
    target_batch, edge_batch = (torch.tensor(np.stack(arrays)).permute(0, 3, 1, 2) for arrays in (targets, edge_maps))
    return Examples(target_batch, edge_batch, torch.tensor(labels))


def sample_window(rng: np.random.Generator, size: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return a random square of `size` pixels as two index tuples: for images and for their latents."""
    corner = rng.integers((IMAGE_SIZE - size) // VAE_SCALE + 1, size=2)
    pixel_window = (..., *(slice(start * VAE_SCALE, start * VAE_SCALE + size) for start in corner))
    return pixel_window, (..., *(slice(start, start + size // VAE_SCALE) for start in corner))


def train_vae(rng: np.random.Generator, targets: Tensor, step_count: int) -> AutoencoderKL:
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 24, 48),
        norm_num_groups=1,
        mid_block_add_attention=False,
        sample_size=512,
        force_upcast=False,
    )

    def compute_loss() -> Tensor:
        # Tiling unrelated images makes the normalization statistics match those of a full frame.
        grid_size = int(rng.choice([1, 2]))
        tiles = targets[sample_window(rng, 32)[0]][rng.integers(len(targets), size=12).tolist()] / 127.5 - 1
        crops = tiles.reshape(-1, grid_size, grid_size, 3, 32, 32).permute(0, 3, 1, 4, 2, 5)
        crops = crops.reshape(-1, 3, 32 * grid_size, 32 * grid_size).to(memory_format=torch.channels_last)
        posterior = vae.encode(crops).latent_dist
        error = vae.decode(posterior.sample()).sample - crops
        divergence = posterior.kl().sum() / posterior.mean.numel()
        return error.abs().mean() + 2 * error.square().mean() + 2e-3 * divergence

    train_model(vae, compute_loss, step_count=step_count, max_lr=4e-3)
    vae.register_to_config(scaling_factor=1 / vae.encode(targets[:120] / 127.5 - 1).latent_dist.mean.std().item())
    return vae


def sample_prompt_tokens(rng: np.random.Generator, tokenizer: CLIPTokenizer, labels: Tensor) -> Tensor:
    prompts = [sample_prompt(rng, LABELS[label]) for label in labels]
    return tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt").input_ids


def train_text_encoder(rng: np.random.Generator, tokenizer: CLIPTokenizer, step_count: int) -> CLIPTextModel:
    """Train the hidden states of the EOS and padding tokens to equal a fixed random code for the prompt's style."""
    config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_EMBEDDING_DIM,
        intermediate_size=2 * TEXT_EMBEDDING_DIM,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    encoder, codes = CLIPTextModel(config), torch.randn(len(LABELS), 1, TEXT_EMBEDDING_DIM)

    def compute_loss() -> Tensor:
        labels = torch.randint(len(LABELS), (24,))
        tokens = sample_prompt_tokens(rng, tokenizer, labels)
        is_eos_or_padding = (tokens == tokenizer.eos_token_id)[..., None]
        return F.mse_loss(encoder(tokens).last_hidden_state, codes[labels] * is_eos_or_padding)

    train_model(encoder, compute_loss, step_count=step_count, max_lr=4e-3)
    return encoder


def train_denoiser(
    rng: np.random.Generator, pipe: StableDiffusionPipeline, examples: Examples, step_count: int
) -> ControlNetModel:
    """Train `pipe.unet` together with a new ControlNet."""
    controlnet = ControlNetModel(**DENOISER_CONFIG, conditioning_embedding_out_channels=(8, 16, 32))
    latents = torch.cat([pipe.vae.encode(batch / 127.5 - 1).latent_dist.mean for batch in examples.targets.split(8)])
    latents *= pipe.vae.config.scaling_factor

    def compute_loss() -> Tensor:
        size, batch_size = ((64, 16), (96, 8), (96, 8), (128, 5))[rng.integers(4)]
        indices = rng.integers(len(latents), size=batch_size).tolist()
        pixel_window, latent_window = sample_window(rng, size)
        clean = latents[latent_window][indices].to(memory_format=torch.channels_last)
        edges = (examples.edges[pixel_window][indices] / 255).expand(-1, 3, -1, -1)
        edges = edges.to(memory_format=torch.channels_last)
        labels = examples.labels[indices].masked_fill(torch.rand(batch_size) < PROMPT_DROPOUT, LABELS.index(None))
        embeddings = pipe.text_encoder(sample_prompt_tokens(rng, pipe.tokenizer, labels)).last_hidden_state
        timesteps = ((torch.arange(batch_size) + torch.rand(batch_size)) * 1000 / batch_size).long().clamp(max=999)
        noise = torch.randn_like(clean)
        noisy = pipe.scheduler.add_noise(clean, noise, timesteps)
        down, mid = controlnet(noisy, timesteps, embeddings, edges, return_dict=False)
        velocity = pipe.unet(
            noisy, timesteps, embeddings, down_block_additional_residuals=down, mid_block_additional_residual=mid
        ).sample
        return F.mse_loss(velocity, pipe.scheduler.get_velocity(clean, noise, timesteps))

    train_model(nn.ModuleList([pipe.unet, controlnet]), compute_loss, step_count=step_count, max_lr=3e-3)
    return controlnet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="a new or empty directory for the models")
    parser.add_argument("--effort", type=float, default=1.0, help="multiplier for the example and step counts")
    arguments = parser.parse_args()
    output_directory = arguments.output_directory
    if output_directory.is_file() or any(output_directory.glob("*")):  # save_pretrained overwrites existing files
        parser.error(f"Output path {output_directory} exists and is not an empty directory.")
    example_count, text_steps, vae_steps, denoiser_steps = (
        max(1, round(count * arguments.effort)) for count in (3600, 1200, 4000, 8000)
    )
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)

    examples, tokenizer = make_examples(rng, example_count), build_tokenizer()
    pipe = StableDiffusionPipeline(
        tokenizer=tokenizer,
        text_encoder=train_text_encoder(rng, tokenizer, text_steps),
        vae=train_vae(rng, examples.targets, vae_steps),
        unet=UNet2DConditionModel(
            **DENOISER_CONFIG, up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"), sample_size=64
        ),
        # The last timestep must be nearly pure noise, or white and black backgrounds are generated as gray.
        scheduler=DDIMScheduler(
            beta_start=0.00085,
            beta_end=0.02,
            beta_schedule="scaled_linear",
            prediction_type="v_prediction",
            timestep_spacing="trailing",
            steps_offset=1,
            clip_sample=False,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    train_denoiser(rng, pipe, examples, denoiser_steps).save_pretrained(output_directory / "controlnet")
    pipe.save_pretrained(output_directory)


if __name__ == "__main__":
    main()
