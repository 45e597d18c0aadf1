"""Validation of a job's options against the features that a backend supports."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..components.diffusion.backend import Backend
from ..components.diffusion.pipeline_signature import NEUTRAL_ARGUMENT_VALUES, PipelineSignature
from .settings import Job, format_option, is_option_set

# Job fields, and the feature that they require. See `Backend.supports_feature`.
REQUIRED_FEATURES = {
    **{name: name for name in ("negative_prompt", "guidance_scale", "strength", "lora", "compile", "cuda_graphs")},
    "steps": "num_inference_steps",
    "lora_scale": "lora",
    "condition": "control_image",
    "condition_frames": "control_image",
    "controlnet": "controlnet_conditioning_scale",
    "control_scale": "controlnet_conditioning_scale",
    "control_start": "control_guidance_start",
    "control_end": "control_guidance_end",
    # These require a Stable Diffusion or SDXL pipeline, which this argument identifies.
    **dict.fromkeys(
        ("vae", "textual_inversion", "ip_adapter", "reference_image", "ip_adapter_scale"), "cross_attention_kwargs"
    ),
}
PER_CONTROLNET_OPTIONS = ("condition", "condition_frames", "control_scale", "control_start", "control_end")


def get_unsupported_options(backend: Backend) -> set[str]:
    """Return names of Job fields."""
    return {name for name, feature in REQUIRED_FEATURES.items() if not backend.supports_feature(feature)}


def check_supported_options(job: Job, pipeline_class: type, model_index: Mapping[str, Any]) -> None:
    """Validate `job` for a diffusers pipeline whose weights have not been downloaded yet."""
    supports_feature = partial(PipelineSignature.from_class(pipeline_class).supports_feature, model_index=model_index)
    _check_features(job, pipeline_class.__name__, supports_feature)


def check_backend_options(job: Job, backend: Backend) -> None:
    _check_features(job, backend.pipeline_name, backend.supports_feature)
    expected = backend.controlnet_count
    for name in PER_CONTROLNET_OPTIONS:
        count = len(getattr(job, name))
        if count not in (0, expected) and (count > 1 or name == "condition_frames"):
            raise ValueError(f"got {count} of {format_option(name)} for {expected} ControlNet(s); expected {expected}")


def _check_features(job: Job, pipeline_name: str, supports_feature: Callable[[str], bool]) -> None:
    if unsupported := [
        format_option(name)
        for name, feature in sorted(REQUIRED_FEATURES.items())
        if is_option_set(value := getattr(job, name)) and value != NEUTRAL_ARGUMENT_VALUES.get(name)
        if not supports_feature(feature)
    ]:
        raise ValueError(f"{pipeline_name} does not support {', '.join(unsupported)}")
