import pytest

from tests.support.command_line import read_frames
from tests.support.tiny import reduce_overscan
from videocontrolnet import VideoControlNetPipeline


@pytest.fixture(autouse=True)
def _reduced_overscan(monkeypatch):
    reduce_overscan(monkeypatch)


@pytest.fixture
def stream_calls(monkeypatch):
    """Records the pipeline and keyword arguments of every `stream` call, and calls the original."""
    received, stream = [], VideoControlNetPipeline.stream

    def record_stream(pipe, video, **options):
        received.append({"pipe": pipe, **options})
        return stream(pipe, video, **options)

    monkeypatch.setattr(VideoControlNetPipeline, "stream", record_stream)
    return received


@pytest.fixture
def translated_frames(translate, tmp_path):
    def run_and_read(*options, **overrides):
        translate("--overwrite", *options, **overrides)
        return read_frames(tmp_path / "out")

    return run_and_read
