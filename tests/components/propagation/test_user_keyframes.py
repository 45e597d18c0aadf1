"""Propagation of opaque user keyframes."""

import numpy as np
import pytest

from benchmarks.oracle import Oracle, compute_psnr
from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import propagate

from .helpers import SMALL_SIZE, invert_source, propagate_images


@pytest.mark.parametrize("index", [0, 22, 44])
def test_single_keyframe_is_propagated_to_entire_shot(index):
    source, target = make_paired_clips(45, size=(128, 64), pan=(0.1, 0))
    output = propagate_images(source, keyframes={index: target[index]})
    assert min(map(compute_psnr, output[:, :, 6:-6], target[:, :, 6:-6])) > 38


def test_painter_inpaints_only_pixels_absent_from_later_keyframe():
    source, target = make_paired_clips(21, size=SMALL_SIZE, pan=(-1, 0))
    oracle = Oracle(target)
    output = propagate_images(source, keyframes={20: target[20]}, painter=oracle, gop_size=10)
    assert oracle.keyframe_masks[0][:, :20].all() and oracle.keyframe_masks[0][:, 24:].mean() < 0.02
    assert compute_psnr(output, target) > 36


def test_two_keyframes_are_interpolated_linearly(source):
    keyframes = {0: np.full_like(source[0], 0), 24: np.full_like(source[0], 240)}
    output = propagate_images([source[0]] * 25, keyframes=keyframes, gop_size=5)
    np.testing.assert_allclose(output.mean(axis=(1, 2, 3)), np.linspace(0, 240, 25), atol=2)


def test_repaint_at_regenerates_frame_between_keyframes(source):
    options = {"keyframes": dict.fromkeys([0, 29], np.full_like(source[0], 30)), "repaint_at": np.array([14, 15])}
    assert np.array_equal(propagate_images([source[0]] * 30, painter=invert_source, **options)[14], 255 - source[0])


def test_empty_masks_between_keyframes_do_not_change_interpolation_weight(source):
    keyframes = {0: np.full_like(source[0], 30), 29: np.full_like(source[0], 230)}
    masks = np.ones((30, 64, 96), bool)
    masks[8:10] = False
    assert propagate_images([source[0]] * 30, keyframes=keyframes, mask=masks)[10].mean() == pytest.approx(99, abs=15)


def test_shot_without_keyframe_or_painter_raises(shots):
    video, keyframes = [*shots[0][:4], *shots[1][:4]], {0: shots[0][0]}
    with pytest.raises(ValueError, match="there is none in frames 4 to 7"):
        propagate(video, keyframes=keyframes)
    with pytest.raises(ValueError, match="starts at frame 4 has no keyframe"):
        list(propagate(iter(video), keyframes=keyframes))
