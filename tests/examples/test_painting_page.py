"""Runs the examples in docs/painting.md and checks their documented results."""

import json
import re
import shlex
from pathlib import Path

import numpy as np

from benchmarks.oracle import compute_psnr
from benchmarks.paired_clips import make_paired_clips
from tests.support.command_line import read_frames
from tests.support.paths import CHECKOUT
from tests.support.tiny import reduce_overscan
from videocontrolnet.jobs.job_run import JobRun
from videocontrolnet.pictures import read_keyframes
from videocontrolnet.writing import write_video


def test_documented_examples_run_and_match_description(command, fast_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reduce_overscan(monkeypatch)
    write_video("in.mp4", make_paired_clips(31, size=(64, 48), pan=(0.6, 0), object_count=1, speed=4)[0])
    frames, outputs, namespace = {}, [], {}
    monkeypatch.setattr(
        JobRun, "_report_frame", lambda run, frame, *_: frames.setdefault(run.job.output.name, []).append(frame)
    )
    page = (CHECKOUT / "docs/painting.md").read_text("utf-8")
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", page):
        if language == "python":
            exec(block, namespace)
        for line in block.splitlines() if language == "sh" else ():
            fast_options = ["--model", fast_model, "--steps", 1] if "translate" in line else []
            result = command(*shlex.split(line)[1:], *fast_options)
            assert result.status == 0, result.lines
            outputs.append(result.stdout)

    planned = json.loads(command("plan", "in.mp4", "--gop-size", 10, "--json").stdout)["key_frames"]
    repaired = [frame.index for frame in frames["first.mp4"] if frame.repairs]
    assert planned == [0, 10, 20, 30] and "keyframes: 0, 10, 20, 30" in outputs[0]
    assert repaired and list(read_keyframes("keys")) == sorted(planned + repaired)
    assert not any(frame.repairs or (frame.record and frame.record.request) for frame in frames["second.mp4"])
    pairs = zip(frames["first.mp4"], frames["second.mp4"], strict=True)
    assert [first.index for first, second in pairs if second.image.mean() < first.image.mean() - 2] == [*range(11, 30)]
    for index in (*range(11), 30):
        assert compute_psnr(frames["first.mp4"][index].image, frames["second.mp4"][index].image) > 35

    (suggested,) = Path("next").iterdir()
    assert f"Paint frame {int(suggested.stem)} next." in outputs[4]
    for source, branded, layer in zip(read_frames("in.mp4"), frames["branded.mp4"], frames["logo.mov"], strict=True):
        is_transparent = layer.image[..., 3] == 0
        assert np.abs(branded.image.astype(int) - source)[is_transparent].max() <= 1 and is_transparent.mean() > 0.9
    assert frames["logo.mov"][15].image[24, 32].tolist() == [255, 0, 0, 255]
    assert len(read_frames("logo.mov")) == 31
