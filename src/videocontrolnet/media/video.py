"""A trimmed video file or image sequence: frames with timestamps and frame numbers."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from .color import composite_over_black
from .containers import MediaMetadata
from .frame_sequence import FrameSequence, RangeReader, make_mask_reader
from .image_files import open_image, read_common_size, read_srgb
from .input_registry import INPUT_REGISTRY
from .numbering import format_frame_range
from .prefetch import map_in_threads, prefetch_items
from .timestamps import advance_timecode, trim_boundaries
from .video_file import VideoFile


class ImageSequence:
    """Image files at a constant frame rate, with the interface of `VideoFile`."""

    origin = Fraction(0)

    def __init__(self, paths: list[Path], numbers: range, rate: Fraction) -> None:
        self.paths, self.numbers, self.rate = paths, numbers, rate
        self.width, self.height = read_common_size(paths)
        self.boundaries = [index / rate for index in range(len(paths) + 1)]
        self.end = self.boundaries[-1]
        with open_image(paths[0]) as image:
            self.metadata = MediaMetadata(has_alpha_channel=image.has_transparency_data)

    def read_range(self, start: int, stop: int) -> Iterator[np.ndarray]:
        return map_in_threads(read_srgb, self.paths[start:stop])


class Video:
    """`source` trimmed from `start` to `end` seconds. Every iteration decodes again and yields uint8 RGB [H,W,3]."""

    def __init__(self, path: Path, source: VideoFile | ImageSequence, start: Fraction, end: Fraction | None) -> None:
        self.path, self.source = path, source
        self.width, self.height, self.has_audio = source.width, source.height, bool(source.metadata.audio_tracks)
        # If `start` lies after the video stream, the last frame is extended to the end of the audio.
        boundaries = source.boundaries if start < source.boundaries[-1] else [*source.boundaries[:-1], source.end]
        self.offset, boundaries = trim_boundaries(boundaries, start, boundaries[-1] if end is None else end)
        self.untrimmed_length = len(source.boundaries) - 1
        self.start = boundaries[0]  # seconds trimmed from the beginning
        self.times = tuple(time - self.start for time in boundaries[:-1])  # seconds
        self.duration = boundaries[-1] - self.start  # seconds, to the end of the last frame
        self.rate = len(self) / self.duration  # the mean, if the frame rate is variable
        self.origin = source.origin + self.start  # the first frame's time on the container's timeline
        self.audio_end = None if end is None else max(end, boundaries[-1]) - self.start  # None: not trimmed
        self.prores_profile = source.metadata.prores_profile
        self.is_sequence = path.is_dir()
        numbers = source.numbers[self.offset :] if isinstance(source, ImageSequence) else range(len(self))
        self.numbers = numbers[: len(self)]  # user-facing frame numbers, by index

    def __len__(self) -> int:
        return len(self.times)

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.frames()

    def frames(self, first: int = 0) -> Iterator[np.ndarray]:
        """Iterate from index `first`, without decoding most of the preceding frames."""
        if not 0 <= first <= len(self):
            raise ValueError(f"{self.path}: `first` must be in [0, {len(self)}], got {first}")
        frames = prefetch_items(map(composite_over_black, self.read_with_alpha(first, len(self))))
        return INPUT_REGISTRY.track_reads(frames, self.path)

    def read_with_alpha(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Iterate over indices [`start`, `stop`) as uint8 [H,W,3], or [H,W,4] if the source has an alpha channel."""
        return self.source.read_range(self.offset + start, self.offset + stop)

    def align_to_frame_numbers(self, video: "Video") -> FrameSequence:
        """Return these frames as the conditions of `video`."""
        conditions = self._make_sequence("conditions", lambda start, stop: islice(self.frames(start), stop - start), 0)
        return conditions.align_to_frame_numbers(video)

    def as_masks(self) -> FrameSequence:
        """Return these frames as uint8 [H,W] masks."""
        reader = make_mask_reader(self.source.paths if isinstance(self.source, ImageSequence) else self.source)
        return self._make_sequence("masks", reader, self.offset)

    def _make_sequence(self, label: str, reader: RangeReader, offset: int) -> FrameSequence:
        numbers = self.numbers if self.is_sequence else None
        return FrameSequence(self.path, label, reader, range(offset, offset + len(self)), numbers)

    def get_index(self, number: int, label: str) -> int:
        """Convert a frame number to an index. `label` names the option or file in the error message."""
        if number not in self.numbers:
            raise ValueError(f"{label} is for frame {number}, but {self.path} has {format_frame_range(self.numbers)}")
        return self.numbers.index(number)

    @cached_property
    def frame_durations(self) -> set[Fraction]:
        """The distinct frame durations, in seconds."""
        return {end - start for start, end in pairwise([*self.times, self.duration])}

    @cached_property
    def has_alpha(self) -> bool:
        """Whether the first, middle or last frame has a non-opaque pixel. Many files have an unused alpha channel."""
        if not self.source.metadata.has_alpha_channel:
            return False
        samples = (next(self.read_with_alpha(index, index + 1)) for index in sorted({0, len(self) // 2, len(self) - 1}))
        return any((frame[..., 3:] < 255).any() for frame in samples)

    @property
    def timecode(self) -> str | None:
        """The timecode of the first frame after trimming."""
        return advance_timecode(self.source.metadata.timecode, self.start, self.source.rate)

    @property
    def log_messages(self) -> tuple[str, ...]:
        """Log messages about how the input is interpreted."""
        if self.numbers.step == 1:
            return ()
        return (f"{self.path}: the directory contains only {format_frame_range(self.numbers)}; reading them in order.",)
