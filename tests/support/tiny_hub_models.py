"""Tiny random models in the file layouts of the repositories that the templates name."""

import json
import re
import string
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

SD = "stable-diffusion-v1-5/stable-diffusion-v1-5"
SD_INPAINTING = "stable-diffusion-v1-5/stable-diffusion-inpainting"
CANNY = "lllyasviel/control_v11p_sd15_canny"
DEPTH = "lllyasviel/control_v11f1p_sd15_depth"
INPAINT = "lllyasviel/control_v11p_sd15_inpaint"
PAPER_CANNY = "lllyasviel/sd-controlnet-canny"
PAPER_DEPTH = "lllyasviel/sd-controlnet-depth"
DEPTH_ANYTHING = "depth-anything/Depth-Anything-V2-Small-hf"
FINE_TUNE = "someone/fine-tune"  # with no fp16 variant, and a class name that transformers has dropped
PICKLES_ONLY = "someone/pickles-only"
SDXL = "someone/sdxl"
SINGLE_FILE = "v1-5-pruned-emaonly.safetensors"  # in SD

INVALID_PICKLE = b"A placeholder for a pickle. Loading it raises an error."
TINY_TRANSFORMER_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CLIP_TOKENS = ["<|startoftext|>", "<|endoftext|>"]
CLIP_TOKENS += [letter + suffix for letter in string.ascii_lowercase for suffix in ("", "</w>")]
CLIP_VOCABULARY = {token: token_id for token_id, token in enumerate(CLIP_TOKENS)}


def make_tiny_clip():
    """Three frames of a texture panning by 8 pixels per frame, so that the P-frame has a strip to inpaint."""
    texture = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8).repeat(6, 0).repeat(7, 1)
    return np.stack([texture[:, shift : shift + 64] for shift in (0, 8, 16)])


def translate_tiny_clip(pipe, **options):
    frames = pipe.stream(make_tiny_clip(), "ink", generator=torch.manual_seed(0), num_inference_steps=2, **options)
    return np.stack([frame.image for frame in frames])


def build_hub_repos():
    """Return {id: {path: bytes}}, and write the flow networks' checkpoints to torch's download cache."""
    _cache_flow_checkpoints()
    torch.manual_seed(0)
    base = _make_stable_diffusion(in_channels=4)
    sd_files, inpainting = (
        _serialize_legacy_layout(base),
        _serialize_legacy_layout(_make_stable_diffusion(in_channels=9)),
    )
    fine_tune = _serialize_legacy_layout(_make_stable_diffusion(in_channels=4))
    fine_tune["model_index.json"] = fine_tune["model_index.json"].replace(
        b"CLIPImageProcessor", b"CLIPFeatureExtractor"
    )
    sdxl_index = json.loads(sd_files["model_index.json"]) | {"_class_name": "StableDiffusionXLPipeline"}
    return {
        SD: add_variants(sd_files)
        | {SINGLE_FILE: _serialize_single_file(base), "v1-5-pruned-emaonly.ckpt": INVALID_PICKLE},
        SD_INPAINTING: _exclude_files(add_variants(inpainting), r"[^.]*\.safetensors"),
        FINE_TUNE: fine_tune,
        PICKLES_ONLY: _exclude_files(add_variants(fine_tune), r".*\.safetensors"),
        SDXL: add_variants(sd_files)
        | {"model_index.json": json.dumps(sdxl_index).encode(), "xl.safetensors": _serialize_sdxl_stub()},
        **{repo: add_variants(serialize_models(make_controlnet_from_unet(base))) for repo in (CANNY, DEPTH, INPAINT)},
        **{
            repo: _exclude_files(add_variants(serialize_models(make_controlnet_from_unet(base))), r".*\.fp16\..*")
            for repo in (PAPER_CANNY, PAPER_DEPTH)
        },
        DEPTH_ANYTHING: serialize_models(*_make_depth_anything()),
    }


def _cache_flow_checkpoints():
    from videocontrolnet.components.flow.flowformer.model import FLOWFORMER_SINTEL_URL, FlowFormer
    from videocontrolnet.components.flow.raft import RAFT_LARGE_URL, RaftFlow

    torch.manual_seed(0)
    cache_directory = Path(torch.hub.get_dir(), "checkpoints")
    cache_directory.mkdir(parents=True)
    torch.save(FlowFormer().state_dict(), cache_directory / Path(FLOWFORMER_SINTEL_URL).name)
    torch.save(RaftFlow().network.state_dict(), cache_directory / Path(RAFT_LARGE_URL).name)


def make_tiny_vae():
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[8] * 4,
        norm_num_groups=2,
    )


def _make_stable_diffusion(in_channels):
    from diffusers import PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    text_config = TINY_TRANSFORMER_CONFIG | {
        "vocab_size": len(CLIP_VOCABULARY),
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 1,
    }
    vision_config = TINY_TRANSFORMER_CONFIG | {"image_size": 32, "patch_size": 16}
    return StableDiffusionPipeline(
        vae=make_tiny_vae(),
        text_encoder=CLIPTextModel(CLIPTextConfig(**text_config)),
        tokenizer=CLIPTokenizer(CLIP_VOCABULARY, [], model_max_length=77),
        unet=UNet2DConditionModel(
            sample_size=6,
            in_channels=in_channels,
            down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
            up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
            block_out_channels=[8, 16],
            layers_per_block=1,
            norm_num_groups=2,
            cross_attention_dim=16,
            attention_head_dim=2,
        ),
        scheduler=PNDMScheduler(1000, 0.00085, 0.012, "scaled_linear", skip_prk_steps=True, steps_offset=1),
        safety_checker=StableDiffusionSafetyChecker(
            CLIPConfig(text_config=text_config, vision_config=vision_config, projection_dim=8)
        ),
        feature_extractor=CLIPImageProcessor(size=32, crop_size=32),
    )


def make_controlnet_from_unet(base):
    from diffusers import ControlNetModel

    controlnet = ControlNetModel.from_unet(base.unet, conditioning_embedding_out_channels=[4] * 4)
    for weights in controlnet.parameters():
        if not weights.any():  # with its zero convolutions, a new ControlNet has no effect
            torch.nn.init.normal_(weights, std=0.3)
    return controlnet


def _make_depth_anything():
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config, DPTImageProcessor

    backbone = Dinov2Config(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=56,
        out_indices=[1, 2],
        reshape_hidden_states=False,
    )
    sizes = {"reassemble_hidden_size": 16, "fusion_hidden_size": 8, "head_hidden_size": 8}
    config = DepthAnythingConfig(
        backbone_config=backbone, neck_hidden_sizes=[8, 8], reassemble_factors=[2, 1], initializer_range=0.3, **sizes
    )
    return DepthAnythingForDepthEstimation(config), DPTImageProcessor(size={"height": 56, "width": 56})


def serialize_models(*models):
    directory = Path(f"model-{len(list(Path().iterdir()))}")
    for model in models:
        model.save_pretrained(directory)
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def _serialize_legacy_layout(pipe):
    """The tokenizer's files and the index have changed since the originals were published."""
    files = _exclude_files(serialize_models(pipe), "tokenizer/tokenizer.json")
    index = {name: entry for name, entry in json.loads(files["model_index.json"]).items() if name != "image_encoder"}
    return files | {
        "model_index.json": json.dumps(index).encode(),
        "tokenizer/vocab.json": json.dumps(pipe.tokenizer.get_vocab()).encode(),
        "tokenizer/merges.txt": b"#version: 0.2\n",
    }


def add_variants(files):
    """Return `files` with every weights file in four variants: full and fp16, as safetensors and as a pickle."""
    variants = {}
    for path, data in files.items():
        if path.endswith(".safetensors"):
            stem = path.removesuffix(".safetensors")
            fp16_tensors = {name: tensor.half() for name, tensor in safetensors.torch.load(data).items()}
            variants[f"{stem}.fp16.safetensors"] = safetensors.torch.save(fp16_tensors, {"format": "pt"})
            stem = stem.replace("/model", "/pytorch_model")
            variants[f"{stem}.bin"] = variants[f"{stem}.fp16.bin"] = INVALID_PICKLE
    return files | variants


def _exclude_files(files, pattern):
    return {path: data for path, data in files.items() if not re.fullmatch(pattern, path)}


# Substitutions from diffusers' tensor names to the original LDM names, for the shapes above, applied in order.
LDM_UNET_NAMES = {
    r"(resnets\.\d)\.norm1": r"\1.in_layers.0",
    r"(resnets\.\d)\.conv1": r"\1.in_layers.2",
    r"(resnets\.\d)\.norm2": r"\1.out_layers.0",
    r"(resnets\.\d)\.conv2": r"\1.out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "conv_in": "input_blocks.0.0",
    "down_blocks.0.resnets.0": "input_blocks.1.0",
    "down_blocks.0.attentions.0": "input_blocks.1.1",
    "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    "down_blocks.1.resnets.0": "input_blocks.3.0",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
    "up_blocks.0.upsamplers.0": "output_blocks.1.1",
    r"up_blocks.(\d).(resnets|attentions).(\d)": lambda match: (
        f"output_blocks.{2 * int(match[1]) + int(match[3])}.{int(match[2] == 'attentions')}"
    ),
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "^": "model.diffusion_model.",
}
LDM_VAE_NAMES = {
    r"mid_block.resnets.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    "to_([qkv])": r"\1",
    "down_blocks": "down",
    r"up_blocks.(\d)": lambda match: f"up.{3 - int(match[1])}",
    "resnets": "block",
    "samplers.0": "sample",
    "conv_norm_out": "norm_out",
    "^": "first_stage_model.",
}
LDM_CLIP_NAMES = {r"^(text_model\.)?": "cond_stage_model.transformer.text_model."}


def _serialize_single_file(base):
    """Serialize the model as a single-file checkpoint."""
    components = [(base.unet, LDM_UNET_NAMES), (base.vae, LDM_VAE_NAMES), (base.text_encoder, LDM_CLIP_NAMES)]
    return safetensors.torch.save(convert_to_ldm_tensors(*components))


def convert_to_ldm_tensors(*components):
    tensors = {}
    for model, substitutions in components:
        for name, tensor in model.state_dict().items():
            for pattern, replacement in substitutions.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor[..., None, None] if "mid.attn_1" in name and tensor.ndim == 2 else tensor
    return tensors


def _serialize_sdxl_stub():
    names = [
        "model.diffusion_model.input_blocks.0.0.weight",
        "conditioner.embedders.1.model.transformer.resblocks.9.mlp.c_proj.bias",
    ]
    return safetensors.torch.save({name: torch.zeros(4, 4) for name in names})
