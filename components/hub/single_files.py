"""Loads single-file checkpoints, the format that Civitai distributes."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline
from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm
from huggingface_hub import hf_hub_download, parse_safetensors_file_metadata, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from transformers import CLIPTextModel

from .fetching import fetch_model_files, select_hub_options, wrap_download_errors

HUB_FILE_PATTERN = re.compile(r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+)/(?:blob/main/)?(.+)")
CHECKPOINT_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin", ".pkl")
SD_1_CONFIG_REPO = "stable-diffusion-v1-5/stable-diffusion-v1-5"
UNET_TENSOR_PREFIX = "model.diffusion_model.input_blocks."
CLIP_TENSOR_PREFIX = "cond_stage_model.transformer."
SDXL_TENSOR_PREFIXES = ("conditioner.embedders.", "model.diffusion_model.label_emb.")
COMPONENT_PREFIXES = {"vae": ("first_stage_model.", "vae."), "text_encoder": ("cond_stage_model.", "conditioner.")}
# Empty tensors that declare a checkpoint's noise schedule to the web UIs. diffusers ignores them and outputs noise.
SCHEDULER_FLAG_SETTINGS: dict[str, dict[str, Any]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
}


def is_single_file(source: str | os.PathLike[str]) -> bool:
    return Path(source).is_file() or (Path(source).suffix.lower() in CHECKPOINT_SUFFIXES and not Path(source).is_dir())


def detect_checkpoint_class(source: str | os.PathLike[str], options: Mapping[str, Any]) -> str:
    """Infer the pipeline class name from the file's header. Raise ValueError if the file has no UNet."""
    tensor_names = read_tensor_names(source, options)
    if not any(name.startswith(UNET_TENSOR_PREFIX) for name in tensor_names):
        raise ValueError(
            f"{source} is not a Stable Diffusion or SDXL checkpoint: it contains no UNet. If it is a LoRA, load a base "
            "model and pass this file to --lora or `load_lora_weights`. Other models load from a directory or a Hub id."
        )
    is_sdxl = any(name.startswith(SDXL_TENSOR_PREFIXES) for name in tensor_names)
    return "StableDiffusionXLPipeline" if is_sdxl else "StableDiffusionPipeline"


def check_checkpoint_components(source: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
    """Raise ValueError if the checkpoint lacks a component that `options` does not supply."""
    tensor_names = read_tensor_names(source, options)
    for component, prefixes in COMPONENT_PREFIXES.items():
        if options.get(component) is None and not any(name.startswith(prefixes) for name in tensor_names):
            if component == "vae":
                raise ValueError(f"{source} contains no VAE. Pass one with --vae, or `vae=` in Python.")
            raise ValueError(f"{source} contains no text encoder. Download the model's full checkpoint.")


def load_single_file(
    from_single_file: Callable[..., DiffusionPipeline], source: str | os.PathLike[str], **options: Any
) -> DiffusionPipeline:
    check_checkpoint_components(source, options)
    tensor_names = read_tensor_names(source, options)
    has_legacy_clip = any(name.startswith(f"{CLIP_TENSOR_PREFIX}embeddings.") for name in tensor_names)
    if has_legacy_clip and "text_encoder" not in options:
        options["text_encoder"] = _load_legacy_clip(str(source), options)
    try:
        pipe = from_single_file(str(source), **options)
    except OSError:  # the file is valid, so the download of its configs or tokenizer failed
        with wrap_download_errors(f"configs for {source}"):
            raise
    settings = {key: value for name in tensor_names for key, value in SCHEDULER_FLAG_SETTINGS.get(name, {}).items()}
    if settings and "scheduler" not in options:
        pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, **settings)
    return pipe


def _load_legacy_clip(source: str, options: Mapping[str, Any]) -> CLIPTextModel:
    """Merged checkpoints from 2022 lack "text_model." in their tensor names, so diffusers finds no text encoder."""
    if url_match := HUB_FILE_PATTERN.fullmatch(source):
        with wrap_download_errors(source):
            source = hf_hub_download(url_match[1], url_match[2], **select_hub_options(options, "revision"))
    with safe_open(source, "pt") as checkpoint:
        weights = {
            f"{CLIP_TENSOR_PREFIX}text_model.{name.removeprefix(CLIP_TENSOR_PREFIX)}": checkpoint.get_tensor(name)
            for name in list(checkpoint.keys())
            if name.startswith(CLIP_TENSOR_PREFIX)
        }
    config_source = options.get("config") or SD_1_CONFIG_REPO
    config_directory = fetch_model_files(config_source, ["text_encoder/*.json"], **select_hub_options(options))
    dtype = options.get("dtype", options.get("torch_dtype"))
    return create_diffusers_clip_model_from_ldm(CLIPTextModel, weights, "text_encoder", str(config_directory), dtype)


def read_tensor_names(source: str | os.PathLike[str], options: Mapping[str, Any]) -> list[str]:
    """Read the header of a local file or a Hub URL. `options` may contain Hub access options."""
    if Path(source).suffix != ".safetensors":
        raise ValueError(
            f"{source} is not a .safetensors file. Other checkpoints, such as .ckpt, are pickles, which can execute "
            "code when opened, and are never loaded. Download the model's .safetensors file."
        )
    if url_match := HUB_FILE_PATTERN.fullmatch(str(source)):
        repo_id, filename, revision, token = url_match[1], url_match[2], options.get("revision"), options.get("token")
        cached_path = try_to_load_from_cache(repo_id, filename, cache_dir=options.get("cache_dir"), revision=revision)
        if not isinstance(cached_path, str):
            with wrap_download_errors(source):
                if options.get("local_files_only"):
                    raise FileNotFoundError("the file is not cached and `local_files_only` is set")
                return list(parse_safetensors_file_metadata(repo_id, filename, revision=revision, token=token).tensors)
        source = cached_path
    if not Path(source).is_file():
        raise FileNotFoundError(f"Checkpoint file {source} does not exist.")
    try:
        with safe_open(source, "pt") as checkpoint:
            return list(checkpoint.keys())
    except SafetensorError as error:
        raise ValueError(f"{source} is corrupt or is not a safetensors file: {error}.") from error
