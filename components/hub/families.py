"""Maps model families to templates, and validates that a pipeline class can run a model."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from diffusers import DiffusionPipeline

from ..compat import get_signature_keys
from .fetching import fetch_model_metadata
from .single_files import detect_checkpoint_class, is_single_file
from .template_format import PipelineTemplate

# Template name -> prefix of the family's pipeline class names.
FAMILY_CLASS_PREFIXES = {"sdxl": "StableDiffusionXL", "flux-klein": "Flux2Klein", "qwen-edit": "QwenImageEdit"}
UNSUPPORTED_FAMILY_MESSAGE = (
    "VideoControlNetPipeline supports Stable Diffusion 1.x and 2.x, got {0}. "
    'Use `--template {1}`, or `DiffusersTranslator.from_template("{1}")` in Python.'
)
SDXL_UNSUPPORTED_MESSAGE = UNSUPPORTED_FAMILY_MESSAGE.format("an SDXL model", "sdxl")


def fetch_model_index(source: str | os.PathLike[str], **hub_options: Any) -> tuple[dict[str, Any], list[str]]:
    """Return model_index.json and the filenames, without downloading weights. A single file gives only its class."""
    if is_single_file(source):
        return {"_class_name": detect_checkpoint_class(source, hub_options)}, []
    return fetch_model_metadata(source, "model_index.json", **hub_options)


def get_family_template(class_name: object) -> str | None:
    """Return None for Stable Diffusion 1.x and 2.x, and for a family without a built-in template."""
    return next((name for name, prefix in FAMILY_CLASS_PREFIXES.items() if str(class_name).startswith(prefix)), None)


def adapt_template(template: PipelineTemplate, index: Mapping[str, Any]) -> PipelineTemplate:
    """Adjust the settings for a model that differs from the default model of its family's template."""
    if template.pipeline == "QwenImageEditInpaintPipeline" and index.get("_class_name") == "QwenImageEditPlusPipeline":
        # Versions 2509 and 2511 encode the prompt differently and have no inpainting class.
        return replace(template, pipeline=index["_class_name"], steps=40 if template.steps == 50 else template.steps)
    is_klein = get_family_template(template.pipeline) == get_family_template(index.get("_class_name")) == "flux-klein"
    if is_klein and not index.get("is_distilled") and (template.steps, template.guidance_scale) == (4, 1):
        return replace(template, steps=50, guidance_scale=4.0)
    return template


def check_stable_diffusion_family(index: Mapping[str, Any]) -> None:
    """Raise ValueError if the model belongs to a family that has a separate template."""
    if template_name := get_family_template(index.get("_class_name")):
        message = UNSUPPORTED_FAMILY_MESSAGE.format(index["_class_name"], template_name)
        raise ValueError(SDXL_UNSUPPORTED_MESSAGE if template_name == "sdxl" else message)


def check_family(
    pipeline_class: type[DiffusionPipeline], source: str, index: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    """Raise ValueError if `pipeline_class` cannot run the model, even with the components in `options`."""
    class_name = index.get("_class_name")
    family, expected_family = get_family_template(class_name), get_family_template(pipeline_class.__name__)
    required = set(get_signature_keys(pipeline_class)[0]) - {*pipeline_class._optional_components, *options}
    has_components = "unet" in required if is_single_file(source) else required - {"controlnet"} <= index.keys()
    if not has_components or expected_family not in (None, family):
        hint = f"Use `--template {family}`." if family else "Use a template for its model family."
        raise ValueError(f"{source} is a model for {class_name}, which {pipeline_class.__name__} cannot run. {hint}")
