"""Scene detection: splitting the source into shots.

A cut is a discontinuity that motion compensation cannot explain, that exceeds the neighboring ones (unlike a whip
pan), and after which the previous content does not return (unlike a flash).
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, takewhile
from typing import NamedTuple

import cv2
import numpy as np

from ..flow.dis import compute_dis_flow
from ..ops.images import scale_to_area
from .source_frames import Shot, SourceFrame

CUT_RADIUS = 3  # frames compared on each side, and the detector's delay. A shorter discontinuity is a flash
CUT_DISTANCE = 0.25  # consecutive frames are well below this within a shot, and well above it across a cut
CUT_PROMINENCE = 2.0  # the minimum ratio of a cut's distance to the neighboring distances
FLASH_GAIN = 1.2  # auto-exposure changes less between consecutive frames
MAX_FLASH_FRAMES = 12  # lightning and explosions decay within half a second
OVEREXPOSED_CONTRAST_RATIO = 0.4  # below this ratio, a flash may have clipped all features
BLANK_LEVEL = 0.06  # in [0, 1]: a uniform frame this close to black or white is the end of a fade
THUMBNAIL_AREA = 128 * 72  # small enough that fast motion is within the flow's search range
THUMBNAIL_NOISE = 0.01  # regularizes the correlation, so that two blank frames match


class FrameThumbnail(NamedTuple):
    frame: SourceFrame
    image: np.ndarray  # float32 [h,w,3] in [0, 1]
    distance: float  # from the previous frame


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    shape = scale_to_area(image.shape, min(THUMBNAIL_AREA, image.shape[0] * image.shape[1]))
    return cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA) / np.float32(255)


def align_thumbnail(target: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `reference` warped onto `target`, regardless of exposure, and the bool [h,w] mask of their overlap."""
    normalized = ((image - image.mean()) / (6 * image.std() + THUMBNAIL_NOISE) + 0.5 for image in (target, reference))
    grays = (255 * cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in normalized)
    levels = (gray.round().clip(0, 255).astype(np.uint8) for gray in grays)
    flow, (height, width) = compute_dis_flow(*levels, finest_scale=1, patch_stride=4), target.shape[:2]
    x = flow[..., 0] + np.arange(width, dtype=np.float32)
    y = flow[..., 1] + np.arange(height, dtype=np.float32)[:, None]
    is_inside = (x > -0.5) & (x < width - 0.5) & (y > -0.5) & (y < height - 0.5)
    return cv2.remap(reference, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), is_inside


def _compute_thumbnail_distance(target: np.ndarray, reference: np.ndarray) -> float:
    """One minus the correlation after alignment: 0 if only motion and exposure differ."""
    warped, overlap = align_thumbnail(target, reference)
    if overlap.mean() < 0.25:
        return 1.0
    pair = np.stack([target, warped]).transpose(0, 3, 1, 2).reshape(2, 3, -1).compress(overlap.ravel(), axis=2)
    first, second = pair - pair.mean(axis=2, keepdims=True)
    noise = THUMBNAIL_NOISE**2
    energy = (np.square(first).mean() + noise) * (np.square(second).mean() + noise)
    return float(1 - ((first * second).mean() + noise) / np.sqrt(energy))


def _is_discontinuity(before: list[FrameThumbnail], after: list[FrameThumbnail]) -> bool:
    """Whether the distance of `after[0]` is large, and is not one of three or more consecutive large ones."""
    distance = after[0].distance

    def count_large_distances(thumbnails: list[FrameThumbnail]) -> int:
        return len(list(takewhile(lambda thumbnail: thumbnail.distance > distance / CUT_PROMINENCE, thumbnails)))

    return distance > CUT_DISTANCE and count_large_distances(before[::-1]) + count_large_distances(after) < 3


def _is_blank(thumbnail: FrameThumbnail) -> bool:
    level = float(thumbnail.image.mean())
    return min(level, 1 - level) < BLANK_LEVEL and float(thumbnail.image.std()) < 2 * THUMBNAIL_NOISE


def _is_brightness_step(first: FrameThumbnail, second: FrameThumbnail) -> bool:
    darker, lighter = sorted(float(thumbnail.image.mean()) for thumbnail in (first, second))
    return lighter > FLASH_GAIN * darker + THUMBNAIL_NOISE


def _find_flash_end(last: FrameThumbnail, following: Iterable[FrameThumbnail]) -> int | None:
    """The index of the frame that continues `last`: at the same brightness if there is one, else at any."""
    first_match = None
    for count, later in enumerate(islice(following, MAX_FLASH_FRAMES + 1), 1):
        if _compute_thumbnail_distance(later.image, last.image) < CUT_DISTANCE:
            if not _is_brightness_step(last, later):
                return later.frame.index
            first_match = first_match or later.frame.index
        elif count >= CUT_RADIUS and later.image.std() >= OVEREXPOSED_CONTRAST_RATIO * last.image.std():
            break
    return first_match


def _peek_thumbnails(lookahead: deque[FrameThumbnail], unread: Iterator[FrameThumbnail]) -> Iterator[FrameThumbnail]:
    """Yield `lookahead` and then `unread`, appending to `lookahead` whatever is read."""
    yield from list(lookahead)
    for thumbnail in unread:
        lookahead.append(thumbnail)
        yield thumbnail


def _iterate_thumbnails(frames: Iterable[SourceFrame]) -> Iterator[FrameThumbnail]:
    previous = None
    for frame in frames:
        image = make_thumbnail(frame.image)
        yield FrameThumbnail(frame, image, 0.0 if previous is None else _compute_thumbnail_distance(image, previous))
        previous = image


def mark_shots(frames: Iterable[SourceFrame]) -> Iterator[SourceFrame]:
    """Set each frame's `shot`, `ends_shot` and `is_flash`, reading CUT_RADIUS frames ahead, or past a flash."""
    thumbnails = _iterate_thumbnails(frames)
    history: deque[FrameThumbnail] = deque(maxlen=CUT_RADIUS)
    lookahead = deque([next(thumbnails)])
    shot, flash_indices, has_content = lookahead[0].frame.shot, range(0), False
    while lookahead:
        history.append(current := lookahead.popleft())
        after = list(islice(_peek_thumbnails(lookahead, thumbnails), CUT_RADIUS))
        frame, ends_shot = current.frame, not after
        is_flash, has_content = frame.index in flash_indices, has_content or not _is_blank(current)
        if after and not is_flash:
            is_discontinuous = _is_discontinuity(list(history), after)
            if is_discontinuous or _is_brightness_step(current, after[0]):
                flash_end = _find_flash_end(current, _peek_thumbnails(lookahead, thumbnails))
                flash_indices = range(frame.index + 1, flash_end or 0)
                # Blank frames belong to the previous shot, or to the first shot if they start the video.
                ends_shot = is_discontinuous and flash_end is None and has_content and not _is_blank(after[0])
        yield replace(frame, shot=shot, ends_shot=ends_shot, is_flash=is_flash)
        if ends_shot and after:
            shot = Shot(shot.number + 1, frame.index + 1, after[0].frame.image)
