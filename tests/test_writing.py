import errno
import gc
import signal
import weakref
from fractions import Fraction
from itertools import chain

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from tests.support.edge_cases import (
    VALID_CASES,
    make_counter_input,
    measure_audio_span,
    measure_color_bar_error,
    read_counter_values,
    run_ffmpeg,
)
from tests.support.system import create_symlink
from videocontrolnet import propagate
from videocontrolnet.components.propagation.output import OutputFrame
from videocontrolnet.pictures import read_keyframes, read_masks
from videocontrolnet.reading import open_video
from videocontrolnet.writing import check_output, write_images, write_video

pytestmark = pytest.mark.filterwarnings("ignore:.*will not have the input")
CLICK_INPUT = "-f lavfi -i aevalsrc=0.9*between(t\\,1.5\\,1.52)*cos(6283*(t-1.5)):s=44100:d=2.5"


def make_gray_frames(frame_count, size=(16, 24)):
    return (np.full((*size, 3), 8 * index % 256, np.uint8) for index in range(frame_count))


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize("name", VALID_CASES)
def test_round_trip_preserves_edge_case(edge_case_videos, tmp_path, name, suffix):
    path, expected = edge_case_videos[name]
    video = open_video(path)
    write_video(tmp_path / f"out{suffix}", video, like=video)
    copy = open_video(tmp_path / f"out{suffix}")
    assert (copy.times, copy.duration, copy.has_audio) == (video.times, video.duration, expected["has_audio"])
    padding = name == "odd_size.webm" and suffix == ".mp4"
    assert (copy.width, copy.height) == (expected["width"] + padding, expected["height"] + padding)
    assert max(measure_color_bar_error(frame, expected) for frame in copy) <= 6


@pytest.mark.parametrize("name", ["a.mp4", "a.MOV", "a.mkv", "a.webm", "a.gif"])
def test_variable_frame_rate_and_last_frame_duration_are_preserved(tmp_path, name):
    images = [Image.fromarray(frame) for frame in make_gray_frames(6)]
    images[0].save(tmp_path / "in.gif", append_images=images[1:], duration=[40, 300, 20, 40, 100, 1500])
    write_video(tmp_path / name, make_gray_frames(6, (32, 32)), like=open_video(tmp_path / "in.gif"))
    copy = open_video(tmp_path / name)
    assert [time * 1000 for time in (*copy.times, copy.duration)] == [0, 40, 340, 360, 400, 500, 2000]
    assert read_counter_values(copy) == list(range(6)) and copy.width == 32


@given(
    frame_count=st.integers(1, 12),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    rate=st.sampled_from([1, 24, 50, 12.5, Fraction(30000, 1001)]),
    name=st.sampled_from(["a.mp4", "a.mov", "a.mkv", "a.webm", "a.gif"]),
)
def test_round_trip_at_any_length_size_and_rate(tmp_path_factory, frame_count, size, rate, name):
    path = tmp_path_factory.mktemp("any") / name
    write_video(path, make_gray_frames(frame_count, size), rate=rate)
    copy = open_video(path)
    assert read_counter_values(copy) == list(range(frame_count))
    assert copy.duration == pytest.approx(frame_count / rate, abs=0.005)
    assert 0 <= copy.height - size[0] <= 1 and 0 <= copy.width - size[1] <= 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("aac.mp4", ""),
        ("surround.mov", "-c:a pcm_s24le -af pan=5.1|FL=c0|FR=c0|FC=c0"),
        ("opus.webm", "-c:v libvpx"),
        ("late.ts", "-c:a aac -output_ts_offset 5"),
        ("audio_starts_late.mp4", "-af atrim=start=0.8"),
        ("unnamed_channels.mkv", "-c:a pcm_s16le -af pan=4c|c0=c0|c1=c0|c2=c0|c3=c0"),
        ("audio_starts_late.mkv", "-c:a flac -af atrim=start=0.8"),
        ("audio_gap.mkv", "-c:a pcm_s16le -af aselect=not(between(t\\,1.1\\,1.3))"),
        ("old.avi", "-c:v mpeg4 -bf 2 -c:a pcm_u8"),
    ],
)
def test_audio_stays_synchronized(tmp_path, name, options):
    source = run_ffmpeg(f"{make_counter_input(2.3, size='16x16')} {CLICK_INPUT} {options}", tmp_path / name)
    expected_onset = measure_audio_span(source)[0] if name == "opus.webm" else 1.5  # ffmpeg delays this video by 7 ms
    for start, end in ((None, None), (1, 2.2)):
        video = open_video(source, start=start, end=end)
        for suffix in (".mp4", ".mkv", ".webm"):
            write_video(tmp_path / f"out{suffix}", video, like=video)
            onset, audio_end = measure_audio_span(tmp_path / f"out{suffix}")
            assert onset == pytest.approx(expected_onset - (start or 0), abs=0.003), (suffix, start)
            assert audio_end == pytest.approx((end or 2.5) - (start or 0), abs=0.025), (suffix, start)


def test_concatenated_recordings_preserve_audio(tmp_path):
    silent = run_ffmpeg(f"{make_counter_input(2)} -f lavfi -i anullsrc=r=48000:d=2 -c:a aac -bf 0", tmp_path / "1.ts")
    with_click = run_ffmpeg(f"{make_counter_input(2)} {CLICK_INPUT} -c:a aac -bf 0", tmp_path / "2.ts")
    (tmp_path / "both.ts").write_bytes(silent.read_bytes() + with_click.read_bytes())
    video = open_video(tmp_path / "both.ts")
    write_video(tmp_path / "a.mp4", video, like=video)
    assert measure_audio_span(tmp_path / "a.mp4")[0] == pytest.approx(3.5, abs=0.05)  # AAC pads both parts


def test_variable_timestamps_are_preserved_after_trim(tmp_path):
    variable_rate = "-vf settb=1/600,setpts=20*N+mod(N*N\\,3) -fps_mode passthrough -enc_time_base 1/600"
    source = run_ffmpeg(f"{make_counter_input(1, 30)} {variable_rate}", tmp_path / "in.mov")
    video = open_video(source, start=0.2, end=0.9)
    write_video(tmp_path / "a.mp4", video, like=video)
    copy = open_video(tmp_path / "a.mp4")
    expected_pts = [20 * index + index * index % 3 for index in range(22)]
    assert [time * 600 for time in (*copy.times, copy.duration)] == expected_pts
    assert read_counter_values(copy) == list(range(6, 27))


def test_untrimmed_aac_is_copied(edge_case_videos, tmp_path):
    def read_packets(path):
        with av.open(path) as container:
            return [bytes(packet) for packet in container.demux(audio=0)]

    video = open_video(edge_case_videos["aac_audio.mp4"][0])
    write_video(tmp_path / "a.mp4", video, like=video)
    assert read_packets(tmp_path / "a.mp4") == read_packets(video.path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.webm"])
def test_color_tags_and_comment_are_written(tmp_path, name):
    write_video(tmp_path / name, make_gray_frames(2, (33, 47)), comment='{"prompt": "café"}')
    with av.open(tmp_path / name) as container:
        frame = next(container.decode(video=0))
        assert {key.lower(): value for key, value in container.metadata.items()}["comment"] == '{"prompt": "café"}'
    assert frame.format.name == "yuv420p"
    assert (frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc) == (1, 1, 1, 1)


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
def test_camera_footage_psnr_exceeds_37_db(shared, tmp_path, name):
    frames = np.array(list(open_video(shared / "clips" / "blackswan.mp4", end=0.25)))[:, 160:400, 200:520]
    write_video(tmp_path / name, frames)
    error = np.mean((np.array(list(open_video(tmp_path / name)), float) - frames) ** 2)
    assert 10 * np.log10(255**2 / error) > 37


def test_gif_palette_preserves_small_saturated_region(shared, tmp_path):
    frame = next(iter(open_video(shared / "clips" / "blackswan.mp4")))
    write_video(tmp_path / "a.gif", [frame])
    red_region = frame[..., 0].astype(int) - frame[..., 1] > 100
    assert np.abs(next(iter(open_video(tmp_path / "a.gif")))[red_region].astype(int) - frame[red_region]).mean() < 15


def test_high_rate_gif_preserves_duration_and_colors(tmp_path):
    colors = [(200, 40, 40), (40, 200, 40), (200, 40, 40)]
    write_video(tmp_path / "a.gif", (np.full((8, 8, 3), rgb, np.uint8) for rgb in colors for _ in range(20)), rate=60)
    with Image.open(tmp_path / "a.gif") as gif:
        displayed = [
            (frame.info["duration"], frame.convert("RGB").getpixel((4, 4))) for frame in ImageSequence.Iterator(gif)
        ]
        assert gif.info["loop"] == 0
    delays = [delay for delay, _ in displayed]
    assert min(delays) >= 20 and sum(delays) == pytest.approx(1000, abs=10)
    assert [displayed[index][1] for index in (0, len(displayed) // 2, -1)] == colors


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "frames"])
def test_frames_are_released_after_encoding(tmp_path, name):
    references = []

    def generate_frames():
        for frame in make_gray_frames(100):
            assert sum(reference() is not None for reference in references) <= 4
            references.append(weakref.ref(frame))
            yield frame

    write_video(tmp_path / name, generate_frames())
    assert len(references) == 100


@pytest.mark.parametrize("exception_type", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "a.gif", "frames"])
def test_interrupted_write_leaves_directory_unchanged(edge_case_videos, tmp_path, name, exception_type):
    def generate_frames():
        yield from make_gray_frames(9)
        raise exception_type

    for _ in ("without an existing output", "with an existing output"):
        before = snapshot_directory(tmp_path)
        with pytest.raises(exception_type):
            write_video(tmp_path / name, generate_frames(), like=open_video(edge_case_videos["aac_audio.mp4"][0]))
        assert snapshot_directory(tmp_path) == before
        write_video(tmp_path / name, make_gray_frames(2))


@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "a.gif", "frames"])
@pytest.mark.parametrize("frame_count", [1, 60])
def test_file_size_limit_raises_and_leaves_no_files(tmp_path, name, frame_count):
    noise = np.random.default_rng(0).integers(0, 256, (frame_count, 64, 64, 3), np.uint8)
    resource = pytest.importorskip("resource", reason="Windows cannot limit the size of files")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{name}: cannot write") as error:
            write_video(tmp_path / name, noise)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert error.value.errno == errno.EFBIG and not snapshot_directory(tmp_path)


def test_stale_temporary_directory_is_removed(tmp_path):
    def generate_frames():
        yield from make_gray_frames(2)
        temporary_paths.extend(tmp_path.iterdir())

    temporary_paths = []
    write_video(tmp_path / "a [1].mp4", generate_frames())
    (temporary_paths[0] / "new").mkdir(parents=True)
    write_video(tmp_path / "a [1].mp4", make_gray_frames(2))
    assert [path.name for path in tmp_path.iterdir()] == ["a [1].mp4"]


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([], "no frames"),
        (make_gray_frames(11), "expected 12 frames .* got 11"),
        (make_gray_frames(13), "expected 12 frames .* got more"),
        ([np.full((8, 8, 3), 200.0)], "frame 0: float64"),
        ([*make_gray_frames(1), *make_gray_frames(1, (8, 8))], r"frame 1 has shape \[8, 8, 3\]"),
    ],
)
def test_invalid_frames_raise(edge_case_videos, tmp_path, frames, message):
    with pytest.raises(ValueError, match=message):
        write_video(tmp_path / "a.mp4", frames, like=open_video(edge_case_videos["plain.mp4"][0]))
    assert not snapshot_directory(tmp_path)


def test_png_directory_is_lossless_and_preserves_user_files(tmp_path):
    directory = tmp_path / "take.1"
    directory.mkdir()
    check_output(directory, inputs=[], overwrite=False)
    write_video(directory, make_gray_frames(5))
    (directory / ".hidden").write_text("user data")
    write_video(directory, make_gray_frames(2, (7, 9)))
    assert sorted(path.name for path in directory.iterdir()) == [".hidden", "00000.png", "00001.png"]
    np.testing.assert_array_equal(list(open_video(directory)), list(make_gray_frames(2, (7, 9))))

    Image.new("RGB", (9, 7), "red").save(directory / "00001.png")
    edited = snapshot_directory(directory)
    with pytest.raises(FileExistsError, match=r"00001\.png: .* changed since"):
        write_video(directory, make_gray_frames(3), overwrite=True)
    assert snapshot_directory(directory) == edited
    write_video(directory, make_gray_frames(1))
    assert (directory / "00001.png").read_bytes() == edited[directory / "00001.png"]


@pytest.mark.parametrize("name", ["a.mp4", "frames"])
def test_existing_output_requires_overwrite(tmp_path, name):
    check_output(tmp_path / name, inputs=[None], overwrite=False)
    assert not snapshot_directory(tmp_path)
    write_video(tmp_path / name, make_gray_frames(1))
    with pytest.raises(FileExistsError, match="--overwrite"):
        check_output(tmp_path / name, inputs=[], overwrite=False)
    check_output(tmp_path / name, inputs=[], overwrite=True)


@pytest.mark.parametrize(
    ("output", "source"),
    [
        ("in.mp4", "in.mp4"),
        ("frames/../in.mp4", "in.mp4"),
        ("symlink.mp4", "in.mp4"),
        ("in.mp4", "symlink.mp4"),
        ("hardlink.mp4", "in.mp4"),
        ("frames", "frames"),
        ("frames", "frames/00000.png"),
        ("frames", "links"),
    ],
)
def test_input_path_is_rejected_as_output(tmp_path, output, source):
    (tmp_path / "in.mp4").touch()
    (tmp_path / "hardlink.mp4").hardlink_to(tmp_path / "in.mp4")
    write_video(tmp_path / "frames", make_gray_frames(1))
    if {output, source} & {"symlink.mp4", "links"}:
        create_symlink(tmp_path / "symlink.mp4", "in.mp4")
        (tmp_path / "links").mkdir()
        create_symlink(tmp_path / "links" / "0.png", tmp_path / "frames" / "00000.png")
    with pytest.raises(ValueError, match="overwrite the input"):
        check_output(tmp_path / output, inputs=[tmp_path / source], overwrite=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.avi", "unknown extension"),
        ("missing/a.mp4", "does not exist"),
        ("README/a.mp4", "does not exist"),
        ("README", "not a video or a directory"),
        ("a" * 245 + ".mp4", "cannot write"),
    ],
)
def test_invalid_output_path_raises(tmp_path, name, message):
    (tmp_path / "README").touch()
    with pytest.raises((ValueError, OSError), match=f"{(tmp_path / name).name}: .*{message}"):
        check_output(tmp_path / name, inputs=[], overwrite=True)


@pytest.mark.parametrize("name", ["a.mp4", "frames"])
@pytest.mark.parametrize("usage", ["like", "frames", "later frames", "masks"])
def test_output_in_use_as_input_is_not_replaced(tmp_path, name, usage):
    write_video(tmp_path / name, make_gray_frames(12))
    before, video = snapshot_directory(tmp_path), open_video(tmp_path / name, end=0.1)
    frames = {
        "like": make_gray_frames(3),
        "frames": (255 - frame for frame in video),
        "later frames": chain(make_gray_frames(1), video),
        "masks": read_masks(tmp_path / name),
    }
    with pytest.raises(ValueError, match="overwrite the input"):
        write_video(tmp_path / name, frames[usage], like=video if usage == "like" else None, overwrite=True)
    assert snapshot_directory(tmp_path) == before
    write_video(tmp_path / name, make_gray_frames(1))  # an open video that is not being read is not an input


def test_foreign_video_requires_overwrite(tmp_path):
    expected = run_ffmpeg(make_counter_input(1), tmp_path / "a.mp4").read_bytes()
    with pytest.raises(FileExistsError, match="did not create"):
        write_video(tmp_path / "a.mp4", make_gray_frames(2))
    assert (tmp_path / "a.mp4").read_bytes() == expected
    write_video(tmp_path / "a.mp4", make_gray_frames(2), overwrite=True)
    assert len(open_video(tmp_path / "a.mp4")) == 2


def test_write_images_replaces_outputs_and_preserves_user_files(tmp_path):
    write_images(tmp_path, zip((0, 30), make_gray_frames(2), strict=True))
    (tmp_path / "00007.png").write_text("user data")
    write_images(tmp_path, [(12, np.zeros((4, 4, 4), np.uint8))])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["00007.png", "00012.png"]
    assert Image.open(tmp_path / "00012.png").mode == "RGBA"
    with pytest.raises(FileExistsError, match="00007"):
        write_images(tmp_path, zip([7], make_gray_frames(1), strict=True))


@pytest.mark.parametrize(
    "convert_frame",
    [
        Image.fromarray,
        lambda frame: frame / 255,
        lambda frame: frame[..., 0],
        lambda frame: torch.tensor(frame).permute(2, 0, 1)[None] / 255,
        lambda frame: OutputFrame(0, "I", frame, 0),
    ],
)
def test_all_image_types_are_accepted(tmp_path, convert_frame):
    write_video(tmp_path / "frames", map(convert_frame, make_gray_frames(3)), comment="café")
    np.testing.assert_array_equal(list(open_video(tmp_path / "frames")), list(make_gray_frames(3)))
    assert Image.open(tmp_path / "frames" / "00001.png").text["Comment"] == "café"


def test_frame_copied_to_another_number_is_preserved(tmp_path):
    write_video(tmp_path / "out", make_gray_frames(2))
    (tmp_path / "out" / "00007.png").write_bytes((tmp_path / "out" / "00000.png").read_bytes())
    write_video(tmp_path / "out", make_gray_frames(1))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["00000.png", "00007.png"]


@pytest.mark.parametrize("output_name", ["keyframes", "masks", "single"])
def test_loaded_keyframes_and_masks_are_protected_until_released(tmp_path, output_name):
    for name, length in (("in", 2), ("keyframes", 1), ("masks", 1), ("single", 1)):
        write_video(tmp_path / name, np.full((length, 32, 32, 3), 255, np.uint8))
    video = open_video(tmp_path / "in")
    mask = read_masks(tmp_path / ("single/00000.png" if output_name == "single" else "masks"))
    frames = propagate(video, keyframes=read_keyframes(tmp_path / "keyframes"), mask=mask)
    with pytest.raises(ValueError, match="overwrite the input"):
        write_video(tmp_path / output_name, frames, like=video)
    del frames, mask
    gc.collect()
    write_video(tmp_path / output_name, make_gray_frames(1))
