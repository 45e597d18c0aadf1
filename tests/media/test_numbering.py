"""An image's frame number is the last integer in its file name."""

import numpy as np
import pytest
from PIL import Image

from tests.support.edge_cases import read_counter_values
from videocontrolnet import open_video, propagate, write_video
from videocontrolnet.pictures import read_conditions, read_keyframes, read_masks


def write_sequence(directory, numbers, name="{:05}.png"):
    """Write uniform gray images, for which `read_counter_values` returns `number % 10 + 2`."""
    directory.mkdir(exist_ok=True)
    for number in numbers:
        Image.new("L", (48, 32), 8 * (number % 10 + 2)).save(directory / name.format(number))
    return directory


@pytest.mark.parametrize(("first_number", "name"), [(1, "{:05}.png"), (1001, "sh010_v002.{}.png")])
@pytest.mark.parametrize("start", [0, 1])
def test_keyframes_and_output_use_frame_numbers(tmp_path, first_number, name, start):
    numbers = range(first_number, first_number + 4)
    video = open_video(write_sequence(tmp_path / "in", numbers, name), start=start, rate=1)
    (tmp_path / "keyframes").mkdir()
    Image.new("RGB", (48, 32), (200, 30, 90)).save(tmp_path / "keyframes" / name.format(numbers[2]))
    assert list(read_keyframes(tmp_path / "keyframes", video)) == [2 - start]
    write_video(tmp_path / "out", propagate(video, keyframes=read_keyframes(tmp_path / "keyframes")), like=video)
    is_keyframe = {
        path.name: Image.open(path).getpixel((9, 9)) == (200, 30, 90) for path in (tmp_path / "out").iterdir()
    }
    assert is_keyframe == {f"{number:05}.png": number == numbers[2] for number in numbers[start:]}


def test_keyframe_outside_video_raises(tmp_path):
    video = open_video(write_sequence(tmp_path / "in", range(1, 4)))
    with pytest.raises(ValueError, match=r"00000\.png: this keyframe is for frame 0, but .* has frames 1 to 3"):
        propagate(video, keyframes=read_keyframes(write_sequence(tmp_path / "keyframes", [0])))


@pytest.mark.parametrize(
    ("numbers", "extra_name", "message"),
    [
        ([1, 2, 7, 8, 10], None, "is missing frames 3 to 6, frame 9;"),
        ([1, 2, 3], "00002.jpg", "00002.jpg and 00002.png both have frame number 2"),
        ([1, 2, 3], "00002 (1).png", "00001.png and 00002 \\(1\\).png both have frame number 1"),
        ([1, 2, 3], "cover.png", "cover.png: the file name has no frame number"),
    ],
)
@pytest.mark.parametrize("reader", [open_video, read_masks])
def test_duplicate_or_missing_numbers_raise(tmp_path, reader, numbers, extra_name, message):
    write_sequence(tmp_path, numbers)
    write_sequence(tmp_path, [0] if extra_name else [], extra_name)
    with pytest.raises(ValueError, match=message):
        reader(tmp_path)


def test_constant_step_and_unnumbered_sequences_are_read_in_order(tmp_path):
    video = open_video(write_sequence(tmp_path / "step_2", [8, 10, 12], "{}.png"))
    assert read_counter_values(video) == [10, 2, 4] and "frames 8 to 12 in steps of 2" in video.log_messages[0]
    assert read_counter_values(read_masks(write_sequence(tmp_path / "masks", range(7, 14)), video)) == [10, 2, 4]
    for number, name in enumerate(("a.png", "B.png")):
        write_sequence(tmp_path / "unnumbered", [number], name)
    assert read_counter_values(open_video(tmp_path / "unnumbered")) == [2, 3]


@pytest.mark.parametrize(
    ("numbers", "expected"), [(range(9, 17), [4, 5, 6]), (range(3), [2, 3, 4]), (range(4), [3, 4, 5])]
)
def test_masks_and_conditions_align_by_number_or_position(tmp_path, numbers, expected):
    video, directory = open_video(write_sequence(tmp_path / "in", range(11, 15)), start=1, rate=1), tmp_path / "masks"
    write_sequence(directory, numbers)
    assert read_counter_values(read_masks(directory, video)) == expected
    assert read_counter_values(read_conditions(directory, video)) == expected
    for mask in (read_masks(directory), open_video(directory)):
        frames = propagate(video, painter=lambda request: np.full_like(request.source, 255), mask=mask, gop_size=1)
        opacities = [
            (frame.image.mean() - gray) / (255 - gray) for frame, gray in zip(frames, (32, 40, 48), strict=True)
        ]
        assert [round(255 * opacity / 8) for opacity in opacities] == expected


def test_masks_offset_by_one_frame_raise(tmp_path):
    video = open_video(write_sequence(tmp_path / "in", range(1, 5)))
    with pytest.raises(ValueError, match=r"masks cover frames 0 to 3, .* 1 to 4; frame 4 is missing"):
        read_masks(write_sequence(tmp_path / "masks", range(4)), video)


@pytest.mark.parametrize("name", ["00004 (1)", "4 copy 2", "frame_0004_V2"])
def test_keyframe_with_copy_suffix_raises(tmp_path, name):
    for valid_name in ("sh010 (7)", "sh_010_v002.1001"):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{valid_name}.png")
    assert list(read_keyframes(tmp_path)) == [7, 1001]
    Image.new("RGB", (8, 8)).save(tmp_path / f"{name}.png")
    with pytest.raises(ValueError, match="ambiguous frame number, 4 or"):
        read_keyframes(tmp_path)
