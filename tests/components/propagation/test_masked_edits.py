"""Edits that the `mask` argument of `propagate` restricts to a region."""

import cv2
import numpy as np
import PIL.Image
import pytest
import torch

from benchmarks.cases.metrics import stack_images
from benchmarks.oracle import Oracle
from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import propagate
from videocontrolnet.components.ops.masks import as_mask
from videocontrolnet.pictures import read_masks

from .helpers import SMALL_SIZE, invert_source, make_constant_painter, propagate_images

DISK_MASKS = np.stack(
    [cv2.circle(np.zeros(SMALL_SIZE[::-1], np.uint8), (30 + 2 * index, 32), 12, 255, -1) for index in range(12)]
)


@pytest.mark.parametrize("max_area", [10**6, 48 * 32])
def test_only_masked_pixels_are_modified(max_area):
    source = make_paired_clips(12, size=SMALL_SIZE, pan=(2, 0))[0]
    output = propagate_images(source, painter=make_constant_painter(250), mask=DISK_MASKS, max_area=max_area)
    is_outside = np.stack([cv2.dilate(mask, np.ones((3, 3))) for mask in DISK_MASKS]) == 0
    is_inside = np.stack([cv2.erode(mask, np.ones((3, 3))) for mask in DISK_MASKS]) > 0
    assert np.array_equal(output[is_outside], source[is_outside]) and output[is_inside].min() >= 245


@pytest.mark.parametrize(("background_level", "object_level"), [(150, 50), (50, 200)])
def test_unmasked_pixels_do_not_affect_object_exposure(background_level, object_level):
    frame = np.where(DISK_MASKS[0, ..., None] > 0, object_level, background_level).repeat(3, axis=2).astype(np.uint8)
    oracle = Oracle([np.full_like(frame, 128)] * 9)
    output = propagate_images([frame] * 9, painter=oracle, mask=DISK_MASKS[0], gop_size=4)
    assert (output[:, 32, 30] == 128).all() and list(oracle.keyframe_masks) == [0]


def test_label_maps_are_binarized_and_low_float_opacity_is_preserved():
    mask = DISK_MASKS[0]
    palette_image, gray_image = PIL.Image.fromarray(mask // 255), PIL.Image.fromarray(mask // 100)
    palette_image.putpalette([0, 0, 0, 128, 0, 0])
    for labels in (palette_image, gray_image, mask // 255, mask.astype(int) // 100, torch.tensor(mask > 0)):
        assert np.array_equal(as_mask(labels), mask)
    assert as_mask(np.full((4, 6), 1 / 255)).max() == 1


def test_low_levels_of_mask_fade_in_are_not_treated_as_labels(source, tmp_path):
    mask_images = [PIL.Image.new("L", SMALL_SIZE, level) for level in (1, 4, 8, 255)]
    for index, image in enumerate(mask_images):
        image.save(tmp_path / f"{index}.png")
    for masks in (mask_images, read_masks(tmp_path)):
        difference = np.abs(propagate_images(source[:4], painter=invert_source, mask=masks).astype(int) - source[:4])
        assert difference[:3].max() <= 8 < difference[3].mean()


def test_resuming_before_first_nonempty_mask_gives_identical_output(source, target):
    options = {"keyframes": {9: target[9]}, "mask": DISK_MASKS * (np.arange(12) > 3)[:, None, None]}
    frames = list(propagate(source[:12], records=True, **options))
    resumed = propagate_images(source[:12], resume=frames[0].checkpoint(), **options)
    assert np.array_equal(resumed, stack_images(frames[1:]))


def test_shot_with_empty_masks_needs_no_keyframe(shots):
    video = np.concatenate([shots[0][:4], shots[1][:4]])
    output = propagate_images(video, keyframes={0: 255 - video[0]}, mask=[*DISK_MASKS[:4], *0 * DISK_MASKS[:4]])
    assert np.array_equal(output[4:], video[4:]) and not np.array_equal(output[3], video[3])


def test_half_opaque_mask_blends_source_and_generated_pixels(source):
    output = propagate_images(source[:3], painter=invert_source, mask=np.full(SMALL_SIZE[::-1], 0.5))
    assert np.abs(output - 127.5).mean() < 3


def test_empty_mask_skips_painter(source, target):
    oracle = Oracle(target)
    output = propagate_images(source[:5], painter=oracle, mask=PIL.Image.new("1", SMALL_SIZE))
    assert not oracle.requests and np.array_equal(output, source[:5])


@pytest.mark.parametrize("gop_size", [None, 10])
def test_mask_that_is_nonempty_only_between_keyframes_is_inpainted(source, gop_size):
    masks = DISK_MASKS[:1] * (np.arange(11) // 2 == 2)[:, None, None]
    output = propagate_images([source[0]] * 11, painter=make_constant_painter(250), mask=masks, gop_size=gop_size)
    assert (output[4:6, 32, 30] == 250).all() and (output[6:] == source[0]).all()
