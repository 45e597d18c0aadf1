"""Runs a tracker backward and forward through a shot, from the annotated frame."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from numbers import Integral
from typing import Any

import cv2
import numpy as np

from ..components.footage.scene_detection import mark_shots
from ..components.footage.source_frames import SourceFrame, check_video, read_frames
from ..components.storage.spool import open_spool
from .loss_detection import TrackFunction, track_with_loss_detection


def check_frame_index(video: Iterable[Any], frame: int) -> None:
    check_video(video)
    if not isinstance(frame, Integral) or frame < 0:
        raise ValueError(f"`frame` must be a non-negative integer, got {frame!r}.")
    if isinstance(video, Sized) and frame >= len(video):
        raise _make_range_error(frame, len(video))


def _make_range_error(frame: int, frame_count: int) -> ValueError:
    return ValueError(f"`frame` must be less than the video's frame count ({frame_count}), got {frame}.")


def track_within_shot(
    video: Iterable[Any], index: int, track: TrackFunction, max_area: int, on_note: Callable[[str], object]
) -> Iterator[np.ndarray]:
    """Yield one mask per frame of `video`. Masks outside the shot that contains frame `index` are empty."""
    numbers = getattr(video, "numbers", range(sys.maxsize))
    track = partial(track_with_loss_detection, track, numbers, on_note)
    frames = mark_shots(read_frames(video, None, feather=0, max_area=max_area))
    # Frames before the annotated one are spooled to disk, so memory use is independent of the shot length.
    with open_spool() as preceding_frames, open_spool() as preceding_masks:
        for annotated in frames:
            if annotated.index == index:
                break
            preceding_frames.append((annotated.index, _encode_png(annotated.image), annotated.is_flash))
            if annotated.ends_shot:
                preceding_frames.clear()
        else:
            raise _make_range_error(index, annotated.index + 1)
        shot = annotated.shot
        if preceding_frames:
            reversed_frames = (
                SourceFrame(frame_index, _decode_png(png), annotated.full_shape, shot, is_flash=is_flash)
                for frame_index, png, is_flash in reversed(preceding_frames)
            )
            for mask in itertools.islice(track(annotated, reversed_frames), 1, None):
                preceding_masks.append(_encode_png(mask))
        if shot.start and (not preceding_masks or mask.any()):
            on_note(f"The mask begins at the cut before frame {numbers[shot.start]}; it is empty in earlier shots.")
        yield from (np.zeros(annotated.full_shape[:2], np.uint8) for _ in range(shot.start))
        yield from map(_decode_png, reversed(preceding_masks))
    for mask in track(annotated, () if annotated.ends_shot else _iterate_until_cut(frames)):
        index, has_object = index + 1, mask.any()
        yield mask
    remaining = range(index, len(video)) if isinstance(video, Sized) else frames  # only the count is used
    for offset, _ in enumerate(remaining):
        if not offset and has_object:
            on_note(f"The mask ends at the cut before frame {numbers[index]}; it is empty in later shots.")
        yield np.zeros(annotated.full_shape[:2], np.uint8)


def _iterate_until_cut(frames: Iterator[SourceFrame]) -> Iterator[SourceFrame]:
    for frame in frames:
        yield frame
        if frame.ends_shot:
            return


def _encode_png(image: np.ndarray) -> np.ndarray:
    return cv2.imencode(".png", image)[1]


def _decode_png(png: np.ndarray) -> np.ndarray:
    return np.asarray(cv2.imdecode(png, cv2.IMREAD_UNCHANGED))
