"""A list of requests is generated in batches, and every frame equals its unbatched result up to rounding."""

from dataclasses import replace

import diffusers
import numpy as np
import PIL.Image
import pytest
import torch
from diffusers.callbacks import SDCFGCutoffCallback
from transformers import CLIPImageProcessor

from benchmarks.paired_clips import make_paired_clips
from tests.components.diffusers_backend.test_painter import FakeEditPipeline, make_pipeline
from tests.support.recorded_graph import mock_cuda_graphs
from tests.support.tiny import make_tiny_controlnet, make_tiny_ip_adapter_pipeline, make_tiny_pipeline
from tests.support.tiny_diffusers_models import make_tiny_sdxl
from videocontrolnet import PRESETS, DiffusersPainter, PaintingError
from videocontrolnet.components.diffusion import painter as base_painter
from videocontrolnet.components.diffusion.controlnet_painter import ControlNetPainter
from videocontrolnet.components.diffusion.options import GenerationOptions
from videocontrolnet.components.footage.source_frames import Shot
from videocontrolnet.components.propagation.painter import PaintRequest

SOURCE, TARGET = make_paired_clips(4, size=(48, 32), pan=(-5, 0))


def make_repair(index, left):
    mask, holes = np.zeros((2, 32, 48), bool)
    mask[8:24, left : left + 16] = holes[8:16, left : left + 8] = True
    shot = Shot(0, 0, SOURCE[0])
    return PaintRequest(index, SOURCE[index], TARGET[index], mask, holes, np.ones_like(mask), shot, is_repair=True)


REPAIRS = [make_repair(2, 0), make_repair(1, 12), make_repair(2, 28)]


def make_painter(pipe, prompt="ink", **options):
    options = GenerationOptions(**{"num_inference_steps": 8, "generator": torch.manual_seed(0)} | options)
    pipe._interrupt = False
    return ControlNetPainter(pipe, prompt, options, replace(PRESETS["balanced"], overscan=0))


def make_diffusers_painter(pipe, prompt="ink", **options):
    return DiffusersPainter(pipe, prompt, seed=0, num_inference_steps=4, overscan=0, **options)


def record_batch_sizes(module):
    batch_sizes = []
    module.register_forward_pre_hook(lambda _, arguments: batch_sizes.append(len(arguments[0])))
    return batch_sizes


def assert_equal_up_to_rounding(frames, expected):
    difference = np.abs(np.array(frames, int) - expected)
    assert difference.max() <= 1 and difference.mean() < 0.01


def assert_matches_unbatched(painter, unet, call_ratio=3):
    """`call_ratio` is the expected number of unbatched UNet calls per batched call."""
    batch_sizes = record_batch_sizes(unet)
    expected = [painter(request) for request in REPAIRS]
    unbatched_count = len(batch_sizes)
    assert painter.traits.accepts_batches
    assert_equal_up_to_rounding(painter(REPAIRS), expected)
    assert unbatched_count == call_ratio * (len(batch_sizes) - unbatched_count) > 0


@pytest.mark.parametrize("in_channels", [4, 9])
@pytest.mark.parametrize(
    "options",
    [{}, {"guidance_scale": 1.0}, {"eta": 1.0}, {"callback_on_step_end": SDCFGCutoffCallback(None, 0)}],
    ids=["guidance", "no guidance", "stochastic", "guidance cutoff"],
)
def test_batch_matches_unbatched_frames(in_channels, options):
    pipe = make_tiny_pipeline(in_channels)
    assert_matches_unbatched(make_painter(pipe, **options), pipe.unet)


@pytest.mark.parametrize("scheduler", ["EulerAncestralDiscrete", "DPMSolverMultistep", "LCM"])
def test_batch_supports_scheduler(scheduler):
    pipe = make_tiny_pipeline()
    pipe.scheduler = getattr(diffusers, f"{scheduler}Scheduler").from_config(pipe.scheduler.config)
    assert_matches_unbatched(make_painter(pipe), pipe.unet)


def test_batch_supports_two_controlnets():
    pipe = make_tiny_pipeline(controlnet=[make_tiny_controlnet(), make_tiny_controlnet()], conditions="canny+inpaint")
    assert_matches_unbatched(make_painter(pipe, control_guidance_end=[1, 0.5]), pipe.unet)


@pytest.mark.parametrize("guidance_scale", [1.0, 7.5])
def test_batch_supports_ip_adapter(guidance_scale):
    pipe, image = make_tiny_ip_adapter_pipeline(), PIL.Image.new("RGB", (32, 32), "red")
    assert_matches_unbatched(make_painter(pipe, ip_adapter_image=image, guidance_scale=guidance_scale), pipe.unet)


def test_batch_runs_vae_and_prompt_independent_layers_once():
    pipe, shapes = make_tiny_pipeline(), []

    def record_shapes(pipe, step, timestep, tensors):
        shapes.append((len(tensors["latents"]), len(tensors["prompt_embeds"])))
        return {}

    attention = pipe.unet.down_blocks[0].attentions[0].transformer_blocks[0].attn1
    modules = pipe.vae.encoder, pipe.vae.decoder, pipe.controlnet.controlnet_cond_embedding.conv_in, attention.to_q
    batch_sizes, names = list(map(record_batch_sizes, modules)), ["latents", "prompt_embeds"]
    make_painter(pipe, callback_on_step_end=record_shapes, callback_on_step_end_tensor_inputs=names)(REPAIRS)
    assert batch_sizes == [[3], [3], [3], [3, 3]] and shapes == [(3, 2)] * 2


def test_batches_are_split_by_prompt_shape_schedule_and_area(monkeypatch):
    monkeypatch.setattr(base_painter, "MIN_BATCH_AREA", 2 * 48 * 32)
    pipe, keyframe = make_tiny_pipeline(), replace(REPAIRS[0], is_repair=False)
    narrow = replace(REPAIRS[0], edit=np.broadcast_to(np.arange(48) < 16, (32, 48)))
    requests = [REPAIRS[0], make_repair(3, 0), keyframe, REPAIRS[1], narrow, REPAIRS[2], keyframe]
    painter = make_painter(pipe, {0: "ink", 3: "oil"}, num_inference_steps=2)
    batch_sizes = record_batch_sizes(pipe.vae.decoder)
    frames = painter(requests)
    assert batch_sizes == [2, 1, 1, 2, 1] and painter([]) == []
    assert_equal_up_to_rounding(frames, [painter(request) for request in requests])


def test_latents_initialize_every_keyframe_of_batch():
    painter = make_painter(make_tiny_pipeline(), num_inference_steps=2, latents=torch.randn(1, 4, 8, 12))
    keyframes = [replace(request, is_repair=False) for request in REPAIRS[:2]]
    assert_equal_up_to_rounding(painter(keyframes), [painter(request) for request in keyframes])


def test_graph_replay_matches_eager_batches(monkeypatch):
    mock_cuda_graphs(monkeypatch)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    eager, graphed = (make_painter(make_tiny_pipeline(), cuda_graphs=enabled) for enabled in (False, True))
    for requests in (REPAIRS, REPAIRS[:2], REPAIRS[::-1], REPAIRS[1:]):
        assert np.array_equal(graphed(requests), eager(requests))
    assert (len(replays), len(set(replays))) == (6, 2)


def inject_failures(pipe, failure, failing_rows):
    """`failing_rows` has one row index per decoder call. Return the batch sizes of those calls."""
    rows = iter(failing_rows)

    def corrupt_row(_, inputs, output):
        if (row := next(rows, None)) is not None:
            output[row] = torch.nan

    def block_row(images, clip_input):
        row = next(rows, None)
        return images, [index == row for index in range(len(images))]

    pipe.feature_extractor = CLIPImageProcessor()
    if failure == "nan":
        pipe.vae.decoder.register_forward_hook(corrupt_row)
    else:
        pipe.safety_checker = block_row
    return record_batch_sizes(pipe.vae.decoder)


@pytest.mark.parametrize("failure", ["nan", "blocked"])
@pytest.mark.parametrize("backend", ["pipeline", "diffusers"])
def test_failed_row_is_retried_alone(backend, failure):
    def generate_frames(requests, failing_rows):
        pipe = make_tiny_pipeline() if backend == "pipeline" else make_pipeline()
        painter = make_painter(pipe) if backend == "pipeline" else make_diffusers_painter(pipe, condition="canny")
        batch_sizes = inject_failures(pipe, failure, failing_rows)
        return painter(requests), batch_sizes

    (first, discarded, last), _ = generate_frames(REPAIRS, [])
    retried, _ = generate_frames(REPAIRS[1], [0])
    frames, batch_sizes = generate_frames(REPAIRS, [1])
    assert batch_sizes == [3, 1] and np.abs(retried.astype(int) - discarded).max() > 2
    assert_equal_up_to_rounding(frames, [first, retried, last])
    with pytest.raises(PaintingError, match="frame 1 in 3 attempts"):
        generate_frames(REPAIRS, [1, 0, 0])


@pytest.mark.parametrize("task", ["Img2Img", "Inpaint", "ControlNetImg2Img", "ControlNetInpaint"])
@pytest.mark.parametrize("family", ["StableDiffusion", "StableDiffusionXL"])
def test_diffusers_batch_matches_unbatched_frames(family, task):
    pipeline_class, options = getattr(diffusers, f"{family}{task}Pipeline"), {"negative_prompt": "red"}
    if family == "StableDiffusion":
        pipe = make_pipeline(pipeline_class)
    else:
        components = make_tiny_sdxl().components
        if "ControlNet" in task:
            components["controlnet"] = diffusers.ControlNetModel.from_unet(
                components["unet"], conditioning_embedding_out_channels=(4, 4, 4, 4)
            )
        pipe = pipeline_class(**components)
    if "ControlNet" in task:
        options["condition"] = "canny"
    assert_matches_unbatched(make_diffusers_painter(pipe, **options), pipe.unet)


def test_diffusers_batch_supports_long_prompt_and_inpaint_condition():
    pipe = make_pipeline()
    assert_matches_unbatched(make_diffusers_painter(pipe, "a b c d " * 25, condition="inpaint"), pipe.unet)


def test_diffusers_batch_supports_ip_adapter():
    components = make_tiny_ip_adapter_pipeline().components
    pipe = make_pipeline(**{name: components[name] for name in ("unet", "image_encoder", "feature_extractor")})
    painter = make_diffusers_painter(pipe, condition="canny", ip_adapter_image=PIL.Image.new("RGB", (32, 32), "red"))
    assert_matches_unbatched(painter, pipe.unet)


@pytest.mark.parametrize("variant", ["two ControlNets", "diffusers callback", "other option"])
def test_diffusers_call_without_batch_support_runs_per_request(variant):
    components, options = {
        "two ControlNets": ({"controlnet": [make_tiny_controlnet(), make_tiny_controlnet()]}, {}),
        "diffusers callback": ({}, {"callback_on_step_end": SDCFGCutoffCallback(None, 1)}),
        "other option": ({}, {"guess_mode": True}),
    }[variant]
    pipe = make_pipeline(**components)
    assert_matches_unbatched(make_diffusers_painter(pipe, condition="canny", **options), pipe.unet, call_ratio=1)


def test_editor_receives_one_image_per_call():
    pipe = FakeEditPipeline()
    assert len(DiffusersPainter(pipe, "ink")(REPAIRS)) == 3
    assert [type(call.image) for call in pipe.calls] == [PIL.Image.Image] * 3
