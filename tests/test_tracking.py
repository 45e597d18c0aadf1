import itertools
import tracemalloc

import cv2
import numpy as np
import pytest
import torch

from benchmarks.mask_tracking import compute_iou, compute_mean_iou, make_moving_object
from benchmarks.paired_clips import make_paired_clips, make_texture
from videocontrolnet import FlowEstimator, open_video
from videocontrolnet.media.synthetic_video import Layer, make_linear_path, render_layers
from videocontrolnet.pictures import read_masks
from videocontrolnet.tracking import track_mask

pytestmark = pytest.mark.filterwarnings("error:The mask")  # a false tracking-loss warning fails the test
SIZE = (160, 96)


@pytest.fixture(scope="module")
def scene():
    return make_moving_object(13, size=SIZE, seed=5)


def make_rectangle_mask(shape, left=20):
    mask = np.zeros(shape[:2], np.uint8)
    mask[20:44, left : left + 30] = 255
    return mask


@pytest.mark.parametrize("start", [0, 6, 12])
def test_object_is_tracked_in_both_directions_from_iterator(scene, start):
    video, expected = scene
    masks = list(track_mask(iter(video), expected[start], frame=start))
    assert np.array_equal(masks[start], expected[start])
    assert all(mask.dtype == np.uint8 and set(np.unique(mask)) == {0, 255} for mask in masks)
    assert min(compute_iou(*pair) for pair in zip(masks, expected, strict=True)) > 0.8
    assert compute_iou(expected[0], expected[6]) < 0.5


@pytest.mark.parametrize("start", [4, 6, 8])
def test_masks_are_empty_in_other_shots(scene, start):
    video, expected = scene
    before, after = (make_paired_clips(4, size=SIZE, seed=seed)[0] for seed in (1, 2))
    notes = []
    masks = list(track_mask([*before, *video[:5], *after], expected[start - 4], frame=start, on_note=notes.append))
    assert len(notes) == 2
    assert "begins at the cut before frame 4" in notes[0]
    assert "ends at the cut before frame 9" in notes[1]
    assert [mask.any() for mask in masks] == [False] * 4 + [True] * 5 + [False] * 4
    assert compute_mean_iou(masks[4:9], expected[:5], start - 4) > 0.85


@pytest.mark.parametrize("start", [0, 12])
def test_tracking_recovers_after_flash_frame(scene, start):
    video, expected = scene
    flashed = [*video[:6], np.full_like(video[0], 255), *video[7:]]
    masks = list(track_mask(flashed, expected[start], frame=start))
    assert compute_iou(masks[12 - start], expected[12 - start]) > 0.8


def test_mask_without_object_boundary_does_not_drift_in_slow_pan():
    video, _ = make_paired_clips(81, size=(96, 64), pan=(0.25, 0))
    *_, last = track_mask(video, make_rectangle_mask(video[0].shape))
    assert compute_iou(last, make_rectangle_mask(last.shape, left=40)) > 0.92


def test_mask_becomes_empty_when_object_exits_frame():
    video, _ = make_paired_clips(14, size=(112, 64), pan=(-5, 0))
    with pytest.warns(match="lost its object from frame (8|9|10) onward"):
        masks = list(track_mask(video, make_rectangle_mask(video[0].shape)))
    assert masks[6].any()
    assert not masks[-1].any()


def test_full_occlusion_warns_of_tracking_loss():
    rng, (width, height) = np.random.default_rng(0), SIZE
    ball = cv2.circle(np.zeros((height, width), np.float32), (40, 48), 12, 1, -1)
    wall = np.broadcast_to(np.arange(width) > 70, ball.shape).astype(np.float32)
    shapes = [(np.ones_like(ball), 0), (ball, 3), (wall, 0)]
    layers = [Layer(make_texture(rng, *SIZE), alpha, make_linear_path(17, (speed, 0))) for alpha, speed in shapes]
    video = render_layers(layers, *SIZE)
    with pytest.warns(match="lost its object from frame 1[0-4] onward"):  # occlusion grows from frame 6 to 14
        list(track_mask(video, ball))


@pytest.mark.parametrize("center", [(95, 70), (150, 160)])
def test_small_mask_on_deforming_face_preserves_area(shared, center):
    video = [frame[330:540, 110:350] for frame in open_video(shared / "clips" / "talking-head.mp4", end=0.8)]
    initial_mask = cv2.circle(np.zeros(video[0].shape[:2], np.uint8), center, 8, 255, -1)
    assert all(0.7 < mask.sum() / initial_mask.sum() < 1.3 for mask in track_mask(video, initial_mask))


def test_custom_estimator_runs_downsampled_and_masks_have_input_resolution():
    sizes = []

    class ConstantFlow(FlowEstimator):
        def estimate(self, source, target):
            sizes.append(source.shape[-2:])
            return torch.tensor([-2.0, 0.0]).view(1, 2, 1, 1).expand(1, 2, *source.shape[-2:])

    mask = np.zeros((90, 160), np.uint8)
    mask[20:60, 40:80] = 255
    ramp = np.broadcast_to(np.linspace(0, 255, 1080).astype(np.uint8)[:, None, None], (1080, 1920, 3))
    first, second = track_mask([ramp] * 2, mask, flow=ConstantFlow())
    assert sizes == [(270, 480)]
    assert first.shape == second.shape == (1080, 1920)
    assert compute_iou(second, np.roll(first, 8, axis=1)) > max(0.98, compute_iou(second, first))


def test_peak_memory_is_independent_of_preceding_frame_count(scene):
    image, mask = scene[0][0], scene[1][0]
    peaks = []
    for length in (20, 40):
        tracemalloc.start()
        assert sum(1 for _ in track_mask(itertools.repeat(image, length), mask, frame=length - 1)) == length
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2 * image.nbytes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"frame": 13}, r"frame count \(13\), got 13"),
        ({"frame": 2, "video": iter(np.zeros((2, 96, 160, 3), np.uint8))}, r"frame count \(2\), got 2"),
        ({"frame": -1}, "non-negative integer, got -1"),
        ({"mask": np.zeros((96, 160), np.uint8)}, "`mask` is empty"),
        ({"mask": make_rectangle_mask((96, 96))}, "same aspect ratio"),
        ({"video": "clip.mp4"}, "not a path"),
    ],
)
def test_invalid_arguments_raise_value_error(scene, overrides, message):
    with pytest.raises(ValueError, match=message):
        next(track_mask(**{"video": scene[0], "mask": scene[1][0]} | overrides))


@pytest.mark.parametrize("name", ["blackswan", "camel", "car-roundabout"])
def test_mean_iou_exceeds_85_percent_on_davis_clips(shared, name):
    expected = list(read_masks(shared / "clips" / "masks" / name))
    assert compute_mean_iou(track_mask(open_video(shared / "clips" / f"{name}.mp4"), expected[0]), expected, 0) > 0.85
