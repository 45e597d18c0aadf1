import json

import numpy as np
import pytest

from benchmarks.paired_clips import make_paired_clips
from tests.support.command_line import CUT_INDEX, FRAME_COUNT, read_frames, save_image
from videocontrolnet import plan, propagate
from videocontrolnet.pictures import read_keyframes


def test_planned_keyframes_match_propagate():
    video = make_paired_clips(24, size=(64, 48), pan=(4, 0))[0]
    keyframes = [frame.index for frame in propagate(video, painter=lambda request: request.source) if frame.kind != "B"]
    assert len(keyframes) > 2 and plan(video).key_frames == keyframes


def test_coverage_and_suggestion_match_pan_geometry():
    """At 2 px per frame, frame t has 2t of 64 columns that are not in frame 0. A later keyframe covers them."""
    video = make_paired_clips(21, size=(64, 48), pan=(2, 0))[0]
    (shot,) = plan(video, keyframes={0: video[0]}, gop_size=10).shots
    assert shot.covered == pytest.approx(1 - 20 / 64, abs=0.05) and shot.gain == pytest.approx(20 / 64, abs=0.05)
    assert shot.paint_next >= 17
    assert 8 <= plan(video, keyframes={}, gop_size=10).paint_next <= 12
    assert plan([video[0]] * 3, keyframes={0: video[0]}).paint_next is None


def test_plan_reports_shots_without_keyframe_and_exports_by_frame_number(command, clip, tmp_path):
    source = read_frames(clip)
    for index, image in enumerate(source):
        save_image(tmp_path / "numbered" / f"{1001 + index}.png", image)
    keyframes = save_image(tmp_path / "keyframes" / "1003.png", source[2]).parent
    options = "plan", tmp_path / "numbered", "--keyframes", keyframes, "--json", "--export-frames"
    report = json.loads(command(*options, tmp_path / "next").stdout)
    shot_ranges = [(shot["first"], shot["last"]) for shot in report["shots"]]
    assert shot_ranges == [(1001, 1000 + CUT_INDEX), (1001 + CUT_INDEX, 1012)]
    assert report["unpainted_shots"] == [1] and report["shots"][0]["painted"] == [1003] and 1003 in report["key_frames"]
    ((number, image),) = read_keyframes(tmp_path / "next").items()
    assert number == report["paint_next"] > 1000 + CUT_INDEX and np.array_equal(image, source[number - 1001])

    painted = save_image(tmp_path / "next" / f"{number:05}.png", 255 - image).read_bytes()
    assert command(*options, tmp_path / "next").status == command(*options, keyframes).status == 1
    assert (tmp_path / "next" / f"{number:05}.png").read_bytes() == painted


def test_plan_reports_model_calls_under_the_repair_cap(command, tmp_path):
    source = make_paired_clips(5, size=(128, 80), pan=(0, 0))[0]
    source[2, 30:42, 50:62] = 255
    for index, image in enumerate(source):
        save_image(tmp_path / "frames" / f"{index}.png", image)
    report = json.loads(command("plan", tmp_path / "frames", "--json").stdout)
    assert report["shots"][0]["repairs"] == 1
    capped_output = command("plan", tmp_path / "frames", "--repair", 0).stdout
    assert f"model calls: {report['model_calls'] - 1}, of which 0 are repairs" in capped_output


def test_masked_shot_without_keyframe_fails_before_rendering(command, clip, tmp_path):
    keyframes = save_image(tmp_path / "keyframes" / "0.png", read_frames(clip)[0]).parent
    mask = save_image(tmp_path / "mask.png", np.full((48, 64), 255, np.uint8))
    result = command("propagate", clip, "-o", tmp_path / "out", "--keyframes", keyframes, "--mask", mask)
    assert result.status == 1 and f"there is none in frames {CUT_INDEX} to {FRAME_COUNT - 1}" in result.lines[-1]
    assert not list(tmp_path.glob("out*"))
