"""Illumination changes, dissolves and letterbox bars."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.cases.metrics import propagate_with_oracle, stack_images
from benchmarks.oracle import compute_psnr
from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import PRESETS, propagate

from .helpers import MEDIUM_SIZE, apply_gains, make_constant_painter, propagate_images

GRAY_PAINTER = make_constant_painter(200)
INVARIANT_OPTIONS = {
    "painter": GRAY_PAINTER,
    "preset": replace(PRESETS["balanced"], blind_painter=True),
    "gop_size": 8,
    "records": True,
}


def add_letterbox(clip):
    return clip * (np.abs(np.arange(80) - 39.5) < 28)[:, None, None]


@pytest.fixture(scope="module")
def clips():
    return make_paired_clips(25, size=MEDIUM_SIZE, pan=(-1, 0))


@pytest.mark.parametrize(
    ("final_gain", "expected"), [((0.5,) * 3, (100,) * 3), ((1.1, 1, 0.7), (220, 200, 140)), ((1.3,) * 3, 200)]
)
def test_illumination_invariant_painter_leaves_no_seam_when_illumination_changes(clips, final_gain, expected):
    source = apply_gains(clips[0], 0.7 * np.linspace((1, 1, 1), final_gain, 25))
    frames = list(propagate(source, **INVARIANT_OPTIONS))
    assert np.ptp(stack_images(frames), axis=(1, 2)).max() <= 1
    np.testing.assert_allclose(frames[-1].image[0, 0], expected, atol=10)
    resumed = propagate_images(source, resume=frames[16].checkpoint(), **INVARIANT_OPTIONS)
    assert np.array_equal(resumed, stack_images(frames[17:]))


def test_illumination_invariant_painter_preserves_fade_in(clips):
    levels = propagate_images(apply_gains(clips[0], np.linspace(0, 1, 25)), **INVARIANT_OPTIONS).mean(axis=(1, 2, 3))
    assert levels[0] == 0 and levels[2] < levels[5] < 190 and levels[-1] == pytest.approx(200, abs=5)


def test_brightness_step_is_not_a_cut_and_preserves_generated_pixels(clips):
    gains = np.where(np.arange(25) < 10, 0.6, 1)
    source, target = (apply_gains(np.repeat(clip[:1], 25, axis=0), gains) for clip in clips)
    frames = list(propagate(source, painter=lambda request: target[0] * (request.index == 0)))
    assert frames[-1].shot == 0 and compute_psnr(stack_images(frames), target) > 38


@pytest.mark.parametrize("dissolve_length", [8, 24])
def test_output_matches_second_shot_after_dissolve(dissolve_length):
    weights = np.clip((np.arange(50) - 6) / dissolve_length, 0, 1)[:, None, None, None]
    first, second = (np.stack(make_paired_clips(50, size=MEDIUM_SIZE, pan=(0.3, 0), seed=seed)) for seed in (1, 2))
    source, target = ((1 - weights) * first + weights * second).round().astype(np.uint8)
    assert compute_psnr(propagate_with_oracle(source, target)[-1], target[-1]) > 38


@pytest.mark.parametrize(
    "bar_region", [np.s_[:, np.r_[:12, 68:80]], np.s_[:, :, np.r_[:20, 108:128]]], ids=["letterbox", "pillarbox"]
)
def test_bars_preserve_source_pixels(clips, bar_region):
    source = clips[0][:6].copy()
    source[bar_region] = 4
    output = propagate_images(source, painter=GRAY_PAINTER)
    assert (output[bar_region] == 4).all() and (output[:, 16:64, 24:104] == 200).all()


def test_black_region_with_curved_boundary_is_not_a_bar(clips):
    source = clips[0][:3].copy()
    source[:, np.arange(80)[:, None] < 20 + 8 * np.sin(np.arange(128) / 9)] = 0
    assert (propagate_images(source, painter=GRAY_PAINTER) == 200).all()


@pytest.mark.parametrize("fade_length", [6, 12])
def test_fades_from_and_to_black_are_not_cuts(clips, fade_length):
    gains = np.clip(np.minimum(np.arange(25) - 1, 22 - np.arange(25)) / fade_length, 0, 1)
    frames = list(propagate(apply_gains(clips[0], gains), keyframes={12: apply_gains(clips[1], gains)[12]}))
    assert frames[-1].shot == 0 and stack_images(frames)[[0, -1]].mean() < 8


def test_patch_synthesis_compensates_illumination(clips):
    source, target = (apply_gains(clip, np.linspace(1, 0.35, 25)) for clip in clips)
    last_image = propagate_images(source, keyframes={0: target[0]})[-1]
    assert last_image[:, -20:].mean() == pytest.approx(last_image[:, :-24].mean(), rel=0.2)


def test_bars_are_detected_during_fade_in(clips):
    source = apply_gains(add_letterbox(clips[0][:8]), np.arange(1, 9) / 20)
    assert not propagate_images(source, painter=GRAY_PAINTER)[:, :12].any()


def test_user_keyframe_modifies_bars_only_in_its_shot(clips):
    source = add_letterbox(np.concatenate([np.repeat(clip[:1], 5, axis=0) for clip in clips]))
    keyframe = source[5].copy()
    keyframe[2:10, 20:40] = 255
    output = propagate_images(source, keyframes={5: keyframe}, painter=GRAY_PAINTER)
    assert not output[:5, :12].any() and (output[5:, 4:8, 24:36] == 255).all()


def test_stylized_black_background_does_not_become_bars_mid_shot():
    source = np.zeros((14, 80, 128, 3), np.uint8)
    for index, frame in enumerate(source):
        frame[25:55, 39 - index : 89 + index] = 180
    assert (propagate_images(source, painter=GRAY_PAINTER) == 200).all()
