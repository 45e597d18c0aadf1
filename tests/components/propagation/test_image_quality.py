"""Warping artifacts and scene detection on small clips. benchmarks/quality.py has the full-length measurements."""

import cv2
import numpy as np
import pytest

from benchmarks.cases import check_line_art
from benchmarks.cases.metrics import propagate_with_oracle
from benchmarks.oracle import Oracle, compute_detail_ratio, compute_psnr
from benchmarks.paired_clips import make_paired_clips, make_texture
from videocontrolnet import open_video, propagate
from videocontrolnet.components.footage.scene_detection import mark_shots
from videocontrolnet.components.footage.source_frames import read_frames

from .helpers import MEDIUM_SIZE, add_sensor_noise, apply_gains, make_static_clips, propagate_images


def detect_shot_starts(video):
    return sorted({frame.shot.start for frame in mark_shots(read_frames(video, None, feather=0, max_area=10**6))})


def test_b_frames_exceed_paper_preset_psnr_and_preserve_detail():
    source, target = make_paired_clips(11, size=(192, 128), pan=(0.7, 0.2), object_count=2, speed=2, seed=5)
    options = {"keyframes": {0: target[0], 10: target[10]}, "gop_size": 10}
    balanced, paper = (
        propagate_with_oracle(source, target, preset=preset, **options)[1:10] for preset in ("balanced", "paper")
    )
    assert compute_psnr(balanced, target[1:10]) > compute_psnr(paper, target[1:10]) + 4
    assert all(0.85 < compute_detail_ratio(*pair) < 1.15 for pair in zip(balanced, target[1:10], strict=True))


def test_psnr_exceeds_40_db_after_30_p_frames():
    source, target = make_paired_clips(61, size=MEDIUM_SIZE, pan=(0.23, 0))
    balanced, paper = (
        propagate_with_oracle(source, target, gop_size=2, preset=preset)[-1] for preset in ("balanced", "paper")
    )
    assert compute_psnr(balanced, target[-1]) > 40 and 0.85 < compute_detail_ratio(balanced, target[-1]) < 1.15
    assert compute_detail_ratio(paper, target[-1]) < 0.5


def test_occluded_pixels_are_restored_from_older_reference():
    source, target = make_static_clips(35, seed=3)
    occluder = (255 * make_texture(np.random.default_rng(1), 24, 80)).astype(np.uint8)
    for index, left in enumerate(range(0, 105, 3)):
        source[index, :, left : left + 24] = occluder
    output = propagate_images(source, painter=lambda request: target[0] * (request.index == 0), gop_size=5)
    assert compute_psnr(output[-1, :, 36:80], target[0, :, 36:80]) > 35


@pytest.mark.parametrize("frame_range", [np.s_[13:17], np.s_[13:14], np.s_[13:]], ids=["4 frames", "1 frame", "to end"])
def test_small_change_appears_in_the_correct_frames(frame_range):
    source, target = make_static_clips(30, seed=3)
    source[frame_range, 30:38, 50:66], target[frame_range, 30:38, 50:66] = (20, 20, 20), (250, 0, 0)
    errors = np.abs(propagate_with_oracle(source, target).astype(int) - target)[:, 32:36, 53:63]
    assert errors.mean(axis=(1, 2, 3)).max() < 12


@pytest.mark.parametrize("gain_range", [(1, 0.1), (0.1, 1)], ids=["fade-out", "fade-in"])
def test_fade_is_transferred_to_output(gain_range):
    source, target = (apply_gains(clip, np.linspace(*gain_range, 50)) for clip in make_static_clips(50, seed=3))
    assert min(map(compute_psnr, propagate_with_oracle(source, target), target)) > 32
    assert detect_shot_starts(source) == [0]


def test_pan_across_brightness_gradient_is_not_an_illumination_change():
    scene = make_texture(np.random.default_rng(0), 320, 80) * np.linspace(0.3, 1, 320)[:, None] * 255
    source = [scene[:, left : left + 128].astype(np.uint8) for left in range(0, 186, 6)]
    oracle = Oracle(source)
    list(propagate(source, painter=oracle, gop_size=5))
    assert max(mask.mean() for index, mask in oracle.keyframe_masks.items() if index) < 0.4


def test_brightening_is_compensated_until_gain_limit_forces_regeneration():
    source = (make_static_clips(25, seed=3)[0] * 0.3 * 1.05 ** np.arange(25)[:, None, None, None]).astype(np.uint8)

    def fill_holes(request):
        return np.where(request.holes[..., None], np.uint8(100), request.canvas)

    levels = propagate_images(source, painter=fill_holes, gop_size=4).mean(axis=(1, 2, 3))
    assert levels[4] > 115 and levels.max() < 240 and levels[20] < 130


def test_inpainted_pixels_keep_painter_colors():
    source, target = make_paired_clips(11, size=MEDIUM_SIZE, pan=(-2, 0))
    tinted = [target[0], *[cv2.add(frame, (20, 0, -15)) for frame in target[1:]]]
    assert np.array_equal(propagate_with_oracle(source, tinted, gop_size=10)[-1, :, -18:], tinted[-1][:, -18:])


def test_sensor_noise_causes_no_motion_in_static_shot():
    source, target = make_static_clips(25, seed=3)
    assert np.abs(propagate_with_oracle(add_sensor_noise(source, 2), target).astype(int) - target).max() <= 1


def test_fast_motion_gets_more_keyframes_than_slow_motion():
    def count_keyframes(speed):
        source, target = make_paired_clips(30, size=MEDIUM_SIZE, pan=(speed, 0))
        return sum(frame.kind != "B" for frame in propagate(source, painter=Oracle(target)))

    assert count_keyframes(0.2) == 2 and count_keyframes(10) >= 5


@pytest.mark.parametrize("flash_length", [1, 2])
@pytest.mark.parametrize("flash_level", [100, 255])
def test_flash_is_not_a_cut_and_preserves_generated_pixels(flash_length, flash_level):
    source, target = make_paired_clips(16, size=MEDIUM_SIZE, pan=(0.5, 0))
    source[7 : 7 + flash_length] = cv2.add(source[7], (flash_level,) * 3)
    assert detect_shot_starts(source) == [0]
    output = propagate_images(source, painter=lambda request: target[0] * (request.index == 0), gop_size=7)
    assert compute_psnr(output[-1, :, 20:], target[-1, :, 20:]) > 35


def test_whip_pan_is_not_a_cut():
    scene = (255 * make_texture(np.random.default_rng(0), 900, 80)).astype(np.uint8)
    offsets = np.cumsum([0, 1, 1, 4, 12, 30, 55, 70, 70, 55, 30, 12, 4, 1, 1])
    assert detect_shot_starts([scene[:, left : left + 128] for left in offsets]) == [0]


@pytest.mark.parametrize(("name", "expected"), [("street-cuts", [0, 30, 76]), ("bmx-trees", [0])])
def test_shot_starts_in_real_clips_are_exact(shared, name, expected):
    assert detect_shot_starts(open_video(shared / "clips" / f"{name}.mp4")) == expected


def test_line_art_case_passes(shared):
    result = check_line_art(np.random.default_rng(0), shared / "clips")
    assert result.passed, result.summary
