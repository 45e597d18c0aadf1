"""Codec selection, audio tracks, alpha, and the warning about dropped features."""

import json
import subprocess
import warnings

import av
import numpy as np
import pytest

from tests.support.edge_cases import make_counter_input, measure_color_bar_error, read_counter_values, run_ffmpeg
from tests.support.system import require_program
from videocontrolnet.media.dropped_features import describe_dropped_features
from videocontrolnet.reading import open_video
from videocontrolnet.writing import write_video

SURROUND_INPUT = (
    "-f lavfi -i aevalsrc=" + "|".join(f"0.5*sin({index}00*t)" for index in range(11, 17)) + ":c=5.1:s=48000:d=1"
)
MONO_INPUT = "-f lavfi -i anoisesrc=r=44100:d=1"
RGBA = np.dstack(np.broadcast_arrays(200, 90, 30, np.arange(0, 256, 8) * np.ones((16, 1)))).astype(np.uint8)


def probe_streams(path):
    """List the streams with ffprobe, independently of the reader under test."""
    output = subprocess.check_output([require_program("ffprobe"), "-v", "error", "-show_streams", "-of", "json", path])
    return json.loads(output)["streams"]


def read_audio_samples(path, track):
    with av.open(path) as container:
        frames = container.decode(audio=track)
        return np.concatenate([frame.to_ndarray().reshape(frame.samples, -1) for frame in frames])


@pytest.fixture(scope="module")
def prores_master(tmp_path_factory):
    options = "-map 0 -map 1 -map 2 -c:v prores_ks -profile:v 3 -c:a pcm_s24le -metadata:s:a:1 language=fra"
    options += " -disposition:a:0 0 -disposition:a:1 default"
    tags = "-timecode 01:02:03:04 -metadata title=Secret -metadata location=+48.8+002.3/ -metadata:s:a title=Secret"
    return run_ffmpeg(
        f"{make_counter_input(1, 25)} {SURROUND_INPUT} {MONO_INPUT} {options} {tags}",
        tmp_path_factory.mktemp("in") / "master.mov",
    )


@pytest.mark.parametrize(("start", "timecode"), [(0, "01:02:03:04"), (0.88, "01:02:04:01")])
def test_prores_round_trip_preserves_profile_audio_and_timecode(prores_master, tmp_path, start, timecode):
    video = open_video(prores_master, start=start)
    with pytest.warns(match=r"will not have the input's 10-bit precision \(.*\)\.$"):
        write_video(tmp_path / "a.mov", video, like=video)
    video_stream, *audio_streams, timecode_stream = probe_streams(tmp_path / "a.mov")
    expected = {"codec_tag_string": "apch", "avg_frame_rate": "25/1", "color_primaries": "bt709"}
    assert {key: video_stream[key] for key in expected} == expected
    assert (video_stream["tags"]["timecode"], timecode_stream["codec_tag_string"]) == (timecode, "tmcd")
    audio_formats = [
        (stream["codec_name"], stream["channel_layout"], stream["sample_rate"]) for stream in audio_streams
    ]
    assert audio_formats == [("pcm_s24le", "5.1", "48000"), ("pcm_s24le", "mono", "44100")]
    assert audio_streams[1]["tags"]["language"] == "fra" and [
        stream["disposition"]["default"] for stream in audio_streams
    ] == [0, 1]
    for track, rate in enumerate((48000, 44100)):
        np.testing.assert_array_equal(
            read_audio_samples(tmp_path / "a.mov", track),
            read_audio_samples(prores_master, track)[round(start * rate) :],
        )
    assert read_counter_values(open_video(tmp_path / "a.mov")) == list(range(round(25 * start), 25))
    assert not any(text in (tmp_path / "a.mov").read_bytes() for text in (b"Secret", b"+48.8", b"master"))


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "aac"), ("a.webm", "opus"), ("a.mkv", "pcm_s24le")])
def test_all_audio_tracks_are_transcoded(prores_master, tmp_path, name, codec):
    video = open_video(prores_master, end=0.2)
    with pytest.warns(match="will not have"):
        write_video(tmp_path / name, video, like=video)
    audio_streams = [stream for stream in probe_streams(tmp_path / name) if stream["codec_type"] == "audio"]
    assert [(stream["codec_name"], stream["channels"]) for stream in audio_streams] == [(codec, 6), (codec, 1)]


@pytest.mark.parametrize(
    ("name", "codec", "quality", "tag"),
    [
        ("a.mp4", "hevc", None, "hvc1"),
        ("a.mov", "prores", "low", "apco"),
        ("a.mov", "prores-4444", None, "ap4h"),
        ("a.mov", "prores-4444", "best", "ap4x"),
        ("a.mov", None, "best", "avc1"),
    ],
)
def test_codec_and_quality_select_codec_tag(edge_case_videos, tmp_path, name, codec, quality, tag):
    path, expected = edge_case_videos["variable_rate.mp4"]
    video = open_video(path)
    write_video(tmp_path / name, video, like=video, codec=codec, quality=quality)
    copy = open_video(tmp_path / name)
    assert probe_streams(copy.path)[0]["codec_tag_string"] == tag and (copy.times, copy.duration) == (video.times, 2)
    assert max(measure_color_bar_error(frame, expected) for frame in copy) <= 6


def test_hevc_rejects_small_frames(tmp_path):
    with pytest.raises(ValueError, match="at least 64 pixels per side, got 32×16"):
        write_video(tmp_path / "a.mp4", [RGBA[..., :3]], codec="hevc")


def test_file_size_increases_with_quality(tmp_path):
    noise, sizes = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8), []
    for quality in ("low", "medium", "high", "best"):
        write_video(tmp_path / "a.mp4", noise, quality=quality)
        sizes.append((tmp_path / "a.mp4").stat().st_size)
    assert sizes == sorted(set(sizes))


@pytest.mark.parametrize(
    ("name", "codec", "tolerance"), [("a.mov", None, 2), ("a.mkv", "ffv1", 0), ("frames", None, 0)]
)
def test_alpha_is_preserved_from_frames_and_from_like(tmp_path, name, codec, tolerance):
    write_video(tmp_path / name, [RGBA] * 2)
    video = open_video(tmp_path / name)
    np.testing.assert_allclose(list(video.read_with_alpha(0, 2)), np.array([RGBA] * 2, int), atol=tolerance)
    with warnings.catch_warnings(action="ignore"):
        write_video(tmp_path / f"b{name}", (frame[..., ::-1] for frame in video), like=video, codec=codec)
    copy = next(open_video(tmp_path / f"b{name}").read_with_alpha(0, 1)).astype(int)
    np.testing.assert_allclose(copy[..., 3], RGBA[..., 3], atol=tolerance)
    np.testing.assert_allclose(copy[:, 8:, :3], RGBA[:, 8:, 2::-1], atol=4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.mp4", {}, "transparency, which h264 does not support"),
        ("a.mov", {"codec": "prores"}, "transparency, which prores does not support"),
        ("a.mp4", {"codec": "prores"}, "`codec` must be h264 or hevc for this format, got prores"),
        ("a.mov", {"quality": "14"}, "`quality` must be one of low, .* got 14"),
    ],
)
def test_invalid_codec_or_quality_raises(tmp_path, name, options, message):
    with pytest.raises(ValueError, match=message):
        write_video(tmp_path / name, [RGBA], **options)


@pytest.mark.parametrize(
    ("source", "output", "feature"),
    [
        ("aac_audio.mp4", "a.mp4", None),
        ("cover_art.mp4", "a.mp4", None),
        ("animated.gif", "a.mp4", None),
        ("pcm_audio.mov", "a.mov", None),
        ("alpha.webm", "frames", None),
        ("hdr_hlg.mov", "a.mov", "HDR"),
        ("alpha.webm", "a.mp4", "transparency"),
        ("aac_audio.mp4", "a.gif", "audio track"),
        ("pcm_audio.mov", "a.mp4", "lossless audio"),
        ("variable_rate.mp4", "frames", "variable frame rate"),
    ],
)
def test_dropped_feature_is_reported(edge_case_videos, source, output, feature):
    message = describe_dropped_features(output, like=open_video(edge_case_videos[source][0]))
    assert message is None if feature is None else message.startswith(f"{output} will not have the input's {feature}")


def test_multiple_dropped_features_produce_one_warning(tmp_path):
    (tmp_path / "a.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nHello\n")
    source = run_ffmpeg(f"{make_counter_input(1)} -map 1 -map 1 -map 0", tmp_path / "a.mkv", tmp_path / "a.srt")
    video = open_video(source)
    with pytest.warns(match="will not have the input's additional video track, subtitles.$"):
        write_video(tmp_path / "b.mkv", video, like=video)
