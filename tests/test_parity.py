"""Keyframes equal the output of diffusers' pipelines for the same weights and seed."""

from dataclasses import replace

import cv2
import diffusers
import numpy as np
import PIL.Image
import pytest
import torch
from diffusers import StableDiffusionControlNetInpaintPipeline, StableDiffusionControlNetPipeline

from benchmarks.paired_clips import make_paired_clips
from tests.support.tiny import make_tiny_components, make_tiny_controlnet, make_tiny_pipeline
from videocontrolnet import PRESETS

SCHEDULERS = ["DDIM", "PNDM", "EulerAncestralDiscrete", "HeunDiscrete", "DPMSolverMultistep", "UniPCMultistep", "LCM"]
# diffusers' pipelines have no overscan, and draw noise directly from the generator.
DIFFUSERS_PRESET = replace(PRESETS["balanced"], overscan=0, fresh_noise=False, repair=0)
COMMON_OPTIONS = {
    "num_inference_steps": 4,
    "guidance_scale": 5.0,
    "negative_prompt": "red",
    "controlnet_conditioning_scale": 0.8,
}
SOURCE, TARGET = make_paired_clips(5, size=(48, 32), pan=(-2, 0))


def make_pipeline_pair(reference_class, scheduler="DDIM", in_channels=4, conditions="canny", **overrides):
    """Return a VideoControlNetPipeline and a `reference_class` pipeline with equal weights and separate schedulers."""
    pipe = make_tiny_pipeline(in_channels, conditions=conditions, **overrides)
    reference = reference_class(**make_tiny_components(in_channels) | overrides)
    for pipeline in (pipe, reference):
        pipeline.scheduler = getattr(diffusers, f"{scheduler}Scheduler").from_config(pipeline.scheduler.config)
        pipeline.set_progress_bar_config(disable=True)
    return pipe, reference


def generate_last_keyframe(pipe, video, **options):
    """Return its final latents and its request."""
    latents = []

    def record_latents(pipe, step, timestep, tensors):
        latents.append(tensors["latents"])
        return tensors

    options |= {"generator": torch.Generator().manual_seed(1), "gop_size": 10, "preset": DIFFUSERS_PRESET}
    *_, last = pipe.stream(video, "ink", callback_on_step_end=record_latents, records=True, **COMMON_OPTIONS | options)
    return latents[-1], last.record.request


def compute_max_error(latents, reference, **options):
    generator = torch.Generator().manual_seed(1)
    expected = reference("ink", generator=generator, output_type="latent", **COMMON_OPTIONS | options).images
    return float((latents - expected).abs().max())


def detect_edges(image):
    return PIL.Image.fromarray(cv2.Canny(image, 100, 200))


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_i_frame_matches_controlnet_pipeline(scheduler):
    pipe, reference = make_pipeline_pair(StableDiffusionControlNetPipeline, scheduler)
    latents, _ = generate_last_keyframe(pipe, SOURCE[:1])
    assert compute_max_error(latents, reference, image=detect_edges(SOURCE[0])) < 1e-4
    assert compute_max_error(latents, reference, image=detect_edges(SOURCE[4])) > 1e-2


def test_multi_controlnet_scales_and_intervals_match_controlnet_pipeline():
    torch.manual_seed(0)
    nets = [make_tiny_controlnet(), make_tiny_controlnet()]
    pipe, reference = make_pipeline_pair(StableDiffusionControlNetPipeline, conditions="canny+source", controlnet=nets)
    options = {
        "controlnet_conditioning_scale": [0.9, 0.4],
        "control_guidance_start": [0.0, 0.25],
        "control_guidance_end": [0.5, 0.75],
    }
    latents, _ = generate_last_keyframe(pipe, SOURCE[:1], **options)
    options["image"] = [detect_edges(SOURCE[0]), PIL.Image.fromarray(SOURCE[0])]
    assert compute_max_error(latents, reference, **options) < 1e-4
    assert compute_max_error(latents, reference, **options | {"control_guidance_end": 1.0}) > 1e-2


@pytest.mark.parametrize("in_channels", [4, 9])
@pytest.mark.parametrize(
    ("scheduler", "options"),
    [
        ("DDIM", {}),
        ("DDIM", {"strength": 0.5}),
        ("DDIM", {"guidance_scale": 1.0}),
        ("HeunDiscrete", {}),
        ("DPMSolverMultistep", {}),
    ],
)
def test_p_frame_matches_inpainting_pipeline(in_channels, scheduler, options):
    pipe, reference = make_pipeline_pair(StableDiffusionControlNetInpaintPipeline, scheduler, in_channels)
    latents, request = generate_last_keyframe(pipe, SOURCE, keyframes={0: TARGET[0]}, **options)
    cell_mask = np.kron(request.mask.reshape(8, 4, 12, 4).any(axis=(1, 3)), np.ones((4, 4), bool))
    assert 0.1 < cell_mask.mean() < 0.6
    image = np.where(request.mask[..., None], SOURCE[4], request.canvas) if "strength" in options else request.canvas

    def compute_inpainting_error(mask, control):
        images = {"image": PIL.Image.fromarray(image), "mask_image": PIL.Image.fromarray(mask)}
        return compute_max_error(latents, reference, control_image=detect_edges(control), **images, **options)

    assert compute_inpainting_error(cell_mask, SOURCE[4]) < 1e-4
    assert compute_inpainting_error(cell_mask, SOURCE[0]) > 1e-2
    assert compute_inpainting_error(np.roll(cell_mask, 4, axis=1), SOURCE[4]) > 1e-2
