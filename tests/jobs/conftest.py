import pytest

from tests.support.tiny import reduce_overscan
from videocontrolnet.jobs.journal import Journal


class SavedIndices(list):
    """The frame indices passed to the journal. Set `failure` to (index, error) to raise once at that frame's GoP."""

    failure = None


@pytest.fixture(autouse=True)
def _reduced_overscan(monkeypatch):
    reduce_overscan(monkeypatch)


@pytest.fixture
def saved_indices(monkeypatch):
    recorded, original_add = SavedIndices(), Journal.add_gop

    def record_gop(journal, gop, exports):
        indices = [frame.index for frame in gop]
        if recorded.failure and recorded.failure[0] in indices:
            (_, error), recorded.failure = recorded.failure, None
            recorded.clear()
            raise error
        recorded.extend(indices)
        original_add(journal, gop, exports)

    monkeypatch.setattr(Journal, "add_gop", record_gop)
    return recorded


@pytest.fixture
def interrupted_translate(translate, saved_indices):
    def run_until_interrupt(*options, index=5, **overrides):
        saved_indices.failure = index, KeyboardInterrupt()
        return translate(*options, status=130, **overrides)

    return run_until_interrupt
