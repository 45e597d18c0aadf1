"""Frames of twice the processing resolution, which is the default ratio for 1080p."""

import cv2
import numpy as np

from benchmarks.cases.metrics import stack_images
from benchmarks.oracle import compute_psnr
from benchmarks.paired_clips import make_paired_clips
from tests.components.propagation.helpers import make_constant_painter, propagate_images
from videocontrolnet import propagate
from videocontrolnet.components.compositing.overlays import warp_image

SOURCE, TARGET = make_paired_clips(5, size=(192, 128), pan=(1.25, 0.5))
MAX_AREA = 96 * 64


def compute_laplacian_variance(image):
    return cv2.Laplacian(image, cv2.CV_32F).var()


def test_keyframe_detail_is_propagated_in_both_directions():
    output = propagate_images(SOURCE, keyframes={2: TARGET[2]}, max_area=MAX_AREA)
    assert min(map(compute_laplacian_variance, output)) > 0.8 * compute_laplacian_variance(TARGET[2])
    assert compute_psnr(output[:, 8:-8, 8:-8], TARGET[:, 8:-8, 8:-8]) > 30


def test_masked_edit_preserves_detail_inside_and_outside_mask():
    mask, interior = np.pad(np.full((64, 96), 255, np.uint8), ((32, 32), (48, 48))), np.s_[40:88, 56:136]
    output = propagate_images(SOURCE, keyframes={0: TARGET[0]}, mask=mask, max_area=MAX_AREA)
    assert np.array_equal(output[:, :30], SOURCE[:, :30])
    assert compute_laplacian_variance(output[2][interior]) > 0.8 * compute_laplacian_variance(TARGET[0][interior])


def test_keyframe_detail_is_not_added_to_regenerated_frame():
    options = {"keyframes": {0: TARGET[0]}, "painter": make_constant_painter(90), "max_area": MAX_AREA}
    assert np.abs(propagate_images(SOURCE, repaint_at=[4], **options)[4].astype(int) - 90).mean() < 1


def test_high_frequency_edit_of_exported_keyframe_is_propagated():
    video, options = [SOURCE[0]] * 5, {"painter": make_constant_painter(128), "max_area": MAX_AREA}
    exported_frames = [frame for frame in propagate(video, **options) if frame.role]
    images, roles = stack_images(exported_frames), {frame.index: frame.role for frame in exported_frames}
    images[0, ::2], images[0, 1::2] = 88, 168
    output = propagate_images(video, keyframes={0: images[0], 4: images[1]}, roles=roles, **options)
    assert np.allclose(output.std(axis=(1, 2, 3)), [40, 30, 20, 10, 0], atol=1.5)


def test_flow_upsampling_does_not_interpolate_across_discontinuity():
    image, flow = np.zeros((8, 64), np.uint8), np.zeros((2, 16, 2), np.float32)
    image[:, 36:48], flow[:, 8:, 0] = 255, 5
    assert not warp_image(image, flow).any()
