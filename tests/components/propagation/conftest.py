import pytest

from benchmarks.paired_clips import make_paired_clips

from .helpers import SMALL_SIZE


@pytest.fixture(scope="package")
def pan_clips():
    return make_paired_clips(25, size=SMALL_SIZE, pan=(0.6, 0.2))


@pytest.fixture(scope="package")
def source(pan_clips):
    return pan_clips[0]


@pytest.fixture(scope="package")
def target(pan_clips):
    return pan_clips[1]


@pytest.fixture(scope="package")
def shots():
    """Two unrelated 16-frame clips."""
    return [make_paired_clips(16, size=SMALL_SIZE, pan=(0.5, 0), seed=seed)[0] for seed in (1, 2)]
