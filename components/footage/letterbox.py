"""Letterbox and pillarbox detection. The bars, and any captions on them, are excluded from the edit."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import cv2
import numpy as np

from ..ops.images import resize_image
from .source_frames import SourceFrame

BLACK_LEVEL = 20  # of 255: above compression noise, and above limited-range black that was read as full range
MAX_CAPTION_FRACTION = 0.6  # of the pixels in one line of a bar
# The non-black fractions of the lines on either side of a bar's edge. Scene content rarely has so straight an edge.
MAX_BAR_LINE_FRACTION, MIN_CONTENT_LINE_FRACTION = 0.02, 0.5
BAR_EDGE_WIDTH = 3  # lines over which scaling and compression blur that edge
SAMPLES_PER_LINE = 256


def exclude_letterbox(
    frames: Iterable[SourceFrame], keyframes: Mapping[int, np.ndarray], *, every_shot_has_keyframe: bool
) -> Iterator[SourceFrame]:
    """Remove the bars from each frame's `edit_mask`, unless one of the user's `keyframes` in its shot covers them."""
    keyframe_indices, cache_key, content_mask = sorted(keyframes), None, None
    for frame in frames:
        assert frame.original is not None
        if frame.index == frame.shot.start:
            bars, allows_new_bars = [(0, 0), (0, 0)], True
        lines = [_sample_lines(frame.original, axis) for axis in (0, 1)]
        # After a bright frame without bars, an apparent bar is a dark background that has already been generated.
        bars = [
            _measure_bars(_compute_nonblack_fractions(gray), known) if allows_new_bars or any(known) else known
            for gray, known in zip(lines, bars, strict=True)
        ]
        allows_new_bars = allows_new_bars and np.quantile(lines[0], 0.9) < 3 * BLACK_LEVEL
        candidates = [index for index in keyframe_indices if index >= frame.shot.start]
        latest = [index for index in candidates if index <= frame.index][-1:]
        nearest = latest or (candidates[:1] if every_shot_has_keyframe else [])
        if cache_key != (bars, nearest):
            cache_key = bars, nearest
            content_mask = _make_content_mask(bars, frame.original, [keyframes[index] for index in nearest])
        if content_mask is not None and frame.index not in keyframes:
            edit_mask = content_mask if frame.edit_mask is None else np.minimum(content_mask, frame.edit_mask)
            frame = replace(frame, edit_mask=edit_mask)
        yield replace(frame, original=None) if frame.edit_mask is None else frame


def _sample_lines(image: np.ndarray, axis: int) -> np.ndarray:
    """Subsampled gray levels of each row (axis 0) or column (axis 1)."""
    lines = image.swapaxes(0, axis)
    return cv2.cvtColor(lines[:, :: max(1, lines.shape[1] // SAMPLES_PER_LINE)], cv2.COLOR_RGB2GRAY)


def _compute_nonblack_fractions(lines: np.ndarray) -> np.ndarray:
    """One fraction per line. The threshold adapts, since in a fade the content may be below BLACK_LEVEL."""
    border, content = float(np.median(lines[[0, -1]])), float(np.quantile(lines, 0.75))
    return (lines > min(BLACK_LEVEL, border + (content - border) / 3 + 1)).mean(axis=1)


def _measure_bars(fractions: np.ndarray, known: tuple[int, int]) -> tuple[int, int]:
    """The bar widths at both ends of an axis. An edge hidden in a dark scene is taken from the other or `known`."""
    halves = fractions[: len(fractions) // 2], fractions[::-1][: len(fractions) // 2]
    edges = [min(filter(None, pair), default=0) for pair in zip(map(_find_bar_edge, halves), known, strict=True)]
    first, last = (edge or max(edges) for edge in edges)
    # Bright pixels count as captions only in a symmetric pair of bars. Otherwise they may be objects in a night sky.
    allows_captions = (first, last) == known or (all(edges) and abs(first - last) <= BAR_EDGE_WIDTH)
    bar_lines = np.concatenate([halves[0][:first], halves[1][: max(0, last - 1)]])
    limit = MAX_CAPTION_FRACTION if allows_captions else MAX_BAR_LINE_FRACTION
    return (first, last) if (bar_lines < limit).all() else (0, 0)


def _find_bar_edge(fractions: np.ndarray) -> int:
    """The number of lines before a sharp step from black to content, or 0."""
    is_bar = (fractions < MAX_BAR_LINE_FRACTION) & (np.maximum.accumulate(fractions) < MAX_CAPTION_FRACTION)
    width = int(np.flatnonzero(is_bar)[-1]) + 1 if is_bar.any() else 0
    return width if (fractions[width : width + BAR_EDGE_WIDTH] > MIN_CONTENT_LINE_FRACTION).any() else 0


def _make_content_mask(
    bars: list[tuple[int, int]], image: np.ndarray, keyframes: Iterable[np.ndarray]
) -> np.ndarray | None:
    """uint8 [H,W], 255 between the bars. None if there are no bars, or one of `keyframes` covers them."""
    (top, bottom), (left, right), (height, width) = *bars, image.shape[:2]
    mask = np.zeros((height, width), np.uint8)
    mask[top : height - bottom, left : width - right] = 255
    changes = (cv2.subtract(resize_image(keyframe, image.shape), image)[mask == 0].max(1) for keyframe in keyframes)
    is_unused = mask.all() or any((change > BLACK_LEVEL).mean() > MAX_BAR_LINE_FRACTION for change in changes)
    return None if is_unused else mask
