"""Trimming, duration and audio synchronization follow the presentation timestamps."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tests.support.edge_cases import make_counter_input, measure_audio_span, read_counter_values, run_ffmpeg
from videocontrolnet.media.timestamps import advance_timecode
from videocontrolnet.reading import open_video
from videocontrolnet.writing import write_video

PASSTHROUGH_OPTIONS = "-fps_mode passthrough -bf 0"


def make_beep_input(onset, duration):
    return f"-f lavfi -i aevalsrc=0.9*between(t\\,{onset}\\,{onset + 0.05})*sin(3000*t):s=8000:d={duration}"


def write_copy(video, path):
    write_video(path, video, like=video)
    return open_video(path)


@pytest.fixture(scope="module")
def freeze_frame_video(tmp_path_factory):
    """8 s in total: 1 s of motion, frame 10 frozen for 6 s, then 1 s of motion."""
    options = f"{make_counter_input(2.1)} {make_beep_input(4.5, 8)} -vf setpts=N+59*gt(N\\,10) {PASSTHROUGH_OPTIONS}"
    return run_ffmpeg(options, tmp_path_factory.mktemp("freeze") / "freeze.mp4")


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(None, 3, range(11)), (4, None, range(10, 21)), (4.25, 5, [10]), (0.5, 7.5, range(5, 16))],
)
def test_trim_inside_freeze_frame_is_exact(freeze_frame_video, tmp_path, start, end, expected):
    copy = write_copy(open_video(freeze_frame_video, start=start, end=end), tmp_path / "a.mp4")
    duration = (end or 8) - (start or 0)
    assert read_counter_values(copy) == list(expected) and copy.duration == duration
    onset, audio_end = measure_audio_span(copy.path)
    assert audio_end == pytest.approx(duration, abs=0.025)
    assert onset == (None if end == 3 else pytest.approx(4.5 - (start or 0), abs=0.003))


@pytest.mark.parametrize("name", ["a.webm", "a.mkv"])
def test_duplicate_timestamp_does_not_shift_other_frames(tmp_path, name):
    options = f"{make_counter_input(1)} -vf setpts=N-eq(N\\,3)+20*gt(N\\,5) {PASSTHROUGH_OPTIONS} -c:v libvpx"
    copy = write_copy(open_video(run_ffmpeg(options, tmp_path / name)), tmp_path / "b.mp4")
    assert read_counter_values(copy) == list(range(10))
    assert [time * 10 for time in (*copy.times, copy.duration)] == [0, 1, 2, 3, 4, 5, 26, 27, 28, 29, 30]


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_animation_delays_match_browsers(tmp_path, name):
    images = [Image.new("L", (16, 16), 8 * index) for index in range(10)]
    images[0].save(tmp_path / name, save_all=True, append_images=images[1:], duration=[10] * 8 + [20, 180])
    copy = write_copy(open_video(tmp_path / name), tmp_path / "b.gif")
    assert read_counter_values(copy) == list(range(10)) and (copy.times[8], copy.duration) == (Fraction(4, 5), 1)


@pytest.fixture(scope="module")
def long_audio_video(tmp_path_factory):
    options = f"{make_counter_input(1)} {make_beep_input(1.5, 2.048)}"
    return run_ffmpeg(options, tmp_path_factory.mktemp("long_audio") / "a.mp4")


@pytest.mark.parametrize(("start", "end"), [(0, None), (0.5, None), (0, 1.8), (1.25, 1.8)])
@pytest.mark.parametrize("name", ["b.mp4", "b.webm"])
def test_audio_longer_than_video_is_preserved(long_audio_video, tmp_path, name, start, end):
    copy = write_copy(open_video(long_audio_video, start=start, end=end), tmp_path / name)
    assert measure_audio_span(copy.path) == pytest.approx((1.5 - start, (end or 2.048) - start), abs=0.025)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_first_frame_is_extended_to_early_audio_start(tmp_path, name):
    options = f"{make_counter_input(1)} {make_beep_input(0.3, 2)} -vf setpts=N+10 {PASSTHROUGH_OPTIONS} -c:a alac"
    with pytest.warns(match="compressed"):
        copy = write_copy(open_video(run_ffmpeg(options, tmp_path / name)), tmp_path / "b.mp4")
    assert read_counter_values(copy) == list(range(10)) and (copy.times[1], copy.duration) == (Fraction(11, 10), 2)
    np.testing.assert_allclose(measure_audio_span(copy.path), (0.3, 2), atol=0.025)


@pytest.mark.parametrize(
    ("timecode", "frame_count", "rate", "expected"),
    [
        ("01:00:00:23", 1, 24, "01:00:01:00"),
        ("23:59:59:24", 2, 25, "00:00:00:01"),
        ("00:00:59;29", 1, Fraction(30000, 1001), "00:01:00;02"),
        ("00:09:59;29", 1, Fraction(30000, 1001), "00:10:00;00"),
        ("00:01:00;04", 0, Fraction(60000, 1001), "00:01:00;04"),
        ("00:00:00;00", 107892, Fraction(30000, 1001), "01:00:00;00"),
        ("noon", 0, 24, None),
    ],
)
def test_advance_timecode(timecode, frame_count, rate, expected):
    assert advance_timecode(timecode, Fraction(frame_count) / rate, Fraction(rate)) == expected
