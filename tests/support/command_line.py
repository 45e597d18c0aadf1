"""Fixtures for command-line tests: a two-shot clip, a fast model and in-process command runners."""

import json
import shutil
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import cli
from videocontrolnet.components.hub.template_format import list_template_files
from videocontrolnet.jobs.provenance import LOADING_FIELDS, WEIGHT_FILE_FIELDS
from videocontrolnet.jobs.settings import is_option_set
from videocontrolnet.reading import open_video
from videocontrolnet.writing import write_video

WIDTH, HEIGHT, FRAME_COUNT, CUT_INDEX = 64, 48, 12, 7
FIRST_FRAME = "--end", 0.01
LOADING_OPTIONS = (*LOADING_FIELDS, *WEIGHT_FILE_FIELDS, "condition", "offload", "compile")


class CommandResult(NamedTuple):
    status: int
    lines: list  # stderr, without the progress bar and the device message
    stdout: str


def read_frames(path):
    return np.stack(list(open_video(path)))


def save_image(path, image):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(image).save(path)
    return path


def find_changed_pixels(output, source):
    return (output != source).any(axis=-1)


def make_two_shot_clip():
    lengths = CUT_INDEX, FRAME_COUNT - CUT_INDEX
    shots = [make_paired_clips(length, size=(WIDTH, HEIGHT), pan=(1.5, 0), seed=length)[0] for length in lengths]
    return np.concatenate(shots)


@pytest.fixture(scope="session")
def fast_model(tmp_path_factory):
    """The demonstration model with a native resolution of 64 px, so that it does not upsample the clip."""
    directory = tmp_path_factory.getbasetemp() / "fast_model"
    shutil.copytree(list_template_files()["demo"].with_suffix(""), directory)
    config = directory / "unet" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sample_size": 16}))
    return directory


@pytest.fixture(scope="session")
def original_clip(tmp_path_factory):
    write_video(directory := tmp_path_factory.mktemp("original") / "clip", make_two_shot_clip())
    return directory


@pytest.fixture
def clip(original_clip, tmp_path):
    return shutil.copytree(original_clip, tmp_path / "clip")


@pytest.fixture
def command(capsys):
    def run_command(*arguments):
        capsys.readouterr()
        status = cli.main(list(map(str, arguments)))
        stdout, stderr = capsys.readouterr()
        lines = [line for line in stderr.splitlines() if line.strip() and "%|" not in line and "Running on" not in line]
        return CommandResult(status, lines, stdout)

    return run_command


def make_fast_options(model):
    return ["--template", "demo", "--model", model, "--steps", 1, "--gop-size", 3]


@pytest.fixture(scope="session")
def pipeline_cache():
    return {}


@pytest.fixture
def shared_pipeline(fast_model, pipeline_cache, monkeypatch):
    """Jobs that load `fast_model` with default loading options reuse one pipeline, as in the web UI."""
    from videocontrolnet.jobs import models

    load_pipeline, expected = models.load_pipeline, {"template": "demo", "model": str(fast_model)}

    def load_cached_pipeline(job, device):
        if {name: value for name in LOADING_OPTIONS if is_option_set(value := getattr(job, name))} != expected:
            return load_pipeline(job, device)
        if device not in pipeline_cache:
            pipeline_cache[device] = load_pipeline(job, device)
        return pipeline_cache[device]

    monkeypatch.setattr(models, "load_pipeline", load_cached_pipeline)


@pytest.fixture
def translate(command, clip, fast_model, shared_pipeline, tmp_path):
    """Run `translate` on the clip. `options` override the defaults."""

    def run_translate(*options, output="out", sources=(clip,), prompt="ink sketch", seed=1, status=0):
        defaults = make_fast_options(fast_model)
        defaults += [*(["--prompt", prompt] if prompt else []), *([] if seed is None else ["--seed", seed])]
        result = command("translate", *sources, "-o", tmp_path / output, *defaults, *options)
        assert result.status == status, result.lines
        return result

    return run_translate
