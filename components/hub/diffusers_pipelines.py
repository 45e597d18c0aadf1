"""Loads the diffusers pipeline that a template's "pipeline" field names."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline

from ..compat import get_signature_keys
from ..diffusion.pipeline_signature import PipelineSignature
from .families import adapt_template, check_family
from .fetching import select_hub_options
from .template_format import PipelineTemplate, read_template
from .templates import NO_SAFETY_CHECKER_WARNING, fetch_base_metadata, load_base, load_depth, load_template_flow


def load_diffusers_pipeline(
    template: str | os.PathLike[str] | PipelineTemplate,
    base: str | os.PathLike[str] | None,
    flow: Any,
    dtype: torch.dtype,
    options: Mapping[str, Any],
) -> tuple[DiffusionPipeline, PipelineTemplate, Any, tuple[Any, Any] | None]:
    """Return the pipeline, the template adapted to `base`, the flow estimator and (depth estimator, processor)."""
    template = template if isinstance(template, PipelineTemplate) else read_template(template)
    if template.pipeline is None:
        raise ValueError('The template has no "pipeline" field. Use `VideoControlNetPipeline.from_template`.')
    options = {**options, "dtype": dtype}
    source, index, filenames = fetch_base_metadata(template, base, options)
    template = adapt_template(template, index)
    pipeline_class = getattr(diffusers, str(template.pipeline))
    PipelineSignature.from_class(pipeline_class).check_accepts_image()
    check_family(pipeline_class, source, index, options)
    component_names, setting_names = get_signature_keys(pipeline_class)
    if ("controlnet" in component_names) != bool(template.controlnets):
        raise ValueError(f'{template.pipeline} {"accepts no" if template.controlnets else "requires"} "controlnets".')
    if "add_watermarker" in setting_names:
        options.setdefault("add_watermarker", False)  # warping destroys the watermark but preserves its artifacts
    if "safety_checker" not in options and not index.get("safety_checker", [None])[0]:
        warnings.warn(NO_SAFETY_CHECKER_WARNING, stacklevel=3)
    if "safety_checker" not in component_names:
        options.pop("safety_checker", None)
    flow = load_template_flow(template, flow)
    depth = load_depth(template.depth, dtype, select_hub_options(options)) if template.depth else None
    pipe = load_base(pipeline_class, template, source, index, filenames, **options)
    return pipe, template, flow, (depth["depth_estimator"], depth["depth_processor"]) if depth else None
