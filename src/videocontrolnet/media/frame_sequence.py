"""Per-frame masks and conditions that are read from files, and their alignment to a video's frames."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..components.ops.masks import MAX_LABEL, as_mask, find_max_label
from .image_files import load_oriented_image
from .input_registry import INPUT_REGISTRY
from .numbering import format_frame_range
from .prefetch import map_in_threads
from .video_file import VideoFile

RangeReader = Callable[[int, int], Iterator[np.ndarray]]  # (start, stop) -> the images with indices in [start, stop)


@dataclass(frozen=True)
class FrameSequence:
    """One image per frame. Every iteration reads the files again."""

    path: Path
    label: str  # plural noun for error messages
    read_range: RangeReader
    indices: range  # of the images to read
    numbers: range | None  # from the file names
    repeat_count: int = 1

    def __len__(self) -> int:
        return len(self.indices) * self.repeat_count

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.frames()

    def frames(self, first: int = 0) -> Iterator[np.ndarray]:
        if self.repeat_count > 1:
            image = next(self.read_range(self.indices[0], self.indices[0] + 1))
            return INPUT_REGISTRY.track_reads(repeat(image, self.repeat_count - first), self.path)
        indices = self.indices[first:]
        images = self.read_range(indices.start, indices[-1] + 1) if indices else ()
        return INPUT_REGISTRY.track_reads(islice(images, 0, None, indices.step), self.path)

    def align_to_frame_numbers(self, video: Any) -> Self:
        """Select the images for the frames of `video`: by number if both number ranges overlap, else by position."""
        numbers, required = self.numbers, video.numbers
        if len(self.indices) == 1:
            return replace(self, repeat_count=len(video))
        if numbers is not None and video.is_sequence and numbers[0] <= required[-1] and required[0] <= numbers[-1]:
            if missing := [number for number in required if number not in numbers]:
                raise ValueError(
                    f"{self.path}: the {self.label} cover {format_frame_range(numbers)}, "
                    f"but {video.path} has {format_frame_range(required)}; frame {missing[0]} is missing"
                )
            step = max(required.step // numbers.step, 1)
            selection = slice(numbers.index(required[0]), numbers.index(required[-1]) + 1, step)
            return replace(self, indices=self.indices[selection], numbers=numbers[selection])
        # The images may cover either the entire input or its trimmed range.
        if len(self) not in (len(video), video.untrimmed_length):
            detail = f" ({video.untrimmed_length} before trimming)" if len(video) < video.untrimmed_length else ""
            counts = f"there are {len(self)} {self.label}, but {video.path} has {len(video)} frames{detail}"
            raise ValueError(f"{self.path}: {counts}")
        start = 0 if len(self) == len(video) else video.offset
        return replace(self, indices=self.indices[start : start + len(video)], numbers=None)


def make_mask_reader(source: list[Path] | VideoFile) -> RangeReader:
    if isinstance(source, VideoFile):
        convert_frame = partial(as_mask, name=f"{source.path}: the mask", is_lossy=True)
        return lambda start, stop: map_in_threads(convert_frame, source.read_range(start, stop))
    read_file = partial(read_mask_file, max_label=find_max_label(map(load_oriented_image, source)))
    return lambda start, stop: map_in_threads(read_file, source[start:stop])


def read_mask_file(path: Path, max_label: int = MAX_LABEL) -> np.ndarray:
    mask = as_mask(load_oriented_image(path), f"{path}: the mask", max_label=max_label)
    return mask if mask.max() > 1 else np.zeros_like(mask)  # a second `as_mask` call would treat 1 as a label
