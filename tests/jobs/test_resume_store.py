"""Segments and checkpoints, with a fake engine whose frames depend on its checkpointed state."""

import errno
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch

from tests.support.command_line import read_frames
from videocontrolnet.components.propagation.output import OutputFrame
from videocontrolnet.job import Job
from videocontrolnet.jobs import journal, renderer
from videocontrolnet.jobs.checkpoints import pack_checkpoint, unpack_checkpoint
from videocontrolnet.jobs.inputs import open_inputs
from videocontrolnet.jobs.resume_store import ResumeStore
from videocontrolnet.roles import write_exports
from videocontrolnet.runner import Cancelled, run_job
from videocontrolnet.writing import write_video

SHOTS = [range(20), range(20, 21), range(21, 30)]
KEYFRAME_INDICES = [0, 3, 6, 9, 12, 15, 18, 19, 20, 21, 24, 27, 29]


class FakeEngine:
    def __init__(self):
        self.rendered_indices, self.cancel_index, self.shots = [], None, SHOTS

    def stream(self, inputs, *, shots, resume):
        resume_index, memory = (resume[0], int(resume[1].get("memory", 0))) if resume else (-1, 0)
        for shot_index, shot in enumerate(self.shots):
            for index in (index for index in shot if shot_index in shots and index > resume_index):
                if index == self.cancel_index:
                    raise Cancelled
                memory = 1 if index == shot.start else memory + 1
                buffer = SimpleNamespace(to_tensors={"memory": torch.tensor(memory)}.copy)
                record = SimpleNamespace(buffer=buffer, shot_state={})
                image = np.random.default_rng([index, memory]).integers(256, size=(16, 16, 3), dtype=np.uint8)
                self.rendered_indices.append(index)
                kind, origin = ("P", "key") if index in KEYFRAME_INDICES else ("B", None)
                yield OutputFrame(index, kind, image, shot_index, record, origin=origin)


@pytest.fixture
def engine(monkeypatch):
    engine = FakeEngine()
    monkeypatch.setattr(renderer.Renderer, "stream", engine.stream)
    monkeypatch.setattr(renderer.Renderer, "find_shots", lambda *_: engine.shots)
    monkeypatch.setattr(journal, "MIN_SEGMENT_FRAMES", 7)
    return engine


@pytest.fixture
def job(engine, tmp_path):
    write_video(tmp_path / "in", np.zeros((30, 16, 16, 3), np.uint8))
    return Job(tmp_path / "in", tmp_path / "out.mp4", template=None, keyframes=tmp_path / "in", overwrite=True)


@pytest.fixture
def expected_content(job, engine):
    output = run_job(replace(job, output=job.output.with_stem("uninterrupted"))).output
    engine.rendered_indices.clear()
    return output.read_bytes()


@pytest.fixture
def cancelled_run(job, engine):
    def run_until_cancelled(index, job=job):
        engine.cancel_index = index
        with pytest.raises(Cancelled):
            run_job(job)
        engine.rendered_indices, engine.cancel_index = [], None
        return ResumeStore(next(job.output.parent.glob("out.mp4.unfinished/*-None")))

    return run_until_cancelled


def list_file_names(store):
    """Checkpoints are listed by their index only."""
    paths = store.path.glob("*/*")
    return sorted(path.name.split("-")[0] if path.parent.name == "checkpoints" else path.name for path in paths)


@pytest.mark.parametrize("is_saving_slow", [False, True])
def test_repeatedly_cancelled_run_writes_identical_file(
    is_saving_slow, job, engine, expected_content, cancelled_run, monkeypatch
):
    monkeypatch.setattr(journal, "NEGLIGIBLE_SAVE_SECONDS", -60 if is_saving_slow else 60)
    for index in (2, 8, 10, 14, 20, 21, 22, 28):
        last_keyframe = max(keyframe for keyframe in KEYFRAME_INDICES if keyframe < index)
        assert cancelled_run(index).list_finished_indices() == set(range(last_keyframe + 1))
    run_job(job)
    assert engine.rendered_indices == [28, 29] and job.output.read_bytes() == expected_content


def test_frames_are_stored_as_png_until_segment_is_full(job, cancelled_run, monkeypatch):
    monkeypatch.setattr(journal, "SEGMENT_TO_CHECKPOINT_RATIO", 1e6)
    assert list_file_names(cancelled_run(22)) == ["0-6.zip", "16-19.zip", "20-20.zip", "21", "21.png", "7-15.zip"]
    run_job(job)
    with av.open(job.output) as video:
        assert [index for index, frame in enumerate(video.decode()) if frame.key_frame][:5] == [0, 7, 16, 20, 21]


@pytest.mark.parametrize("corruption", ["deleted", "truncated", "zeroed"])
@pytest.mark.parametrize(
    ("name", "expected_indices"),
    [("segments/7-15.zip", range(16)), ("frames/22.png", range(21, 25)), ("checkpoints/24-*", range(21, 25))],
)
def test_corrupt_file_is_rendered_from_preceding_checkpoint(
    name, expected_indices, corruption, job, engine, expected_content, cancelled_run, monkeypatch
):
    monkeypatch.setattr(journal, "SEGMENT_TO_CHECKPOINT_RATIO", 1e6)
    (path,) = cancelled_run(25).path.glob(name)
    content, messages = path.read_bytes(), []
    if corruption == "deleted":
        path.unlink()
    else:
        path.write_bytes(b"" if corruption == "truncated" else content[:-40] + bytes(40))
    run_job(job, on_note=messages.append)
    assert engine.rendered_indices == [*expected_indices, *range(25, 30)]
    assert job.output.read_bytes() == expected_content
    assert any("Found corrupt files" in message for message in messages) == (corruption != "deleted")


def test_retained_checkpoint_shortens_recovery(job, engine, expected_content, cancelled_run):
    store = cancelled_run(19)
    store.list_files("segments")[range(7, 16)].unlink()
    store.get_checkpoint_path(18).unlink()
    run_job(job)
    assert engine.rendered_indices == list(range(4, 30)) and job.output.read_bytes() == expected_content


def test_unrelated_files_and_corrupt_metadata_lose_no_frames(job, engine, expected_content, cancelled_run):
    store = cancelled_run(25)
    for path in list(store.path.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    (store.path / "shots").mkdir()
    for name in ("settings.json", "shots/0 (1).safetensors", "frames/._21.png", "../delivered.json", "../user.txt"):
        (store.path / name).write_text("[1]")
    user_names = "notes.txt", "frames/00026.png", "2027-01 clips.zip", "1 lora.safetensors"
    user_files = {store.path / name for name in user_names}
    for path in user_files:
        path.write_text("user data")
    user_files |= set(store.path.glob("frames/* (1).png"))
    copy = shutil.copytree(store.path, f"{store.path} copy")
    run_job(job)
    assert engine.rendered_indices == list(range(25, 30)) and job.output.read_bytes() == expected_content
    assert ResumeStore(Path(copy)).list_finished_indices() and (store.path.parent / "user.txt").exists()
    assert {path for path in store.path.rglob("*") if path.is_file()} == user_files


def test_overlapping_segment_and_unreadable_file_invalidate_only_their_frames(
    job, engine, expected_content, cancelled_run, monkeypatch
):
    def read_bytes(path, read=Path.read_bytes):
        if path.name == "22.png":
            raise OSError(errno.EIO, "Input/output error")
        return read(path)

    store, inputs = cancelled_run(25), open_inputs(job)
    store.save_segment(range(4, 9), dict(enumerate(inputs.video)), inputs.video, inputs.encoding)
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    run_job(job)
    assert engine.rendered_indices == list(range(21, 30)) and job.output.read_bytes() == expected_content


def test_finished_frames_are_reused_when_scene_detection_changes(job, engine, expected_content, cancelled_run):
    cancelled_run(25)
    engine.shots = [range(10), range(10, 30)]
    run_job(job)
    assert engine.rendered_indices == list(range(25, 30)) and job.output.read_bytes() == expected_content


def test_exports_survive_cancellation_and_replace_earlier_exports(job, cancelled_run, tmp_path):
    job = replace(job, export_keyframes=tmp_path / "keyframes")
    write_exports(tmp_path / "keyframes", {1: ("key", 0)}, lambda _: np.zeros((16, 16, 3), np.uint8), inputs=())
    (cancelled_run(25, job).path / "exports" / "9.png").write_bytes(b"")
    rendered = {}
    run_job(job)
    run_job(replace(job, export_keyframes=None), on_frame=lambda frame: rendered.update({frame.index: frame.image}))
    assert sorted(int(path.stem) for path in (tmp_path / "keyframes").iterdir()) == KEYFRAME_INDICES
    for index in KEYFRAME_INDICES:
        assert np.array_equal(read_frames(tmp_path / "keyframes" / f"{index:05}.png")[0], rendered[index])


def test_checkpoint_packing_is_lossless():
    noise = np.random.default_rng(0).integers(-(2**29), 2**29, size=(1, 2, 3, 4), dtype=np.int32)
    limits = np.array([0, 127, 0, 128, 0, -128, 0, -129], np.int32)
    arrays = {"noise": noise, "limits": limits, "smooth": np.arange(99_999, dtype=np.int32), "float": np.array(0.1)}
    content = pack_checkpoint(arrays)
    np.testing.assert_equal(unpack_checkpoint(content), arrays)
    assert len(content) < 2000
