"""Loads the models that a template names."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from diffusers import ControlNetModel, DDIMScheduler, DiffusionPipeline, ModelMixin, MultiControlNetModel
from transformers import AutoImageProcessor, AutoModelForDepthEstimation

from ..diffusion.denoiser import get_controlnets
from ..flow.flowformer.model import FlowFormer
from ..flow.raft import RaftFlow
from .families import (
    UNSUPPORTED_FAMILY_MESSAGE,
    check_family,
    check_stable_diffusion_family,
    fetch_model_index,
    get_family_template,
)
from .fetching import (
    DEMO_TEMPLATE_HINT,
    choose_variant,
    fetch_model_files,
    fetch_model_metadata,
    get_component_dtype,
    is_hub_id,
    select_hub_options,
    wrap_download_errors,
)
from .single_files import check_checkpoint_components, is_single_file, load_single_file
from .template_format import PipelineTemplate, reconfigure_scheduler
from .weightless_components import DisFlow

DEPTH_MODEL = "depth-anything/Depth-Anything-V2-Small-hf"
NO_SAFETY_CHECKER_WARNING = "This model has no safety checker, so its output is not filtered."


def load_flow(source: Any) -> Any:
    """Load "flowformer", "raft", "dis" or a FlowFormer checkpoint. An estimator object is returned unchanged."""
    if not isinstance(source, str | os.PathLike):
        return source
    loaders: dict[Any, Any] = {
        "flowformer": FlowFormer.from_checkpoint,
        "raft": RaftFlow.from_torchvision,
        "dis": DisFlow,
    }
    if source in loaders:
        return loaders[source]()
    if "://" not in str(source) and not Path(source).expanduser().is_file():
        raise FileNotFoundError(
            f"Unknown flow estimator or checkpoint file {str(source)!r}. "
            f"Choose from {', '.join(loaders)}, or pass the path of a FlowFormer checkpoint."
        )
    return FlowFormer.from_checkpoint(os.fspath(source))


def load_template(
    pipeline_class: type[DiffusionPipeline],
    template: PipelineTemplate,
    base: str | os.PathLike[str] | None,
    flow: Any,
    **options: Any,
) -> DiffusionPipeline:
    """Load a VideoControlNetPipeline. Validation comes first, and the base model, the largest download, last."""
    if template.pipeline is not None:
        template_name = get_family_template(template.pipeline) or "FILE.json"
        raise ValueError(UNSUPPORTED_FAMILY_MESSAGE.format(template.pipeline, template_name))
    source, index, filenames = fetch_base_metadata(template, base, options)
    check_stable_diffusion_family(index)
    check_family(pipeline_class, source, index, options)
    options["flow"] = load_template_flow(template, flow)
    options.setdefault("conditions", "+".join(entry["condition"] for entry in template.controlnets))
    if template.guidance_scale is not None:
        options.setdefault("default_guidance_scale", template.guidance_scale)
    if template.depth and "depth_estimator" not in options:
        dtype = get_component_dtype(options["dtype"], "depth_estimator")
        options = load_depth(template.depth, dtype, select_hub_options(options)) | options
    pipe = load_base(pipeline_class, template, source, index, filenames, **options)
    if "scheduler" not in options and "class" not in (template.scheduler or {}):
        pipe.scheduler = DDIMScheduler.from_config(pipe.scheduler.config, clip_sample=False)
    # `from_single_file` has already warned, and local templates such as "demo" are not expected to have a checker.
    if filenames and is_hub_id(template.base) and pipe.safety_checker is None and "safety_checker" not in options:
        warnings.warn(NO_SAFETY_CHECKER_WARNING, stacklevel=3)
    return pipe


def fetch_base_metadata(
    template: PipelineTemplate, base: str | os.PathLike[str] | None, options: dict[str, Any]
) -> tuple[str, dict[str, Any], list[str]]:
    """Return the base model's Hub id or path, its model index and its filenames."""
    base = template.base if base is None else base
    # Convert to str only after the lookup: a Path must not be interpreted as a Hub id.
    base = Path(base).expanduser() if str(base).startswith("~") else base
    return str(base), *fetch_model_index(base, **select_hub_options(options, "revision"))


def load_base(
    pipeline_class: type[DiffusionPipeline],
    template: PipelineTemplate,
    source: str,
    index: dict[str, Any],
    filenames: list[str],
    **options: Any,
) -> DiffusionPipeline:
    """Load the base model at `source` and the template's ControlNets as a `pipeline_class`."""
    is_half_precision = get_component_dtype(options["dtype"], "unet").itemsize == 2
    variant = options.pop("variant", "fp16" if is_half_precision else None)
    prefer_fp16 = variant == "fp16"
    if is_single_file(source):
        check_checkpoint_components(source, options)
    elif variant in (None, "fp16"):
        variant = choose_variant(filenames, index.keys() - options.keys(), prefer_fp16=prefer_fp16)
    if template.controlnets and "controlnet" not in options:
        dtype = get_component_dtype(options["dtype"], "controlnet")
        controlnets = [
            load_component(ControlNetModel, entry["id"], dtype, prefer_fp16=prefer_fp16, **select_hub_options(options))
            for entry in template.controlnets
        ]
        options["controlnet"] = controlnets[0] if len(controlnets) == 1 else MultiControlNetModel(controlnets)

    if is_single_file(source):
        pipe = load_single_file(pipeline_class.from_single_file, source, **options)
    else:
        options |= {"variant": variant, "use_safetensors": True}
        if is_hub_id(source):
            with wrap_download_errors(source):
                source = pipeline_class.download(source, **options)
        pipe = pipeline_class.from_pretrained(source, **options)
    if template.scheduler and "scheduler" not in options:
        pipe.scheduler = reconfigure_scheduler(pipe.scheduler, template.scheduler)
    if template.controlnets:
        check_controlnet_compatibility(pipe)
    return pipe


def load_template_flow(template: PipelineTemplate, flow: Any) -> Any:
    flow = template.flow if flow is None else flow
    try:
        return load_flow(flow)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise OSError(f"Could not fetch the flow model {flow}. {error} {DEMO_TEMPLATE_HINT}") from error


def load_component(
    model_class: type[ModelMixin], source: str, dtype: torch.dtype, *, prefer_fp16: bool | None = None, **options: Any
) -> ModelMixin:
    """Load safetensors weights from the root of a directory or Hub repository. `options` configure Hub access."""
    _, filenames = fetch_model_metadata(source, "config.json", **options)
    variant = choose_variant(filenames, ["."], prefer_fp16=dtype.itemsize == 2 if prefer_fp16 is None else prefer_fp16)
    weights_name = "diffusion_pytorch_model.fp16.safetensors" if variant else "diffusion_pytorch_model.safetensors"
    directory = fetch_model_files(source, ["config.json", weights_name], **options)
    return model_class.from_pretrained(str(directory), dtype=dtype, variant=variant, use_safetensors=True)


def load_depth(source: str, dtype: torch.dtype, hub_options: dict[str, Any]) -> dict[str, Any]:
    directory = str(fetch_model_files(source, ["*.json", "model*.safetensors"], **hub_options))
    return {
        "depth_estimator": AutoModelForDepthEstimation.from_pretrained(directory, dtype=dtype, use_safetensors=True),
        "depth_processor": AutoImageProcessor.from_pretrained(directory),
    }


def check_controlnet_compatibility(pipe: DiffusionPipeline) -> None:
    expected = pipe.unet.config.cross_attention_dim
    for controlnet in get_controlnets(pipe):
        if (actual := controlnet.config.cross_attention_dim) != expected:
            raise ValueError(
                f"The ControlNet belongs to another model family: it has cross_attention_dim={actual}; the base model "
                f"has {expected}. Pass a `controlnet` trained for this base model."
            )
