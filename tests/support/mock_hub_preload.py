"""Initialization that the fork server of mock_hub.py runs once for all its children. It makes no Hub request."""

import atexit
import gc
import os
import re
from functools import cache
from importlib import import_module
from importlib.machinery import SourceFileLoader

import diffusers
import torch
import transformers
from transformers import conversion_mapping

from videocontrolnet.components.hub.flatten import build_community_source

for module_name in ("pytest", "imageio.v3", "peft", "diffusers.guiders", "videocontrolnet.jobs.models"):
    import_module(module_name)
for module_name in ("videocontrolnet.cli", "videocontrolnet.runner", "diffusers.pipelines.stable_diffusion"):
    import_module(module_name)

# Both libraries import a class's module on first attribute access.
DIFFUSERS_CLASSES = """StableDiffusionPipeline StableDiffusionXLPipeline StableDiffusionXLControlNetInpaintPipeline
    Flux2KleinPipeline Flux2KleinInpaintPipeline QwenImageEditPipeline QwenImageEditInpaintPipeline"""
for class_name in DIFFUSERS_CLASSES.split():
    getattr(diffusers, class_name)
for class_name in ("DepthAnythingForDepthEstimation", "Dinov2Backbone", "DPTImageProcessor", "CLIPImageProcessor"):
    getattr(transformers, class_name)

FLAT_SOURCE = build_community_source().encode()
FLAT_CODE = compile(FLAT_SOURCE, "videocontrolnet.py", "exec")
compile_module = SourceFileLoader.source_to_code


def compile_with_flat_cache(loader, source, *args, **options):
    """diffusers imports the flattened file about five times per load. Saved copies differ only in a comment trailer."""
    is_flat = source.startswith(FLAT_SOURCE) and re.fullmatch(rb"\n# .*\n", source[len(FLAT_SOURCE) :])
    return FLAT_CODE if is_flat else compile_module(loader, source, *args, **options)


SourceFileLoader.source_to_code = compile_with_flat_cache
conversion_mapping.get_checkpoint_conversion_mapping("clip")
torch.cuda.is_available = cache(torch.cuda.is_available)  # offloading probes the driver once per tensor
atexit.register(os._exit, 0)  # skip the slow interpreter finalization
gc.freeze()  # otherwise every child's garbage collector would traverse, and therefore copy, all of the above
