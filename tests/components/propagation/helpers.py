"""Painters and clips that the engine tests have in common."""

import numpy as np

from benchmarks.cases.metrics import stack_images
from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import propagate

SMALL_SIZE = (96, 64)
MEDIUM_SIZE = (128, 80)


def invert_source(request):
    return 255 - request.source


def make_constant_painter(level):
    return lambda request: np.full_like(request.source, level)


def propagate_images(video, **options):
    return stack_images(propagate(video, **options))


def make_static_clips(frame_count, size=MEDIUM_SIZE, seed=0):
    """Return a source and a target clip without motion."""
    return [np.repeat(clip, frame_count, axis=0) for clip in make_paired_clips(1, size=size, seed=seed)]


def add_sensor_noise(clip, sigma):
    return (clip + np.random.default_rng(0).normal(0, sigma, clip.shape)).clip(0, 255).astype(np.uint8)


def apply_gains(clip, gains):
    """`gains` has one value or one RGB triple per frame."""
    return (clip * np.reshape(gains, (len(clip), 1, 1, -1))).clip(0, 255).round().astype(np.uint8)
