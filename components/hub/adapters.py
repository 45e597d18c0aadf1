"""Adds a VAE, ControlNets, LoRAs, textual inversions and an IP-Adapter to a loaded pipeline.

The `source` of an adapter is the path of a .safetensors file, or hf://OWNER/REPO/PATH.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import diffusers
import numpy as np
import torch
from diffusers import AutoencoderKL, ControlNetModel, DiffusionPipeline, ModelMixin, MultiControlNetModel
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from ..diffusion.denoiser import get_controlnets
from ..diffusion.prompts import expand_inversions
from .fetching import fetch_model_files, fetch_model_metadata
from .single_files import is_single_file, read_tensor_names
from .templates import check_controlnet_compatibility, load_component

HUB_URI_SCHEME = "hf://"


def load_vae(source: str, config_source: str, dtype: torch.dtype) -> ModelMixin:
    """A single file has no config, so it uses that of the pipeline at `config_source`."""
    with _wrap_load_errors(source, "a VAE for this model"):
        if is_single_file(source):
            read_tensor_names(source, {})  # raises for a pickle
            config_directory = fetch_model_files(config_source, ["vae/config.json"])
            return AutoencoderKL.from_single_file(source, config=str(config_directory), subfolder="vae", dtype=dtype)
        class_name = fetch_model_metadata(source, "config.json")[0].get("_class_name")
        if class_name not in ("AutoencoderKL", "AutoencoderTiny"):
            raise ValueError(f"expected AutoencoderKL or AutoencoderTiny, got {class_name}")
        return load_component(getattr(diffusers, class_name), source, dtype)


def replace_vae(pipe: DiffusionPipeline, vae: ModelMixin, source: str) -> None:
    actual, expected = (
        f"latent_channels={config.latent_channels} and scale factor {2 ** (len(config.block_out_channels) - 1)}"
        for config in (vae.config, pipe.vae.config)
    )
    with _wrap_load_errors(source, "a VAE for this model"):
        if actual != expected:
            raise ValueError(f"it has {actual}; expected {expected}")
        if (channel_count := vae.config.latent_channels) != pipe.unet.config.out_channels:
            raise ValueError(f"it has latent_channels={channel_count}; expected {pipe.unet.config.out_channels}")
    pipe.register_modules(vae=vae)


def add_controlnet(pipe: DiffusionPipeline, source: str, condition: str) -> None:
    with _wrap_load_errors(source, "a ControlNet in safetensors format"):
        controlnet = load_component(ControlNetModel, source, pipe.unet.dtype)
    pipe.register_modules(controlnet=MultiControlNetModel([*get_controlnets(pipe), controlnet]))
    pipe.register_to_config(conditions=f"{pipe.config.conditions}+{condition}")
    with _wrap_load_errors(source, "a ControlNet for this model"):
        check_controlnet_compatibility(pipe)


def add_loras(pipe: DiffusionPipeline, sources: Sequence[str], scales: Sequence[float]) -> None:
    """`scales` is empty, or has one value for all LoRAs or one per LoRA."""
    adapter_names = [f"lora{index}" for index in range(len(sources))]
    for source, adapter_name in zip(sources, adapter_names, strict=True):
        with _wrap_load_errors(source, "a LoRA for this model"):
            path = _fetch_adapter_file(source)
            pipe.load_lora_weights(path.parent, weight_name=path.name, adapter_name=adapter_name, use_safetensors=True)
            if not any(adapter_name in loaded_names for loaded_names in pipe.get_list_adapters().values()):
                raise ValueError("none of its keys match a layer of the model")  # diffusers only warns
    if scales:
        pipe.set_adapters(adapter_names, list(scales) if len(scales) > 1 else scales[0])


def add_textual_inversion(pipe: DiffusionPipeline, source: str) -> None:
    """Files from the web UIs contain no token, so the filename's stem is the token."""
    with _wrap_load_errors(source, "a textual inversion for this model"):
        embedding, token = load_file(_fetch_adapter_file(source)), Path(source).stem
        if hasattr(pipe, "text_encoder_2"):
            pipe.load_textual_inversion(embedding["clip_l"], token)
            pipe.load_textual_inversion(embedding["clip_g"], token, pipe.tokenizer_2, pipe.text_encoder_2)
            pipe.maybe_convert_prompt = expand_inversions
        else:
            pipe.load_textual_inversion(embedding, token=token if "emb_params" in embedding else None)


def add_ip_adapter(pipe: DiffusionPipeline, source: str, scale: float) -> None:
    with _wrap_load_errors(source, "an IP-Adapter for this model, with an adjacent image_encoder directory"):
        if np.any(pipe.unet.config.only_cross_attention):
            raise ValueError("diffusers' IP-Adapters require a UNet with self-attention")
        path = _fetch_adapter_file(source)
        if pipe.image_encoder is None:  # diffusers would load it too, but would fall back to a pickle
            pipe.register_modules(image_encoder=_load_image_encoder(source, pipe.unet.dtype))
        _check_image_encoder_dimensions(path, pipe.image_encoder.config)
        pipe.load_ip_adapter(str(path.parent), subfolder="", weight_name=path.name)
    pipe.set_ip_adapter_scale(scale)


def _load_image_encoder(adapter_source: str, dtype: torch.dtype) -> CLIPVisionModelWithProjection:
    # The authors' "vit-h" adapters for SDXL use the encoder of their adapters for Stable Diffusion 1.5.
    adapter_path = PurePosixPath(adapter_source.replace("\\", "/"))
    if "vit-h" in adapter_path.name and adapter_path.parent.name == "sdxl_models":
        adapter_source = re.sub(r"sdxl_models(?=.[^/\\]*$)", "models", adapter_source)
    root, relative_path = _split_adapter_source(adapter_source)
    subfolder = str(relative_path.with_name("image_encoder"))
    return CLIPVisionModelWithProjection.from_pretrained(root, subfolder=subfolder, dtype=dtype, use_safetensors=True)


def _check_image_encoder_dimensions(adapter_path: Path, config: CLIPVisionConfig) -> None:
    """Fail before the first keyframe. A basic adapter reads the projection, and a "plus" adapter a hidden layer."""
    dimensions = {"image_proj.proj.weight": config.projection_dim, "image_proj.proj_in.weight": config.hidden_size}
    with safe_open(adapter_path, "pt") as weights:
        for name in dimensions.keys() & weights.keys():
            if (expected := weights.get_slice(name).get_shape()[1]) != dimensions[name]:
                raise ValueError(f"image_encoder has embedding dimension {dimensions[name]}; expected {expected}")


def _split_adapter_source(source: str) -> tuple[str, PurePosixPath]:
    """Return the Hub id or directory that contains the file, and the file's path relative to it."""
    if not source.startswith(HUB_URI_SCHEME):
        return str(Path(source).absolute().parent), PurePosixPath(Path(source).name)
    owner, repository, relative_path = source.removeprefix(HUB_URI_SCHEME).split("/", 2)
    return f"{owner}/{repository}", PurePosixPath(relative_path)


def _fetch_adapter_file(source: str) -> Path:
    root, relative_path = _split_adapter_source(source)
    if source.startswith(HUB_URI_SCHEME):
        return Path(hf_hub_download(root, str(relative_path)))
    return Path(root, relative_path)


@contextmanager
def _wrap_load_errors(source: str, expected: str) -> Iterator[None]:
    """Incompatible weights raise arbitrary library exceptions that omit the filename."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{source}: cannot be loaded as {expected} ({reason})") from error
