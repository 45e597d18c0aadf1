"""Hierarchical B-frames: their order, batches, error threshold, cap and concealment."""

import cv2
import numpy as np
import pytest

from benchmarks.cases.scenes import GRID_Y, crop_viewport, make_texture, to_uint8_video
from benchmarks.oracle import Oracle
from benchmarks.paired_clips import make_paired_clips
from tests.components.propagation.helpers import MEDIUM_SIZE, invert_source, make_static_clips, propagate_images
from videocontrolnet import PainterTraits, plan
from videocontrolnet.components.b_frames import planner


class BatchOracle(Oracle):
    traits = PainterTraits(accepts_batches=True)

    def __init__(self, target):
        super().__init__(target)
        self.batches = []

    def __call__(self, requests):
        self.batches.append([request.index for request in requests])
        return [self.target[request.index] for request in requests]


@pytest.fixture(scope="module")
def flashing_clips():
    """Each of the B-frames 1 to 7 shows a square that no other frame has. That of frame 5 is the largest."""
    source, target = make_static_clips(9)
    for index in range(1, 8):
        top, left, side = 8 + 40 * (index % 2), 15 * index - 10, 20 if index == 5 else 12
        square = np.s_[index, top : top + side, left : left + side]
        source[square], target[square] = 255, (250, 0, 0)
    return source, target


def test_each_level_is_one_batch_and_matches_a_plain_painter(flashing_clips):
    source, target = flashing_clips
    oracle = BatchOracle(target)
    output = propagate_images(source, painter=oracle)
    assert oracle.batches == [[0], [8], [4], [2, 6], [1, 3, 5, 7]]
    assert np.array_equal(output, propagate_images(source, painter=Oracle(target)))
    assert np.abs(output.astype(int) - target).max() < 30


def test_batch_area_is_bounded(flashing_clips, monkeypatch):
    monkeypatch.setattr(planner, "B_FRAME_BATCH_AREA", 3 * np.prod(MEDIUM_SIZE))
    oracle = BatchOracle(flashing_clips[1])
    propagate_images(flashing_clips[0], painter=oracle)
    assert oracle.batches[-2:] == [[1, 3, 5], [7]]


def test_batch_result_of_wrong_length_raises(flashing_clips):
    def return_nothing(requests):
        return []

    return_nothing.traits = PainterTraits(accepts_batches=True)
    with pytest.raises(ValueError, match="0 frames for a list of 1"):
        propagate_images(flashing_clips[0], painter=return_nothing)


def test_cap_is_spent_on_the_worst_error_even_at_the_last_level(flashing_clips):
    oracle = Oracle(flashing_clips[1])
    propagate_images(flashing_clips[0], painter=oracle, repair=0.02)
    assert [request.index for request in oracle.repair_requests] == [5]


@pytest.mark.parametrize("options", [{}, {"repair": 0.05}, {"repair": 0}, {"gop_size": 4}])
def test_plan_counts_the_calls_of_a_run(flashing_clips, options):
    oracle, result = Oracle(flashing_clips[1]), plan(flashing_clips[0], **options)
    propagate_images(flashing_clips[0], painter=oracle, **options)
    assert (result.model_calls, result.shots[0].repairs) == (len(oracle.requests), len(oracle.repair_requests))


def test_unrepaired_object_is_concealed_with_the_style_of_its_color():
    source = make_static_clips(5)[0] // 3
    source[:, 10:26, 10:26] = source[2, 40:64, 70:94] = (230, 230, 40)
    output = propagate_images(source, painter=invert_source, repair=0)
    assert np.abs(output[2, 44:60, 74:90].astype(int) - (25, 25, 215)).max() < 20


def test_scattered_ripples_are_not_repaired_but_an_object_among_them_is():
    rng = np.random.default_rng(0)
    scene, noise = crop_viewport(make_texture(rng)), rng.standard_normal((7, *GRID_Y.shape), np.float32)
    source = to_uint8_video(scene + 0.15 * cv2.GaussianBlur(ripples, (0, 0), 1.2)[..., None] for ripples in noise)
    assert plan(source).shots[0].repairs == 0
    source[3, 60:76, 120:136] = 255
    assert plan(source).shots[0].repairs == 1


def test_keyframes_come_as_early_as_a_fast_pan_needs():
    source = make_paired_clips(13, size=(96, 64), pan=(14, 0))[0]
    assert np.diff(plan(source).key_frames).max() < 8
