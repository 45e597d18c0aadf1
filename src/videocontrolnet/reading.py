"""Opening a video file, a GIF, an image or a directory of frames."""

import math
from fractions import Fraction
from pathlib import Path

from .media.image_files import is_single_image_file
from .media.numbering import list_sequence
from .media.timestamps import parse_frame_rate, to_fraction
from .media.video import ImageSequence, Video
from .media.video_file import VideoFile


def open_video(
    path: str | Path,
    *,
    start: float | Fraction | None = None,
    end: float | Fraction | None = None,
    rate: float | Fraction = 24,
) -> Video:
    """Validate and index a video, trimmed from `start` to `end` seconds.

    `rate` is the frame rate of images; a video file stores its frame rate. Invalid input raises a ValueError or an
    OSError with a single-line message.
    """
    path = Path(path)
    for name, seconds in (("start", start), ("end", end)):
        if seconds is not None and not 0 <= seconds < math.inf:
            raise ValueError(f"{path}: `{name}` must be a finite number of seconds >= 0, got {seconds}")
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or directory")

    source: VideoFile | ImageSequence
    if path.is_dir():
        source = ImageSequence(*list_sequence(path), parse_frame_rate(rate))
    elif not path.is_file():
        raise ValueError(f"{path}: a pipe or device is not seekable; save the video to a regular file")
    elif is_single_image_file(path):
        source = ImageSequence([path], range(1), parse_frame_rate(rate))
    else:
        source = VideoFile(path)

    start_time, end_time = to_fraction(start or 0), None if end is None else to_fraction(end)
    if start_time >= (source.end if end_time is None else min(source.end, end_time)):
        interval = f"{float(start or 0):g} s to " + ("the end" if end is None else f"{float(end):g} s")
        raise ValueError(f"{path}: no frames from {interval}; the duration is {float(source.end):g} s")
    return Video(path, source, start_time, end_time)
