"""Tracking and compositing of layers, which are user keyframes with an alpha channel."""

import cv2
import numpy as np
import pytest

from benchmarks.cases.metrics import stack_images
from benchmarks.cases.scenes import make_glossy_motion
from benchmarks.oracle import compute_psnr
from benchmarks.paired_clips import make_paired_clips, make_texture
from tests.components.propagation.helpers import make_constant_painter, propagate_images
from videocontrolnet import propagate

BACKGROUND, FOREGROUND = (np.uint8(255 * make_texture(np.random.default_rng(seed), 200, 120)) for seed in (0, 1))


def make_disk_layer(shape, center, radius):
    """Return an RGBA image of a red disk with a white center."""
    layer, alpha = np.full((*shape[:2], 4), (230, 30, 40, 0), np.uint8), np.zeros(shape[:2], np.uint8)
    cv2.circle(layer, center, radius // 2, (255, 255, 255), -1, cv2.LINE_AA)
    layer[..., 3] = cv2.circle(alpha, center, radius, 255, -1, cv2.LINE_AA)
    return layer


def composite_layer(layer, image):
    alpha = layer[..., 3:] / 255
    return (layer[..., :3] * alpha + image * (1 - alpha)).round().astype(np.uint8)


def make_pan(image, frame_count):
    return np.stack([image[:48, left : left + 80] for left in range(frame_count)])


def test_layer_tracks_specular_surface_and_preserves_other_pixels():
    source, coordinate_maps = make_glossy_motion(np.random.default_rng(0), BACKGROUND, frame_count=12, size=(96, 64))
    layer = make_disk_layer(BACKGROUND.shape, (100, 60), 12)
    layers = np.stack([cv2.remap(layer, x, y, cv2.INTER_CUBIC) for x, y in coordinate_maps])
    output, expected = propagate_images(source, keyframes={0: layers[0]}), composite_layer(layers, source)
    is_inside = layers[..., 3] > 0
    is_outside = np.stack([cv2.dilate(np.uint8(mask), np.ones((9, 9))) for mask in is_inside]) == 0
    assert compute_psnr(output[is_inside], expected[is_inside]) > 30
    assert np.array_equal(output[is_outside], source[is_outside]) and np.array_equal(output[0], expected[0])


@pytest.mark.parametrize("radius", [8, 20], ids=["small", "large"])
def test_layer_is_hidden_during_occlusion_and_restored_afterward(radius):
    source, layers = make_pan(BACKGROUND, 16), make_pan(make_disk_layer(BACKGROUND.shape, (48, 24), radius), 16)
    for index in range(16):
        occluded_region = np.s_[index, :, 4 * index : 4 * index + 14]
        source[occluded_region], layers[occluded_region] = FOREGROUND[:48, :14] // 4, 0
    output = propagate_images(source, keyframes={0: layers[0]}, layer_only=True)
    assert output[7, :, 30:40, 3].max() == 0 and np.abs(output[..., 3] / 255 - layers[..., 3] / 255).mean() < 0.02
    actual, expected = (composite_layer(video[-1], source[-1])[:, :54] for video in (output, layers))
    assert compute_psnr(actual, expected) > 30


@pytest.mark.parametrize("radius", [9, 18], ids=["small", "large"])
def test_layer_alpha_matches_occluder_boundary_on_textureless_background(radius):
    source, layer = np.stack([BACKGROUND[:64, :96]] * 8), np.zeros((64, 96, 4), np.uint8)
    source[:, 12:52, 24:72], layer[32 - radius : 32 + radius, 48 - radius : 48 + radius] = 30, 255
    expected_alpha = np.stack([layer[..., 3]] * 8)
    for index in range(8):
        occluder_mask = cv2.circle(np.zeros((64, 96), np.uint8), (14 + 6 * index, 36), 8, 1, -1) > 0
        source[index][occluder_mask] = np.roll(FOREGROUND, 6 * index, axis=1)[:64, :96][occluder_mask] // 2 + 128
        expected_alpha[index][occluder_mask] = 0
    alpha = propagate_images(source, keyframes={0: layer}, layer_only=True)[..., 3].astype(int)
    assert (np.abs(alpha - expected_alpha) > 128).sum(axis=(1, 2)).max() < 25  # the occluder's perimeter is 50 px


def test_large_layer_on_two_objects_tracks_both_motions():
    source, layer = np.stack([BACKGROUND[:48, :80]] * 4), np.zeros((48, 80, 4), np.uint8)
    source[:, 24:], layer[8:40, 24:56] = make_pan(FOREGROUND, 10)[::3, 24:], 255
    alpha = propagate_images(source, keyframes={0: layer}, layer_only=True)[-1, ..., 3]
    assert [np.flatnonzero(alpha[row] > 128).mean() for row in (12, 36)] == pytest.approx([39.5, 30.5], abs=1)


def test_layer_is_propagated_in_both_directions_within_shot_and_mask_with_illumination_gain():
    gains = np.array([0.5, 0.6, 0.8, 1, 1, 1])[:, None, None, None]
    second_shot, mask = make_paired_clips(4, size=(80, 48), seed=5)[0], np.full((48, 80), 255, np.uint8)
    source, mask[28:] = np.concatenate([np.uint8(make_pan(BACKGROUND, 6) * gains), second_shot]), 0
    output = propagate_images(source, keyframes={4: make_disk_layer(mask.shape, (36, 24), 10)}, mask=mask)
    assert output[0, 24, 40] == pytest.approx([128] * 3, abs=6) and output[5, 24, 35].min() > 250
    assert np.array_equal(output[6:], second_shot) and np.array_equal(output[:, 30:], source[:, 30:])


def test_two_layer_keyframes_cross_fade_over_stylized_video():
    keyframes = {0: make_disk_layer((48, 80), (20, 24), 8), 4: make_disk_layer((48, 80), (60, 24), 8)}
    output = propagate_images([BACKGROUND[:48, :80]] * 5, keyframes=keyframes, painter=make_constant_painter(0))
    assert output[:, 24, 20, 1] == pytest.approx([255, 191, 128, 64, 0], abs=2)
    assert output[:, 24, 60, 1] == pytest.approx([0, 64, 128, 191, 255], abs=2)


def test_keyframe_with_thin_transparent_border_is_treated_as_opaque():
    keyframe = np.pad(np.full((46, 78, 4), 255, np.uint8), ((1, 1), (1, 1), (0, 0)))
    assert propagate_images(make_pan(BACKGROUND, 4), keyframes={0: keyframe}).min() > 240
    with pytest.raises(ValueError, match="no keyframe has transparency"):
        propagate(make_pan(BACKGROUND, 4), keyframes={0: keyframe}, layer_only=True)


def test_layer_with_different_aspect_ratio_raises():
    with pytest.raises(ValueError, match="Keyframe 0 is 48×48"):
        next(propagate(make_pan(BACKGROUND, 4), keyframes={0: make_disk_layer((48, 48), (20, 20), 8)}))


def test_resuming_with_layer_gives_identical_output():
    source = make_pan(BACKGROUND, 5)
    options = {"keyframes": {0: make_disk_layer((48, 80), (40, 24), 8)}, "gop_size": 2, "records": True}
    frames = list(propagate(source, **options))
    assert np.array_equal(propagate_images(source, resume=frames[2].checkpoint(), **options), stack_images(frames[3:]))
