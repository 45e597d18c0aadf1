"""These tests use CUDA and float16 if available, and otherwise a CPU mock of CUDA graphs."""

import numpy as np
import pytest
import torch

from benchmarks.paired_clips import make_paired_clips
from tests.support.recorded_graph import mock_cuda_graphs
from tests.support.tiny import make_tiny_controlnet, make_tiny_pipeline, save_lora
from videocontrolnet.components.diffusion.crop import Crop
from videocontrolnet.components.diffusion.step_graphs import StepGraphs

DEVICE_AND_DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
CLIP = make_paired_clips(5, size=(48, 32), pan=(-3, 0))[0]
CLIP[1, 10:22, 20:32] = 255  # this triggers a repair


@pytest.fixture
def replays(monkeypatch):
    if not torch.cuda.is_available():
        mock_cuda_graphs(monkeypatch)
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(graph) or replay(graph))
    return calls


def stream_clip(pipe, **options):
    settings = {"gop_size": 2, "repair": 1, "num_inference_steps": 4, "generator": torch.manual_seed(0)}
    return pipe.stream(CLIP, "ink", cuda_graphs=True, **settings, **options)


def stack_images(frames):
    return np.stack([frame.image for frame in frames])


@pytest.mark.parametrize("variant", ["fast", "inpainting", "two ControlNets", "LoRA"])
def test_graph_replay_matches_eager_execution(variant, replays, monkeypatch, tmp_path):
    components, options = {
        "fast": ({"lcm_lora": save_lora(tmp_path)}, {"preset": "fast"}),
        "inpainting": ({"in_channels": 9}, {}),
        "two ControlNets": (
            {"controlnet": [make_tiny_controlnet(), make_tiny_controlnet()]},
            {"control_guidance_end": [1, 0.5]},
        ),
        "LoRA": ({}, {"cross_attention_kwargs": {"scale": 0.5}}),
    }[variant]
    pipe = make_tiny_pipeline(**components)
    if variant == "LoRA":
        pipe.load_lora_weights(tmp_path)
    replayed = stack_images(stream_clip(pipe.to(*DEVICE_AND_DTYPE), **options))
    assert len(replays) > 2 * len(set(replays)) > 0
    monkeypatch.setattr(StepGraphs, "refresh_cache", lambda *_: False)
    assert np.array_equal(replayed, stack_images(stream_clip(pipe, **options)))


def test_model_change_during_paused_stream_takes_effect(replays, monkeypatch, tmp_path):
    lora = save_lora(tmp_path)

    def stream_with_lora_changes():
        pipe = make_tiny_pipeline().to(*DEVICE_AND_DTYPE)
        frames = stream_clip(pipe)
        next(frames)
        pipe.load_lora_weights(lora, adapter_name="added")
        stack_images(next(frames) for _ in range(2))
        pipe.set_adapters("added", 0.3)
        return stack_images(frames)

    replayed = stream_with_lora_changes()
    monkeypatch.setattr(StepGraphs, "refresh_cache", lambda *_: False)
    assert replays and np.array_equal(replayed, stream_with_lora_changes())


def test_forward_hook_disables_graph_replay(replays):
    pipe, steps = make_tiny_pipeline().to(*DEVICE_AND_DTYPE), []
    pipe.unet.conv_in.register_forward_hook(lambda *call: steps.append(call[-1].float().sum().item()))
    next(stream_clip(pipe))
    assert len(set(steps)) == 4 and not replays


def test_repair_crops_use_few_sizes_and_round_trip():
    rng, shapes = np.random.default_rng(0), set()
    frame = rng.integers(1, 256, (540, 960, 3), np.uint8)
    full_crop = Crop.from_mask(np.ones((540, 960), bool), native_side=512, cell_size=8, overscan=24)
    for top, left, height, width in rng.integers(1, (540, 960, 540, 960), (60, 4)):
        repair = np.zeros((540, 960), bool)
        repair[top - 1 : top + height, left - 1 : left + width] = True
        crop = full_crop.restrict_to_repair(repair)
        shapes.add(crop.extract_view(frame).shape)
        assert np.array_equal(crop.paste_view(crop.extract_view(frame), 0 * frame)[repair], frame[repair])
    assert 3 <= len(shapes) <= 6
