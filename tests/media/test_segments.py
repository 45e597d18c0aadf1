from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.edge_cases import make_counter_input, measure_audio_span, read_counter_values, run_ffmpeg
from videocontrolnet.media.formats import choose_encoding
from videocontrolnet.media.segments import read_segment, read_segment_range, write_segment
from videocontrolnet.reading import open_video
from videocontrolnet.writing import join_segments

CLICK_INPUT = "-f lavfi -i aevalsrc=0.9*between(t\\,0.5\\,0.52):s=48000:d=1.2"
RANGES = [range(6, 12), range(5), range(5, 6)]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return open_video(
        run_ffmpeg(
            f"{make_counter_input(1.2, size='64x64')} {CLICK_INPUT}", tmp_path_factory.mktemp("clip") / "clip.mp4"
        )
    )


def write_segments(directory, video, encoding, ranges=RANGES):
    frames, paths = list(video), [directory / f"{indices.start}.zip" for indices in ranges]
    for path, indices in zip(paths, ranges, strict=True):
        write_segment(path, frames[indices.start : indices.stop], first=indices.start, like=video, encoding=encoding)
    return paths


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *[("a.mp4", None), ("a.mp4", "hevc"), ("a.mov", "prores"), ("a.mov", "prores-4444"), ("a.mkv", None)],
        *[("a.mkv", "ffv1"), ("a.webm", None), ("a.gif", None), ("frames", None)],
    ],
)
def test_segments_are_joined_without_reencoding(video, tmp_path, name, codec):
    encoding = choose_encoding(name, like=video, codec=codec)
    paths = write_segments(tmp_path, video, encoding)
    assert [read_segment_range(path) for path in paths] == RANGES
    join_segments(tmp_path / name, paths, like=video, encoding=encoding)
    copy = open_video(tmp_path / name, rate=10)
    assert read_counter_values(copy) == list(range(12)) and (copy.times, copy.duration) == (video.times, Fraction(6, 5))
    np.testing.assert_array_equal(list(copy.frames(6)), list(read_segment(paths[0])))
    if name not in ("a.gif", "frames"):
        assert measure_audio_span(copy.path) == pytest.approx((0.5, 1.2), abs=0.02)
        stored = b"".join(path.read_bytes() for path in paths)
        with av.open(copy.path) as container:
            assert all(bytes(packet)[-8:] in stored for packet in container.demux(video=0))  # muxers rewrite headers


def test_variable_rate_segments_are_reproducible(tmp_path):
    images = [Image.new("L", (33, 21), 8 * index) for index in range(12)]
    images[0].save(tmp_path / "in.gif", append_images=images[1:], duration=[40, 300, 20, 1500] * 3)
    video, encoding = open_video(tmp_path / "in.gif"), choose_encoding("a.mp4")
    expected = [path.read_bytes() for path in write_segments(tmp_path, video, encoding)]
    paths = write_segments(tmp_path, video, encoding)
    assert [path.read_bytes() for path in paths] == expected
    join_segments(tmp_path / "a.mp4", paths, like=video, encoding=encoding)
    copy = open_video(tmp_path / "a.mp4")
    assert read_counter_values(copy) == list(range(12)) and (copy.times, copy.duration) == (video.times, video.duration)


def test_corrupt_segment_is_detected(video, tmp_path):
    (path,) = write_segments(tmp_path, video, choose_encoding("a.mp4"), [range(12)])
    content = path.read_bytes()
    for corrupt_content in (
        b"",
        content[:-30],
        bytes(len(content)),
        content[:500] + bytes(200) + content[700:],
        b"text",
    ):
        path.write_bytes(corrupt_content)
        assert read_segment_range(path) is None
    assert read_segment_range(tmp_path / "missing.zip") is None


@pytest.mark.parametrize("ranges", [RANGES[:2], [*RANGES, range(3, 5)]])
def test_gap_or_overlap_raises(video, tmp_path, ranges):
    encoding = choose_encoding("a.mp4")
    with pytest.raises(ValueError, match="all 12 frames exactly once"):
        join_segments(
            tmp_path / "a.mp4", write_segments(tmp_path, video, encoding, ranges), like=video, encoding=encoding
        )


def test_segments_with_different_encoding_are_reencoded(video, tmp_path):
    paths = write_segments(tmp_path, video, choose_encoding("a.webm"), RANGES[:1])
    paths += write_segments(tmp_path, video, choose_encoding("a.mp4"), RANGES[1:])
    join_segments(tmp_path / "a.mp4", paths, like=video, encoding=choose_encoding("a.mp4"))
    assert read_counter_values(open_video(tmp_path / "a.mp4")) == list(range(12))
