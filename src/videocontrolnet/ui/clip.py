"""A session's input clip and its user keyframes."""

import filecmp
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from ..components.storage.atomic_write import open_atomic_file
from ..job import Job
from ..jobs.inputs import open_inputs
from ..media.image_files import read_srgb
from ..media.numbering import list_numbered_images
from ..reading import open_video
from ..sample import FRAME_RATE, make_sample_clip
from ..writing import write_video

THUMBNAIL_SIZE = 960, 960
get_sample_frames = cache(make_sample_clip)  # rendering takes seconds


class Clip:
    """The video at `path`. A browser-compatible proxy and a first-frame thumbnail are written to `directory`."""

    def __init__(self, directory: Path, path: Path, on_progress: Callable[[int, int], None]) -> None:
        self.directory, self.path, self.video = directory, path, open_video(path)
        self.proxy_path, self.thumbnail_path = directory / "input.mp4", directory / "first.jpg"
        write_video(self.proxy_path, self._iterate_thumbnails(on_progress), like=self.video)
        save_thumbnail(self.thumbnail_path, next(iter(self.video)))
        self.user_keyframes: dict[int, Path] = {}  # by frame number

    def add_user_keyframes(self, directory: Path, generated: Mapping[int, Path]) -> None:
        """Add the images in `directory`, or none if any is invalid.

        Files identical to those in `generated` are skipped, so that a new prompt still regenerates those frames.
        """
        open_inputs(Job(self.path, directory / "unused", template=None, keyframes=directory)).check_aspect_ratios()
        self.user_keyframes = self.user_keyframes | {
            number: _convert_to_png(path)
            for number, path in list_numbered_images(directory).items()
            if not (number in generated and filecmp.cmp(path, generated[number], shallow=False))
        }

    def select_user_keyframes(self, end: float | None) -> dict[int, Path]:
        """Return the user keyframes within the first `end` seconds."""
        if end is None or not self.user_keyframes:
            return self.user_keyframes
        numbers = open_inputs(Job(self.path, self.directory / "unused", prompt="", end=end)).video.numbers
        return {number: path for number, path in self.user_keyframes.items() if number in numbers}

    def _iterate_thumbnails(self, on_progress: Callable[[int, int], None]) -> Iterator[np.ndarray]:
        for index, frame in enumerate(self.video):
            on_progress(index, len(self.video))
            yield np.asarray(_make_thumbnail(frame))


def save_sample(directory: Path) -> Path:
    write_video(path := directory / "sample.mp4", get_sample_frames(), rate=FRAME_RATE)
    return path


def save_thumbnail(path: Path, frame: np.ndarray) -> None:
    with open_atomic_file(path, overwrite=True) as temporary_path:
        _make_thumbnail(frame).save(temporary_path, quality=90)


def _convert_to_png(path: Path) -> Path:
    """Browsers support fewer image formats than `read_srgb`."""
    if path.suffix.lower() == ".png":
        return path
    with open_atomic_file(path.with_suffix(".png")) as temporary_path:
        Image.fromarray(read_srgb(path)).save(temporary_path)
    return path.with_suffix(".png")


def _make_thumbnail(frame: np.ndarray) -> Image.Image:
    """Downsample a uint8 [H,W,3] frame to fit THUMBNAIL_SIZE."""
    image = Image.fromarray(frame)
    image.thumbnail(THUMBNAIL_SIZE)
    return image
