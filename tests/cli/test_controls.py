"""The generation, mask and input options of `translate` and `propagate`."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.support.command_line import (
    CUT_INDEX,
    FIRST_FRAME,
    FRAME_COUNT,
    HEIGHT,
    WIDTH,
    find_changed_pixels,
    read_frames,
    save_image,
)
from videocontrolnet import DisFlow, FlowEstimator, RaftFlow, VideoControlNetPipeline, segmenting
from videocontrolnet.components.hub import templates
from videocontrolnet.job import Job
from videocontrolnet.jobs import renderer
from videocontrolnet.jobs.inputs import open_inputs
from videocontrolnet.jobs.listener import Listener
from videocontrolnet.pictures import read_keyframes
from videocontrolnet.reading import open_video


def make_block_mask(left=16, right=32):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[16:32, left:right] = 255
    return mask


def test_generation_options_are_forwarded_to_pipeline(translate, stream_calls, clip):
    options = (
        "--preset fast --seed 7 --steps 2 --gop-size 5 --guidance-scale 0 --negative-prompt blur --strength 0.5 "
        "--condition source --control-scale 0.7 --control-start 0.1 --control-end 0.9 --dtype bfloat16 "
        "--prompt-at 1 neon --prompt-at 2 oil --end 0.1"
    )
    translate(*options.split())
    (call,) = stream_calls
    expected = {
        "preset": "fast",
        "num_inference_steps": 2,
        "gop_size": 5,
        "guidance_scale": 0,
        "negative_prompt": "blur",
        "strength": 0.5,
        "conditions": ["source"],
        "controlnet_conditioning_scale": [0.7],
        "control_guidance_start": [0.1],
        "control_guidance_end": [0.9],
        "prompt": {0: "ink sketch", 1: "neon", 2: "oil"},
    }
    assert {name: call[name] for name in expected} == expected
    assert (call["generator"].initial_seed(), call["pipe"].unet.dtype) == (7, torch.bfloat16)
    assert call["pipe"].unet.config.sample_size == 16  # from --model


@pytest.mark.parametrize("is_enabled", [False, True])
def test_cuda_graphs_and_half_flow_are_opt_in(is_enabled, clip):
    job = Job(clip, "out", prompt="ink", cuda_graphs=is_enabled, half_flow=is_enabled)
    pipe = Mock(spec=VideoControlNetPipeline, controlnet_count=0, flow=RaftFlow())
    pipe.execution_device, pipe.stream.return_value = torch.device("cuda"), []
    job_renderer = renderer.Renderer(job, pipe, local_rank=0, listener=Listener())
    list(job_renderer.stream(open_inputs(job), shots=[0], resume=None))
    options = pipe.stream.call_args.kwargs
    assert options.get("cuda_graphs", False) == ("callback_on_step_end" not in options) == is_enabled
    assert options["flow"].config.half_precision == is_enabled and not pipe.flow.config.half_precision


def test_shot_prompts_apply_per_shot(translated_frames):
    baseline = translated_frames()
    by_shot = translated_frames("--shot-prompt", "ink sketch", "--shot-prompt", "neon lights", prompt=None)
    changed_indices = np.flatnonzero(find_changed_pixels(by_shot, baseline).any(axis=(1, 2)))
    assert changed_indices.tolist() == list(range(CUT_INDEX, FRAME_COUNT))


def test_mask_inversion_and_feather(translated_frames, clip, tmp_path):
    source, inside = read_frames(clip)[0], make_block_mask() > 0
    options = (*FIRST_FRAME, "--mask", save_image(tmp_path / "mask.png", make_block_mask()), "--mask-feather")
    hard, inverted, soft = (
        find_changed_pixels(translated_frames(*options, *extra_options)[0], source)
        for extra_options in ([0], [0, "--invert-mask"], [6])
    )
    assert hard[inside].mean() > 0.9 and not hard[~inside].any()
    assert inverted[~inside].mean() > 0.9 and not inverted[inside].any()
    assert soft[24, 13] and not soft[:, :10].any()


def test_full_length_masks_are_trimmed_with_input(translated_frames, clip, tmp_path):
    for index in range(FRAME_COUNT):
        save_image(tmp_path / "masks" / f"{index}.png", make_block_mask() * (index == 3))
    output = translated_frames("--mask", tmp_path / "masks", "--start", 2 / 24, "--end", 5 / 24)
    assert find_changed_pixels(output, read_frames(clip)[2:5]).any(axis=(1, 2)).tolist() == [False, True, False]


def test_mask_is_tracked_from_its_start_frame(translated_frames, clip, tmp_path):
    output = translated_frames("--mask", save_image(tmp_path / "mask.png", make_block_mask(24, 40)), "--track-mask", 4)
    edited = find_changed_pixels(output, read_frames(clip))
    centers = [np.nonzero(edited[index])[1].mean() for index in (0, 4, 6)]
    assert centers == pytest.approx([31.5 - 6, 31.5, 31.5 + 3], abs=1.5)
    assert not edited[CUT_INDEX:].any()


def test_clicks_and_box_are_forwarded_to_segmenter(translated_frames, clip, monkeypatch):
    received = {}
    monkeypatch.setattr(
        segmenting, "segment", lambda video, **keywords: received.update(keywords) or (make_block_mask() for _ in video)
    )
    options = "--click 20,21 --click 22,23 --box 1,2,30,40 --track-mask 1 --mask-feather 0 --end 0.05"
    edited = find_changed_pixels(translated_frames(*options.split()), read_frames(clip)[:2])
    assert (received["points"], received["box"], received["frame"]) == ([(20, 21), (22, 23)], (1, 2, 30, 40), 1)
    assert edited.any() and not edited[:, make_block_mask() == 0].any()


@pytest.mark.parametrize("case", ["by frame", "by shot", "masks and keyframes"])
def test_preview_equals_first_frames_of_full_run(case, translate, translated_frames, clip, tmp_path):
    for index in range(FRAME_COUNT):
        save_image(tmp_path / "masks" / f"{index}.png", make_block_mask(2 * index, 30 + index))
    save_image(tmp_path / "keyframes" / "9.png", 255 - read_frames(clip)[9])
    options = {
        "by frame": ["--prompt-at", 0, "ink", "--prompt-at", 5, "neon", "--condition-frames", clip],
        "by shot": ["--shot-prompt", "ink", "--shot-prompt", "neon"],
        "masks and keyframes": ["--prompt", "ink", "--mask", tmp_path / "masks", "--keyframes", tmp_path / "keyframes"],
    }[case]
    translate(*options, "--preview", output="preview", prompt=None)
    previews, full = read_keyframes(tmp_path / "preview"), translated_frames(*options, prompt=None)
    assert list(previews) == [0, CUT_INDEX]
    assert np.array_equal(list(previews.values()), full[[0, CUT_INDEX]])


def test_user_keyframes_are_reproduced(translated_frames, command, clip, tmp_path):
    keyframes = 255 - read_frames(clip)
    save_image(tmp_path / "keyframes" / "2.png", keyframes[2])
    assert np.array_equal(translated_frames("--keyframes", tmp_path / "keyframes", "--end", 0.2)[2], keyframes[2])

    arguments = ("propagate", clip, "-o", tmp_path / "propagated", "--keyframes", tmp_path / "keyframes")
    assert "none in frames 7 to 11" in command(*arguments).lines[0]
    save_image(tmp_path / "keyframes" / "9.png", keyframes[9])
    assert command(*arguments).status == 0
    propagated = read_frames(tmp_path / "propagated")
    assert np.array_equal(propagated[[2, 9]], keyframes[[2, 9]])
    assert np.abs(propagated.astype(int) - keyframes)[:, :, 8:-8].mean() < 5


def test_propagate_forwards_options(command, clip, tmp_path, monkeypatch):
    received, propagate, flow = {}, renderer.propagate, DisFlow(finest_scale=0)
    monkeypatch.setattr(
        renderer, "propagate", lambda video, **keywords: received.update(keywords) or propagate(video, **keywords)
    )
    monkeypatch.setattr(templates, "load_flow", {"raft": flow}.get)
    save_image(tmp_path / "keyframes" / "0.png", 255 - read_frames(clip)[0])
    mask = save_image(tmp_path / "mask.png", make_block_mask())
    options = "--flow", "raft", "--preset", "paper", "--gop-size", 2, "--end", 0.1, "--mask", mask
    command("propagate", clip, "-o", tmp_path / "out", "--keyframes", tmp_path / "keyframes", *options)
    assert (received["flow"], received["preset"], received["gop_size"]) == (flow, "paper", 2)
    edited = find_changed_pixels(read_frames(tmp_path / "out"), read_frames(clip)[:3])
    assert edited.any() and not edited[:, :10].any()


def test_size_fps_and_debug_options_are_applied(translate, stream_calls, tmp_path):
    options = "--size", "32x24", "--fps", 10, "--end", 0.5, "--debug", tmp_path / "debug"
    lines = translate(*options, output="out.mp4").lines
    assert "processing at 32×24" in lines[0] and stream_calls[0]["max_area"] == 32 * 24
    output = open_video(tmp_path / "out.mp4")
    assert (output.width, output.height, output.rate, len(output)) == (WIDTH, HEIGHT, 10, 5)
    assert list(read_keyframes(tmp_path / "debug")) == [0, 3, 4]


def test_flow_cache_is_reused_for_second_prompt(translated_frames, tmp_path, monkeypatch):
    options = "--flow-cache", tmp_path / "flows", "--end", 0.1
    first = translated_frames(*options)
    for path in (tmp_path / "flows").iterdir():
        content = path.read_bytes()
        path.write_bytes(content[:-9000] + bytes(9000))
    assert np.array_equal(translated_frames(*options), first)  # corrupt entries are recomputed
    monkeypatch.setattr(FlowEstimator, "estimate_both_ways", None)
    assert find_changed_pixels(translated_frames(*options, prompt="neon lights"), first).any()
