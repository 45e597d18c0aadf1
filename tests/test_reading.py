import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.edge_case_builder import set_display_matrix
from tests.support.edge_cases import (
    INVALID_CASES,
    VALID_CASES,
    make_counter_input,
    measure_color_bar_error,
    read_counter_values,
    run_ffmpeg,
)
from videocontrolnet.media import video_file
from videocontrolnet.reading import open_video


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return run_ffmpeg(
        f"{make_counter_input()} -g 5 -sc_threshold 0 -crf 10", tmp_path_factory.mktemp("clip") / "clip.mp4"
    )


def get_open_error(path, **trim):
    with pytest.raises((ValueError, OSError)) as error:
        open_video(path, **trim)
    assert str(path) in str(error.value) and "\n" not in str(error.value)
    return str(error.value).replace(str(path), "")


@pytest.mark.parametrize("name", VALID_CASES)
def test_valid_edge_case_is_decoded(edge_case_videos, name):
    path, expected = edge_case_videos[name]
    video = open_video(path)
    frames = list(video)
    assert (video.width, video.height) == (expected["width"], expected["height"])
    assert video.has_audio == expected["has_audio"]
    assert len(video) == len(frames) == expected["frames"]
    duration = expected["duration"] or len(video) / 24
    assert video.duration == pytest.approx(duration) and video.rate == pytest.approx(len(video) / duration)
    assert video.times == pytest.approx(expected.get("times", np.arange(len(video)) * duration / len(video)))
    for frame in frames:
        assert frame.shape == (video.height, video.width, 3) and frame.dtype == np.uint8 and frame.flags.c_contiguous
        assert measure_color_bar_error(frame, expected) <= 4
    if "transparent" in expected:
        assert frames[0][34:].max() <= 2
    np.testing.assert_array_equal(list(video.frames(first=len(video) // 2)), frames[len(video) // 2 :])


@pytest.mark.parametrize("name", INVALID_CASES)
def test_invalid_edge_case_raises(edge_case_videos, name):
    path, expected = edge_case_videos[name]
    assert expected["error"] in get_open_error(path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("no_pts.avi", "-c copy"),
        ("divx.avi", "-c:v mpeg4 -bf 2 -q:v 2"),
        ("elementary.h264", "-c copy"),
        ("fragments.mp4", "-c copy -movflags frag_keyframe+empty_moov"),
        ("open_gop.mp4", "-x264-params open-gop=1:keyint=6:scenecut=0:b-adapt=0"),
        ("intra_refresh.mkv", "-x264-params intra-refresh=1:keyint=6:scenecut=0"),
        ("live.webm", "-c:v libvpx -live 1"),
        ("broadcast.ts", "-c copy"),
        ("old.wmv", "-q:v 2"),
        ("animated.png", "-f apng"),
    ],
)
def test_frames_are_exact_from_any_start_index(clip, tmp_path, name, options):
    video = open_video(run_ffmpeg(options, tmp_path / name, clip))
    assert (video.times, video.duration) == (tuple(Fraction(index, 10) for index in range(30)), 3)
    for first in (0, 5, 11, 12, 13, 29, 30):
        assert read_counter_values(video.frames(first)) == list(range(first, 30))


@pytest.mark.parametrize("name", ["tagged.mkv", "tagged.avi", "tagged.mov"])
def test_non_utf8_tags_are_ignored(clip, tmp_path, name):
    path = run_ffmpeg("-c copy -metadata title=cafXYZ -metadata:s:v title=cafXYZ", tmp_path / name, clip)
    assert b"cafXYZ" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafXYZ", "café à".encode("cp1252")))
    assert read_counter_values(open_video(path)) == list(range(30))


def test_late_start_index_skips_decoding(clip, monkeypatch):
    def record_frames(*args):
        for frame in decode_frames(*args):
            decoded.append(frame)
            yield frame

    video, decoded, decode_frames = open_video(clip), [], video_file.VideoFile._decode_frames
    monkeypatch.setattr(video_file.VideoFile, "_decode_frames", record_frames)
    assert read_counter_values(video.frames(28)) == [28, 29]
    assert 2 <= len(decoded) <= 10


def test_edit_list_is_applied(clip, tmp_path):
    subprocess.run(["ffmpeg", "-v", "error", "-ss", "0.8", "-i", clip, "-c", "copy", tmp_path / "cut.mp4"], check=True)
    video = open_video(tmp_path / "cut.mp4")
    assert read_counter_values(video) == list(range(8, 30)) and video.duration == Fraction(22, 10)


def test_stream_starting_mid_gop_begins_at_next_keyframe(clip, tmp_path):
    content = run_ffmpeg("-c copy", tmp_path / "complete.ts", clip).read_bytes()
    with av.open(tmp_path / "complete.ts") as container:
        third_packet_offset = [packet.pos for packet in container.demux(video=0)][2]
    (tmp_path / "partial.ts").write_bytes(content[third_packet_offset:])
    video = open_video(tmp_path / "partial.ts")
    assert len(video) == 25 and read_counter_values(video) == list(range(5, 30))


@pytest.mark.parametrize("resets_timestamps", [False, True])
def test_resolution_change_is_letterboxed(tmp_path, resets_timestamps):
    parts = [
        run_ffmpeg(f"-f lavfi -i color=white:s={size}:r=10:d=1 -output_ts_offset {offset}", tmp_path / f"{size}.ts")
        for size, offset in (("64x48", 1), ("96x144", 1 if resets_timestamps else 2))
    ]
    (tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    video = open_video(tmp_path / "both.ts")
    expected = np.full((len(video), 48, 64, 3), 255)
    expected[-10:, :, :16] = expected[-10:, :, 48:] = 0
    np.testing.assert_allclose(list(video), expected, atol=2)
    # The decoder drops the last frame before the change. With continuous timestamps, its predecessor is repeated.
    assert len(video) >= 20 - resets_timestamps and video.rate == 10


@pytest.mark.parametrize("matrix", [(-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0)])
def test_display_matrix_flips_are_applied(edge_case_videos, tmp_path, matrix):
    a, b, c, d = matrix
    plain = edge_case_videos["plain.mp4"][0]
    (tmp_path / "mirrored.mp4").write_bytes(set_display_matrix(plain.read_bytes(), *matrix))
    stored, displayed = next(iter(open_video(plain))), next(iter(open_video(tmp_path / "mirrored.mp4")))
    y, x = np.indices(stored.shape[:2])
    column, row = a * x + c * y, b * x + d * y
    np.testing.assert_array_equal(displayed[row - row.min(), column - column.min()], stored)


@pytest.mark.parametrize(
    ("size", "matrix", "tags"),
    [("1280x720", "bt709", ""), ("640x480", "bt601", ""), ("64x48", "bt709", "-colorspace bt709 -flags +ildct")],
)
def test_color_matrix_is_read_from_tag_or_inferred_from_size(tmp_path, size, matrix, tags):
    green = f"-f lavfi -i color=0x28C828:s={size}:d=0.04,format=rgb24 -vf scale=out_color_matrix={matrix}"
    frame = next(iter(open_video(run_ffmpeg(f"{green} -pix_fmt yuv420p {tags}", tmp_path / "green.mp4"))))
    np.testing.assert_allclose(frame[20, 20], (40, 200, 40), atol=3)


def test_interlaced_video_is_deinterlaced(tmp_path):
    moving_edge = "-f lavfi -i color=s=64x48:r=20:d=1,geq=lum=16+219*lt(X\\,3*N):cb=128:cr=128"
    video = open_video(
        run_ffmpeg(f"{moving_edge} -vf interlace=lowpass=0 -flags +ildct -crf 5", tmp_path / "camcorder.ts")
    )
    frames = np.array(list(video), int)
    assert len(frames) == len(video) == 10
    assert np.abs(np.diff(frames[1:-1], axis=1)).mean() < 1  # with combing, the mean is 255 * 3 / 64 = 12


def test_tone_mapping_does_not_clip_highlights(tmp_path):
    ramp = "-f lavfi -i color=s=66x16:d=0.04,format=yuv420p10le,geq=lum=572+55*floor(X/16):cb=512:cr=512"  # >= 203 nits
    tags = "-color_trc smpte2084 -color_primaries bt2020 -colorspace bt2020nc"
    frame = next(iter(open_video(run_ffmpeg(f"{ramp} {tags} -c:v ffv1", tmp_path / "pq.mkv"))))
    levels = frame[8, 8::16, 1].astype(int)
    assert levels[0] > 225 and (np.diff(levels) > 0).all()


def test_display_p3_is_converted_to_srgb(tmp_path):
    filters = (
        "format=gbrp,zscale=tin=iec61966-2-1:pin=bt709:t=iec61966-2-1:p=smpte432:m=bt709:agamma=0,format=yuv444p10"
    )
    options = f"-f lavfi -i color=0xC82828:s=32x32:d=0.04,format=rgb24 -vf {filters} -c:v ffv1"
    path = run_ffmpeg(f"{options} -color_primaries smpte432 -colorspace bt709", tmp_path / "p3.mkv")
    np.testing.assert_allclose(next(iter(open_video(path)))[8, 8], (200, 40, 40), atol=3)


def test_rounded_matroska_frame_rate_is_restored(edge_case_videos, tmp_path):
    path = run_ffmpeg("-c copy", tmp_path / "a.mkv", edge_case_videos["ntsc_2997.mp4"][0])
    assert open_video(path).rate == Fraction(30000, 1001)


@pytest.mark.parametrize(
    ("start", "end", "expected"), [(0.1, 0.4, range(1, 4)), (1.25, None, range(13, 30)), (None, 99, range(30))]
)
def test_trim_selects_frames_from_start_to_end(clip, start, end, expected):
    video = open_video(clip, start=start, end=end)
    assert read_counter_values(video) == list(expected) and read_counter_values(video.frames(2)) == list(expected[2:])
    assert (video.offset, video.times[0], video.duration) == (expected[0], 0, Fraction(len(expected), 10))


@pytest.mark.parametrize(
    ("trim", "message"),
    [
        ({"start": 3}, "duration is 3 s"),
        ({"start": 2, "end": 1}, "no frames"),
        ({"start": -1}, "number of seconds >= 0"),
        ({"end": float("nan")}, "number of seconds >= 0"),
    ],
)
def test_invalid_trim_raises(clip, trim, message):
    assert message in get_open_error(clip, **trim)


@pytest.mark.parametrize("name", ["a.webm", "a.avi", "a.gif", "a.mov"])
def test_truncated_file_raises(tmp_path, name):
    path = run_ffmpeg("-f lavfi -i testsrc2=s=64x48:r=10:d=1 -movflags +faststart", tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 95 // 100])
    assert "is truncated" in get_open_error(path)


def test_audio_longer_than_video_is_not_truncation(tmp_path):
    assert len(open_video(run_ffmpeg(f"{make_counter_input(1)} -f lavfi -i sine=d=4", tmp_path / "a.mkv"))) == 10


def test_truncation_after_opening_raises(clip, tmp_path):
    path = run_ffmpeg("-c copy", tmp_path / "a.mkv", clip)
    video = open_video(path)
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(ValueError, match=r"a\.mkv.*corrupt"):
        list(video)


def test_non_video_paths_raise(tmp_path):
    assert "no such file" in get_open_error(tmp_path / "missing.mp4")
    assert "no images" in get_open_error(tmp_path)
    (tmp_path / "text.txt").write_text("Plain text.\n" * 200)
    assert "not a video" in get_open_error(tmp_path / "text.txt")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows file names cannot contain a colon")
def test_relative_path_with_colon_is_opened(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("take:1.mp4").write_bytes(clip.read_bytes())
    assert read_counter_values(open_video("take:1.mp4")) == list(range(30))


def test_size_limit_allows_8k(tmp_path):
    for name, size in (
        ("8k.png", (8192, 4320)),
        ("above_limit.png", (10000, 10000)),
        ("above_pillow_limit.png", (14000, 14000)),
    ):
        Image.new("1", size).save(tmp_path / name)
    assert open_video(tmp_path / "8k.png").width == 8192
    run_ffmpeg("-f lavfi -i color=s=16400x16:d=0.04 -c:v ffv1", tmp_path / "wide.mkv")
    for name in ("above_limit.png", "above_pillow_limit.png", "wide.mkv"):
        assert "too large" in get_open_error(tmp_path / name)


def test_directory_is_read_in_numeric_order_with_exif_orientation(tmp_path):
    rotated_exif = Image.Exif()
    rotated_exif[274] = 6
    for index in range(12):
        suffix = ("png", "JPG", "tif", "webp")[index % 4]
        size, exif = ((6, 8), rotated_exif) if index > 3 else ((8, 6), Image.Exif())
        Image.new("L", size, 8 * index).save(tmp_path / f"f{index}.{suffix}", exif=exif)
    (tmp_path / "._f0.png").write_bytes(b"macOS")
    video = open_video(tmp_path, start=0.1, rate=10)
    assert read_counter_values(video) == list(range(1, 12)) and {frame.shape for frame in video} == {(6, 8, 3)}


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_invalid_image_in_directory_raises(tmp_path, suffix):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    noise.save(tmp_path / "1.png")
    second_path = tmp_path / f"2.{suffix}"
    noise.resize((64, 32)).save(second_path)
    assert f"2.{suffix}: size is 64×32" in get_open_error(tmp_path)
    noise.save(second_path)
    second_path.write_bytes(second_path.read_bytes()[:-500])
    assert f"2.{suffix}: the image is corrupt" in get_open_error(tmp_path)


def test_media_modules_do_not_import_torch():
    code = "import sys, videocontrolnet.writing, videocontrolnet.pictures; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
