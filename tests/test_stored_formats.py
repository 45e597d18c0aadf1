"""Compatibility with files written by earlier releases. Never regenerate them; add a directory for a new format.

version_2 was written by release 0.2.0 from its two-shot clip, with the pipeline of version_1. Both of its runs were
cancelled at frame 7, which left a segment for frames 0 to 4, PNG files for frames 5 to 7 and a checkpoint.
"""

import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.command_line import read_frames
from tests.support.paths import DATA
from videocontrolnet import CachedFlow, DisFlow, FlowEstimator, VideoControlNetPipeline, open_video, plan
from videocontrolnet.job import Job
from videocontrolnet.jobs.journal import Journal
from videocontrolnet.jobs.provenance import compute_model_digest
from videocontrolnet.pictures import read_keyframes
from videocontrolnet.roles import read_roles
from videocontrolnet.runner import run_job

VERSION_1, VERSION_2 = DATA / "version_1", DATA / "version_2"
MOTION_SETTINGS = {"gop_size": 2, "device": "cpu"}
SETTINGS = MOTION_SETTINGS | {"model": VERSION_1 / "pipeline", "prompt": "ink", "steps": 2, "dtype": "float32"}


def test_saved_pipeline_loads_all_components():
    pipe = VideoControlNetPipeline.from_pretrained(VERSION_1 / "pipeline")
    assert (pipe.config.conditions, pipe.config.default_guidance_scale) == ("source", 3.0)
    assert (pipe.flow.config.patch_stride, pipe.masker.config.alpha) == (5, 60)
    options = {"num_inference_steps": 2, "generator": torch.manual_seed(0), "preset": "paper"}  # disables overscan
    image = next(pipe.stream(open_video(VERSION_1 / "clip"), "ink", **options)).image
    assert np.abs(image.astype(int) - read_frames(VERSION_1 / "painted.png")[0]).max() <= 2


def test_format_1_state_is_resumed(tmp_path):
    shutil.copytree(VERSION_1 / "out.unfinished", tmp_path / "out.unfinished")
    job, rendered = Job(VERSION_1 / "clip", tmp_path / "out", **SETTINGS), []
    assert run_job(job, on_frame=lambda frame: rendered.append(frame.index)).seed == 7
    (stored_frames,) = VERSION_1.glob("out.unfinished/*/frames")
    assert rendered == [3, 4] and np.array_equal(read_frames(job.output)[:3], read_frames(stored_frames))


@pytest.mark.parametrize(("name", "expected"), [("frames/1.png", [1, 3, 4]), ("shots/0.safetensors", [3, 4])])
def test_zeroed_format_1_file_is_recomputed(name, expected, tmp_path):
    (path,) = shutil.copytree(VERSION_1 / "out.unfinished", tmp_path / "out.unfinished").glob(f"*/{name}")
    content = path.read_bytes()
    path.write_bytes(content[:800].ljust(len(content), b"\0"))
    job, rendered, messages = Job(VERSION_1 / "clip", tmp_path / "out", **SETTINGS), [], []
    run_job(job, on_frame=lambda frame: rendered.append(frame.index), on_note=messages.append)
    assert rendered == expected and any("Found corrupt files" in message for message in messages)
    assert min(frame.mean() for frame in open_video(job.output)) > 30


def read_stored_frames(store_path):
    (segment_path,) = store_path.glob("segments/*.zip")
    with zipfile.ZipFile(segment_path) as segment:
        frames = [np.asarray(Image.open(segment.open(f"{index}k"))) for index in range(5)]  # one PNG per packet
    return [*frames, *read_frames(store_path / "frames")]


@pytest.mark.parametrize("name", ["translated", "propagated"])
def test_format_2_state_is_resumed_from_checkpoint(name, tmp_path, monkeypatch):
    def record_gop(journal, gop, exports):
        computed.extend(frame.index for frame in gop)
        original_add(journal, gop, exports)

    computed, messages, original_add = [], [], Journal.add_gop
    monkeypatch.setattr(Journal, "add_gop", record_gop)
    (store_path,) = (VERSION_2 / f"{name}.unfinished").iterdir()
    shutil.copytree(store_path.parent, tmp_path / "out.unfinished")
    settings = {
        "translated": SETTINGS | {"export_keyframes": tmp_path / "keyframes"},
        "propagated": MOTION_SETTINGS | {"template": None, "keyframes": VERSION_2 / "keyframes"},
    }[name]
    job = run_job(Job(VERSION_2 / "clip", tmp_path / "out", **settings), on_note=messages.append)
    assert computed == [8, 9] and not any("Found corrupt files" in message for message in messages)
    frames = read_frames(job.output)
    assert np.array_equal(frames[:8], read_stored_frames(store_path))
    expected = read_keyframes(VERSION_2 / "keyframes")  # exported by an uninterrupted run
    assert np.abs(frames[9].astype(int) - expected[9]).max() <= 2
    if job.export_keyframes:
        exported = read_keyframes(job.export_keyframes)
        assert job.seed == 7 and list(exported) == list(expected)
        assert all(np.array_equal(exported[number], expected[number]) for number in expected if number < 8)


def test_flow_cache_entry_is_hit(command, tmp_path, monkeypatch):
    cache = shutil.copytree(VERSION_2 / "flow_cache", tmp_path / "cache")
    entries = sorted(cache.iterdir())
    monkeypatch.setattr(FlowEstimator, "estimate_both_ways", lambda *_: pytest.fail("the flow cache was missed"))
    assert command("plan", VERSION_2 / "clip", "--end", 0.08, "--flow-cache", cache, "--device", "cpu").status == 0
    plan(read_frames(VERSION_2 / "clip")[:2], flow=CachedFlow(DisFlow(), cache))
    assert sorted(cache.iterdir()) == entries


def test_exported_keyframes_are_reproduced_without_generation(tmp_path, monkeypatch):
    monkeypatch.setattr(
        VideoControlNetPipeline, "denoise_latents", lambda *_, **__: pytest.fail("a frame was generated")
    )
    job = run_job(Job(VERSION_2 / "clip", tmp_path / "out", seed=8, keyframes=VERSION_2 / "keyframes", **SETTINGS))
    frames, keyframes = read_frames(job.output), read_keyframes(job.keyframes)
    assert list(keyframes) == sorted(read_roles(job.keyframes.iterdir())) == [0, 2, 4, 5, 7, 9]
    assert all(np.array_equal(frames[number], image) for number, image in keyframes.items())


def test_new_default_config_key_preserves_model_digest():
    def make_model_class(defaults):
        class Model:
            def __init__(self, width=8, new_key=(1, 2), nested={"width": 8, **defaults}):  # noqa: B006
                self.config = {"width": width, **defaults, "nested": nested | {"width": width}}

        return Model

    old_class, new_class = make_model_class({}), make_model_class({"new_key": [1, 2]})
    assert (
        compute_model_digest(old_class(4)) == compute_model_digest(new_class(4)) != compute_model_digest(new_class(6))
    )
