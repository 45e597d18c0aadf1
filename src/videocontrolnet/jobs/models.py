"""Maps a job's model options to the loaders in components/hub."""

import os
from dataclasses import replace
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline

from ..components.diffusers_backend.translator import DiffusersTranslator
from ..components.diffusion.conditioning import CONDITION_NAMES
from ..components.hub import adapters, templates
from ..components.hub.families import adapt_template, fetch_model_index, get_family_template
from ..components.hub.library_warnings import suppress_library_warnings, suppress_loading_progress
from ..components.hub.single_files import is_single_file
from ..components.hub.template_format import PipelineTemplate, read_template
from ..pipeline_videocontrolnet import VideoControlNetPipeline
from .capabilities import check_supported_options
from .devices import choose_dtype
from .settings import Job

ACTIVATION_BYTES = 4 * 2**30  # VRAM that a transformer needs in addition to its weights, for a 1024×1024 image


def load_pipeline(job: Job, device: torch.device) -> VideoControlNetPipeline | DiffusersTranslator:
    """Load all models for `translate`. The result can serve any job with the same loading options."""
    assert job.template is not None
    for condition in (*job.condition, *(condition for _, condition in job.controlnet)):
        if condition not in CONDITION_NAMES:
            raise ValueError(f"unknown condition {condition!r}; choose from {', '.join(CONDITION_NAMES)}")
    if job.offload and device.type == "cpu":
        raise ValueError("--offload requires a GPU, but the device is cpu")
    index = {} if job.model is None else fetch_model_index(os.path.expanduser(job.model))[0]  # noqa: PTH111
    # The template of the model's family overrides the default template.
    template_name = (job.template == Job.template and get_family_template(index.get("_class_name"))) or job.template
    template = read_template(template_name)
    if template.pipeline is not None:
        index = index or fetch_model_index(template.base)[0]
        check_supported_options(job, getattr(diffusers, str(adapt_template(template, index).pipeline)), index)
    options: dict[str, Any] = {"dtype": choose_dtype(job.dtype, device, template.dtype)}
    if job.flow is not None:
        options["flow"] = templates.load_flow(job.flow)
    if job.no_safety_checker:
        options |= {"safety_checker": None} | ({} if template.pipeline else {"requires_safety_checker": False})
    with suppress_loading_progress(), suppress_library_warnings():
        vae = job.vae and adapters.load_vae(job.vae, template.base, options["dtype"])
        if vae and is_single_file(job.model or template.base):  # the file may contain no VAE
            options["vae"] = vae
        translator = _load_translator(job, template_name, template, index, options)
        pipe: DiffusionPipeline = getattr(translator, "pipe", translator)
        if job.vae is not None:
            adapters.replace_vae(pipe, vae, job.vae)
        adapters.add_loras(pipe, job.lora, job.lora_scale)
        for source in job.textual_inversion:
            adapters.add_textual_inversion(pipe, source)
        if job.ip_adapter:
            adapters.add_ip_adapter(pipe, job.ip_adapter, 1.0 if job.ip_adapter_scale is None else job.ip_adapter_scale)
    _move_to_device(pipe, device, offload=job.offload)
    if job.compile:
        for model in (pipe.unet, pipe.controlnet):
            model.compile(mode="reduce-overhead")
    return translator


def _load_translator(
    job: Job, template_name: str, template: PipelineTemplate, index: dict[str, Any], options: dict[str, Any]
) -> VideoControlNetPipeline | DiffusersTranslator:
    if template.pipeline is not None:
        extra_controlnets = [{"id": source, "condition": condition} for source, condition in job.controlnet]
        template = replace(template, controlnets=template.controlnets + extra_controlnets)
        return DiffusersTranslator.from_template(template, base=job.model, **options)
    if "conditions" in index:  # a saved pipeline, which includes its ControlNets and flow estimator
        pipe = VideoControlNetPipeline.from_pretrained(str(job.model), **options)
    else:
        pipe = VideoControlNetPipeline.from_template(template_name, base=job.model, **options)
    for source, condition in job.controlnet:
        adapters.add_controlnet(pipe, source, condition)
    return pipe


def _move_to_device(pipe: DiffusionPipeline, device: torch.device, *, offload: bool) -> None:
    if not offload:
        pipe.to(device)
    elif hasattr(pipe, "transformer") and not _has_enough_vram(pipe.transformer, device):
        # Offload per layer. The weights remain readable on the CPU, which the run's model digests require.
        pipe.enable_group_offload(device, offload_type="leaf_level", exclude_modules="vae")
    else:
        pipe.enable_model_cpu_offload(device=device)


def _has_enough_vram(model: torch.nn.Module, device: torch.device) -> bool:
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    return device.type != "cuda" or weight_bytes + ACTIVATION_BYTES < torch.cuda.mem_get_info(device)[0]
