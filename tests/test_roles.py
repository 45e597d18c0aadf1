import numpy as np
import pytest
from PIL import Image

from videocontrolnet.pictures import read_keyframes
from videocontrolnet.reading import open_video
from videocontrolnet.roles import encode_png_with_roles, write_exports
from videocontrolnet.writing import write_images

IMAGE = np.zeros((16, 16, 3), np.uint8)


def test_one_unmodified_file_provides_all_roles(tmp_path):
    write_images(tmp_path / "in", ((number, IMAGE) for number in range(11, 16)))
    write_exports(
        tmp_path / "keyframes", {11: ("key", 1), 13: ("repair", 2), 15: ("key", 3)}, lambda _: IMAGE, inputs=()
    )
    for name in ("00011.png", "00015.png"):
        Image.fromarray(IMAGE + 1).save(tmp_path / "keyframes" / name)
    roles = read_keyframes(tmp_path / "keyframes", open_video(tmp_path / "in")).roles
    assert roles == {0: ("key", 1), 2: ("repair", 2), 4: ("key", 3)}
    (tmp_path / "keyframes" / "00013.png").unlink()
    assert read_keyframes(tmp_path / "keyframes").roles == {}


def test_corrupt_roles_metadata_raises(tmp_path):
    (tmp_path / "0.png").write_bytes(encode_png_with_roles(IMAGE, {0: ("unknown", 0)}))
    with pytest.raises(ValueError, match=r"0\.png: the 'VideoControlNet roles' metadata is corrupt"):
        read_keyframes(tmp_path)
