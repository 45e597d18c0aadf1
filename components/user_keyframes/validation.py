"""Detecting shots without a keyframe before any frame is processed."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..footage.scene_detection import mark_shots
from ..footage.source_frames import is_single_image, read_frames
from .roles import UserKeyframes


def describe_shots_without_keyframe(
    shots: Iterable[range], keyframe_indices: Collection[int], edited_indices: Collection[int], numbers: Sequence[int]
) -> str | None:
    """Return an error message if a shot has edited frames but no keyframe. `numbers` maps indices to frame numbers."""
    ranges = ", ".join(
        f"{numbers[shot[0]]} to {numbers[shot[-1]]}"
        for shot in shots
        if any(index in shot for index in edited_indices) and not any(index in shot for index in keyframe_indices)
    )
    return f"each shot needs an opaque keyframe, and there is none in frames {ranges}" if ranges else None


def check_shots_have_keyframes(
    video: Any, mask: Any, keyframes: UserKeyframes, shot_numbers: Collection[int] | None, max_area: int
) -> None:
    """Run scene detection on `video`, unless that would exhaust it or `mask`."""
    if not _is_reiterable(video) or not (mask is None or is_single_image(mask) or _is_reiterable(mask)):
        return
    starts, edited_indices = [], []
    for frame in mark_shots(read_frames(video, mask, feather=0, max_area=max_area)):
        if frame.index == 0:
            keyframes.check_frame_shape(frame.full_shape)
        if frame.index == frame.shot.start:
            starts.append(frame.index)
        if frame.is_edited and (shot_numbers is None or frame.shot.number in shot_numbers):
            edited_indices.append(frame.index)
    shots, numbers = map(range, starts, [*starts[1:], len(video)]), getattr(video, "numbers", range(len(video)))
    if message := describe_shots_without_keyframe(shots, keyframes.references, edited_indices, numbers):
        raise ValueError(f"With no painter, {message}.")


def _is_reiterable(images: Any) -> bool:
    """A list, an array or an open file. `__len__` is not sufficient: a progress bar around an iterator has one."""
    return isinstance(images, Sequence) or hasattr(images, "ndim") or hasattr(images, "align_to_frame_numbers")
