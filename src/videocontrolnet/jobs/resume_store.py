"""The finished frames of one video for one set of settings. A missing or corrupt file invalidates only its contents.

settings.json
segments/FIRST-LAST.zip           these frames, in the output's encoding
frames/N.png                      a finished frame that is not yet in a segment
checkpoints/N-CRC.safetensors     the engine's state after keyframe N
exports/N.png                     a frame for --export-keyframes
"""

import io
import re
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from ..components.storage.atomic_write import write_file
from ..components.storage.errors import wrap_write_errors
from ..media.formats import Encoding
from ..media.segments import read_segment_range, write_segment
from ..media.video import Video
from ..roles import encode_png_with_roles
from .checkpoints import pack_checkpoint, unpack_checkpoint

INDEX_PATTERN = "(0|[1-9][0-9]*)"
# By subdirectory. Other files, such as a sync client's "0 (1).png", are ignored.
FILE_NAME_PATTERNS = {
    "segments": rf"{INDEX_PATTERN}-{INDEX_PATTERN}\.zip",
    "frames": rf"{INDEX_PATTERN}\.png",
    "checkpoints": rf"{INDEX_PATTERN}-[0-9a-f]{{8}}\.safetensors",
    "exports": rf"{INDEX_PATTERN}\.png",
}
# Temporary files, file manager metadata and sync client duplicates. A duplicate PNG may be a user's edit, so it stays.
DISPOSABLE_PATH_PATTERN = (
    r"(.+/)?(\..+\.partial|\._.+|\.DS_Store|Thumbs\.db)|segments/[0-9]+-[0-9]+ .+\.zip"
    r"|checkpoints/[0-9]+-[0-9a-f]{8} .+\.safetensors|shots/[0-9]+( \([0-9]+\))?\.safetensors"
)


class ResumeStore:
    """Several processes may write to one store if they render different shots."""

    def __init__(self, path: Path) -> None:
        self.path, self.settings_path = path, path / "settings.json"

    def create_directories(self) -> None:
        with wrap_write_errors(self.path, any_cause=True):
            for kind in FILE_NAME_PATTERNS:
                (self.path / kind).mkdir(parents=True, exist_ok=True)

    def list_files(self, kind: str) -> dict[range, Path]:
        """Return the files in subdirectory `kind`, keyed by their frame range."""
        return {
            range(int(match[1]), int(match.groups()[-1]) + 1): path
            for path in self.path.glob(f"{kind}/*")
            if (match := re.fullmatch(FILE_NAME_PATTERNS[kind], path.name)) and path.is_file()
        }

    def list_indices(self, kind: str) -> set[int]:
        return {index for span in self.list_files(kind) for index in span}

    def list_finished_indices(self) -> set[int]:
        return self.list_indices("segments") | self.list_indices("frames")

    def delete_corrupt_files(self) -> bool:
        """Delete corrupt files, overlapping segments and temporary files. Return whether any was not temporary."""
        files = [(kind, span, path) for kind in FILE_NAME_PATTERNS for span, path in self.list_files(kind).items()]
        corrupt = {path for kind, span, path in files if not _is_valid_file(kind, span, path)}
        covered_stop = 0  # on a synced drive, a missing segment can reappear after its frames were rendered again
        for span, path in sorted(self.list_files("segments").items(), key=lambda item: (item[0].start, -len(item[0]))):
            if span.start < covered_stop:
                corrupt.add(path)
            elif path not in corrupt:
                covered_stop = span.stop
        corrupt_exports = {span[0] for kind, span, path in files if kind == "exports" and path in corrupt}
        for kind, span, path in files:
            if path in corrupt or (kind in ("segments", "frames") and not corrupt_exports.isdisjoint(span)):
                path.unlink()
        self._delete_frames(self.list_indices("segments"))
        for temporary_directory in list(self.path.glob("*/.*.partial")):
            shutil.rmtree(temporary_directory, ignore_errors=True)
        return bool(corrupt)

    def save_frame(self, index: int, image: np.ndarray) -> None:
        conversion = cv2.COLOR_RGB2BGR if image.shape[2] == 3 else cv2.COLOR_RGBA2BGRA
        png = cv2.imencode(".png", cv2.cvtColor(image, conversion))[1]  # twice as fast as Pillow's fastest setting
        write_file(self.path / "frames" / f"{index}.png", png.tobytes(), overwrite=True)

    def save_export(self, index: int, image: np.ndarray, role: Any) -> None:
        write_file(self.path / "exports" / f"{index}.png", encode_png_with_roles(image, {index: role}), overwrite=True)

    def load_image(self, kind: str, index: int) -> np.ndarray:
        with Image.open(self.path / kind / f"{index}.png") as image:
            return np.asarray(image)

    def save_segment(self, span: range, images: Mapping[int, np.ndarray], source: Video, encoding: Encoding) -> int:
        """Encode `span`, loading the frames that `images` lacks from frames/. Return the segment's size in bytes."""
        path = self.path / "segments" / f"{span[0]}-{span[-1]}.zip"
        frames = (images[index] if index in images else self.load_image("frames", index) for index in span)
        write_segment(path, frames, first=span[0], like=source, encoding=encoding)
        self._delete_frames(span)
        return path.stat().st_size

    def save_checkpoint(self, index: int, arrays: Mapping[str, np.ndarray]) -> Path:
        content = pack_checkpoint(arrays)
        path = self.path / "checkpoints" / _format_checkpoint_name(index, content)
        write_file(path, content, overwrite=True)
        return path

    def get_checkpoint_path(self, index: int) -> Path:
        return self.list_files("checkpoints")[range(index, index + 1)]

    def load_checkpoint(self, index: int) -> dict[str, np.ndarray]:
        return unpack_checkpoint(self.get_checkpoint_path(index).read_bytes())

    def delete_files(self) -> None:
        """Delete the store, except for unrecognized files and the directories that contain them."""
        store_files = {path for kind in FILE_NAME_PATTERNS for path in self.list_files(kind).values()}
        store_files.add(self.settings_path)
        for name in (*FILE_NAME_PATTERNS, "shots", "."):  # format 1 had shots/
            for path in list((self.path / name).glob("*")):
                if path.suffix == ".partial" and path.name[0] == ".":
                    shutil.rmtree(path, ignore_errors=True)
                if path in store_files or re.fullmatch(DISPOSABLE_PATH_PATTERN, path.relative_to(self.path).as_posix()):
                    with suppress(OSError):
                        path.unlink()
            with suppress(OSError):
                (self.path / name).rmdir()

    def _delete_frames(self, indices: Collection[int]) -> None:
        for span, path in self.list_files("frames").items():
            if span[0] in indices:
                path.unlink()


def group_consecutive_indices(indices: Iterable[int]) -> Iterator[range]:
    """Split ascending `indices` into contiguous ranges."""
    for _, pairs in groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0]):
        group = [index for _, index in pairs]
        yield range(group[0], group[-1] + 1)


def _format_checkpoint_name(index: int, content: bytes) -> str:
    return f"{index}-{zlib.crc32(content):08x}.safetensors"


def _is_valid_file(kind: str, span: range, path: Path) -> bool:
    if kind == "segments":
        return read_segment_range(path) == span
    with suppress(OSError, SyntaxError, ValueError):
        if kind == "checkpoints":
            return path.name == _format_checkpoint_name(span[0], path.read_bytes())
        with Image.open(io.BytesIO(path.read_bytes()), formats=["PNG"]) as image:
            image.verify()  # checks the CRC of every chunk
        return True
    return False
