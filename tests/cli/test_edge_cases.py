"""`translate` on valid videos with unusual formats, timestamps and metadata."""

import numpy as np
import pytest

from tests.support.command_line import save_image
from tests.support.edge_cases import VALID_CASES, measure_audio_span, measure_color_bar_error
from videocontrolnet.reading import open_video


@pytest.mark.parametrize("name", VALID_CASES)
def test_edge_case_video_preserves_size_timing_color_and_audio(name, edge_case_videos, translate, tmp_path):
    source, expected = edge_case_videos[name]
    width, height = expected["width"], expected["height"]
    # Only one corner is edited. The color bars' centers are outside it, so they must be unchanged.
    mask = np.zeros((height, width), np.uint8)
    mask[:6, :6] = 255
    options = "--mask", save_image(tmp_path / "mask.png", mask), "--gop-size", 12
    translate(*options, prompt="blueprint", sources=[source], output="out.mp4")  # no input has a blue corner
    source_video, output_video = open_video(source), open_video(tmp_path / "out.mp4")
    assert (output_video.width, output_video.height) == (width + width % 2, height + height % 2)
    assert (len(output_video), output_video.has_audio) == (expected["frames"], expected["has_audio"])
    assert float(output_video.duration) == pytest.approx(expected["duration"] or 0.5, abs=0.002)
    assert list(map(float, output_video.times)) == pytest.approx(
        expected.get("times", list(map(float, source_video.times)))
    )
    first = next(iter(output_video))
    assert measure_color_bar_error(first, expected) <= 6
    assert np.abs(first[:4, :4].astype(int) - next(iter(source_video))[:4, :4]).mean() > 8
    if expected["has_audio"]:
        assert measure_audio_span(tmp_path / "out.mp4")[1] == pytest.approx(1.2, abs=0.05)
