import pytest

from tests.support.tiny import reduce_overscan


@pytest.fixture(autouse=True)
def small_overscan(monkeypatch):
    reduce_overscan(monkeypatch)
