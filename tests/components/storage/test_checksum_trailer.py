import shutil

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tests.support.paths import DATA
from videocontrolnet.components.storage.atomic_write import open_atomic_file, write_file
from videocontrolnet.components.storage.checksum_trailer import (
    HASHED_END_BYTES,
    TRAILER_CHECKSUM_DIGITS,
    TRAILER_FORMATS,
    TRAILER_TEXT_PREFIX,
    has_valid_trailer,
    read_trailer_purpose,
)

RELEASED_OUTPUTS = DATA / "version_2" / "outputs"  # written by 0.2.0 from synthetic frames
RELEASED_PURPOSES = {
    **dict.fromkeys(("00000.png", "a.gif", "a.json", "a.md", "a.mp4", "a.webm"), "result"),
    **{"00001.png": "key frame", "00002.png": "debug sheet", "00003.png": "input frame"},
}


@pytest.mark.parametrize(("name", "purpose"), RELEASED_PURPOSES.items())
def test_released_output_is_recognized_and_replaceable(tmp_path, name, purpose):
    path = shutil.copy(RELEASED_OUTPUTS / name, tmp_path)
    assert read_trailer_purpose(path) == purpose
    write_file(path, "replacement")
    assert (tmp_path / name).read_bytes().startswith(b"replacement")


@pytest.mark.parametrize(("name", "purpose"), RELEASED_PURPOSES.items())
def test_written_trailer_equals_released_trailer(tmp_path, name, purpose):
    path, expected = tmp_path / name, (RELEASED_OUTPUTS / name).read_bytes()
    terminator, encode_trailer = TRAILER_FORMATS[path.suffix]
    placeholder = TRAILER_TEXT_PREFIX + b"0" * TRAILER_CHECKSUM_DIGITS
    with open_atomic_file(path, purpose=purpose) as temporary_path:
        temporary_path.write_bytes(expected[: -len(encode_trailer(placeholder))] + terminator)
        assert not has_valid_trailer(temporary_path)
    assert path.read_bytes() == expected


def test_edited_png_with_preserved_metadata_is_invalid(tmp_path):
    with open_atomic_file(tmp_path / "a.png") as temporary_path:
        Image.new("RGB", (8, 8)).save(temporary_path)
    assert has_valid_trailer(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        metadata = PngInfo()
        metadata.add_text("Software", image.text["Software"])
        image.putpixel((1, 1), (1, 0, 0))
    image.save(tmp_path / "a.png", pnginfo=metadata)
    assert not has_valid_trailer(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("offset", "replacement", "is_detected"),
    [
        (HASHED_END_BYTES - 1, b"x", True),
        (2 * HASHED_END_BYTES, b"x", True),
        (HASHED_END_BYTES, b"xx", True),
        (HASHED_END_BYTES, b"x", False),
    ],
)
def test_checksum_covers_only_length_and_both_ends(tmp_path, offset, replacement, is_detected):
    path = tmp_path / "a.mp4"
    write_file(path, bytes(3 * HASHED_END_BYTES))
    content = path.read_bytes()
    path.write_bytes(content[:offset] + replacement + content[offset + 1 :])
    assert has_valid_trailer(path) != is_detected
