"""Errors and warnings are printed as single lines."""

import errno
import logging
import warnings

import numpy as np
import pytest
import torch

from tests.support.command_line import save_image
from tests.support.edge_cases import INVALID_CASES
from videocontrolnet import PaintingError, VideoControlNetPipeline
from videocontrolnet.jobs import models


@pytest.fixture
def forbidden_model_loading(shared_pipeline, monkeypatch):
    monkeypatch.setattr(models, "load_pipeline", lambda *_: pytest.fail("a model was loaded"))


@pytest.mark.parametrize("name", INVALID_CASES)
def test_invalid_video_prints_single_line_error(name, edge_case_videos, translate, forbidden_model_loading, tmp_path):
    source, expected = edge_case_videos[name]
    (line,) = translate(sources=[source], output="out.mp4", status=1).lines
    assert name in line and expected["error"].split(",")[0] in line
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--steps 0", "--steps must be in [1, 1000], got 0"),
        ("--steps many", "--steps"),
        ("--seed -1", "--seed"),
        ("--strength nan", "--strength"),
        ("--strength 0.5", "--steps times --strength must be at least 1"),
        ("--guidance-scale inf", "--guidance-scale"),
        ("--gop-size 0", "--gop-size"),
        ("--preset best", "balanced"),
        ("--size big", "960x540"),
        ("--size 0x0", "--size"),
        ("--promt x", "--promt"),
        ("--start 9", "clip: no frames"),
        ("--prompt-at x y", "non-negative integer"),
        ("--prompt-at 12 y", "0 to 11"),
        ("--prompt-at 0 y", "second prompt for frame 0"),
        ("--shot-prompt y", "--shot-prompt"),
        ("--control-start 0.6 --control-end 0.5", "--control-start"),
        ("--invert-mask", "requires --mask"),
        ("--mask absent.png", "absent.png"),
        ("--mask square.png", "square.png: the mask is 20×20"),
        ("--mask two_frames", "two_frames: the masks cover frames 0 to 1"),
        ("--mask out_of_range --track-mask", "single image"),
        ("--mask square.png --click 1,1", "--mask"),
        ("--click 64,1", "outside"),
        ("--box 9,9,2,2", "--box"),
        ("--keyframes out_of_range", "12.png: this keyframe is for frame 12"),
        ("--keyframes two_frames", "two_frames: keyframe 0 is 20×20"),
        ("--condition-frames two_frames", "two_frames: the conditions cover frames 0 to 1"),
        ("--lora style.ckpt", "style.ckpt: only .safetensors"),
        ("--textual-inversion word.pt", "word.pt: only .safetensors"),
        ("--lora absent.safetensors", "absent.safetensors: no such file"),
        ("--lora text.safetensors", "text.safetensors: invalid or truncated safetensors file"),
        ("--reference-image square.png", "--ip-adapter"),
        ("--device unknown", "--device unknown"),
        ("--debug clip", "--debug"),
        ("--debug square.png/inside", "square.png"),
        ("-o clip --overwrite", "overwrite the input"),
        ("-o two_frames --overwrite --keyframes two_frames", "overwrite the input"),
        ("-o existing.mp4", "--overwrite"),
        ("-o absent/out.mp4", "does not exist"),
        ("-o out.xyz", "unknown extension"),
        ("-o out.mp4 --preview", "requires an output directory"),
    ],
)
def test_invalid_options_print_single_line_error_before_model_loading(
    options, expected_message, translate, forbidden_model_loading, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    for name in ("square.png", "two_frames/00000.png", "two_frames/00001.png", "out_of_range/12.png"):
        save_image(tmp_path / name, np.full((20, 20, 3), 255, np.uint8))
    for name in ("text.safetensors", "existing.mp4"):
        (tmp_path / name).write_text("user data")
    original_paths = sorted(tmp_path.rglob("*"))
    result = command("translate", "clip", "-o", "out", "--prompt", "ink", "--steps", 1, *options.split())
    (line,) = result.lines
    assert result.status in (1, 2) and expected_message in line
    assert sorted(tmp_path.rglob("*")) == original_paths and (tmp_path / "existing.mp4").read_text() == "user data"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--template absent", "demo"),
        ("--condition unknown", "canny"),
        ("--flow absent", "dis"),
        ("--model model.ckpt", "safetensors"),
        ("--offload --device cpu", "GPU"),
        ("--control-scale 1 --control-scale 2", "2 of --control-scale for 1 ControlNet"),
    ],
)
def test_invalid_model_options_print_single_line_error(options, expected_message, translate, tmp_path):
    (line,) = translate(*options.split(), status=1).lines
    assert expected_message in line and not list(tmp_path.glob("out*"))


def test_prompt_is_required(translate):
    assert "--prompt" in translate(prompt=None, status=1).lines[0]


@pytest.mark.parametrize(
    ("error", "status", "expected_message"),
    [
        (KeyboardInterrupt(), 130, "again to resume"),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "disk is full"),
        (torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB"), 1, "--offload"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), 1, "--size"),
        (RuntimeError("Invalid buffer size: 4.3 GB"), 1, "--size"),
        (MemoryError(), 1, "--size"),
        (PaintingError("The safety checker blocked frame 0"), 1, "blocked frame 0"),
    ],
)
def test_runtime_errors_print_single_line_message(error, status, expected_message, translate, monkeypatch):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(VideoControlNetPipeline, "denoise_latents", raise_error)
    (line,) = translate(status=status).lines
    assert expected_message in line


def test_warnings_are_printed_once_on_one_line(translate, monkeypatch):
    def emit_warnings(*_, **__):
        for _ in range(2):
            warnings.warn("a GPU\n  is idle", stacklevel=1)
            warnings.warn("an argument is renamed", FutureWarning, stacklevel=1)
            logging.getLogger("videocontrolnet.components").warning("%s is ignored", "a LoRA")
        raise ValueError("load failed")

    monkeypatch.setattr(models, "load_pipeline", emit_warnings)
    assert translate(status=1).lines == ["warning: a GPU is idle", "warning: a LoRA is ignored", "error: load failed"]


def test_control_characters_in_file_names_are_escaped(translate, tmp_path):
    (line,) = translate(sources=[tmp_path / "a\x1b[2J\nb.mp4"], status=1).lines
    assert "\x1b" not in line and "b.mp4" in line
