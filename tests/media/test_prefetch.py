import itertools
import threading

import pytest

from videocontrolnet.media.prefetch import PREFETCH_COUNT, prefetch_items


def test_exception_is_raised_after_preceding_items():
    items = prefetch_items(1 / divisor for divisor in (4, 2, 0, 1))
    assert [next(items), next(items)] == [0.25, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_prefetch_runs_in_background_and_is_bounded():
    counter, limit_reached = itertools.count(), threading.Event()
    items = prefetch_items(limit_reached.set() or index if index == PREFETCH_COUNT else index for index in counter)
    assert next(items) == 0 and limit_reached.wait(timeout=60)
    items.close()
    assert next(counter) == PREFETCH_COUNT + 1
