"""Detection of tracking loss: the mask vanishes or drifts off its object."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import cv2
import numpy as np

from ..components.footage.source_frames import SourceFrame

MIN_AREA_FRACTION = 0.1  # of the initial mask area
MAX_HISTOGRAM_DISTANCE = 0.42  # Bhattacharyya; a correctly tracked mask stays below 0.3 on the benchmark clips
HISTOGRAM_BIN_COUNT = 16
HISTOGRAM_SIGMA = 0.65  # blur in bins; without it, illumination changes move even skin tones to another bin
MIN_MISMATCH_COUNT = 3  # consecutive frames, so that a blink or a flash is ignored

# Takes the annotated frame and the other frames in tracking order. Yields one uint8 mask at output resolution per
# frame, starting with the annotated one.
type TrackFunction = Callable[[SourceFrame, Iterable[SourceFrame]], Iterator[np.ndarray]]


def track_with_loss_detection(
    track: TrackFunction,
    numbers: range,
    on_note: Callable[[str], object],
    annotated: SourceFrame,
    frames: Iterable[SourceFrame],
) -> Iterator[np.ndarray]:
    """Run `track`, compare its masks with the initial mask, and report the first tracking loss to `on_note`."""
    frame = annotated

    def iterate_frames() -> Iterator[SourceFrame]:  # unlike `itertools.tee`, retains only the current frame
        nonlocal frame
        for frame in frames:  # noqa: UP028
            yield frame

    masks = track(annotated, iterate_frames())
    initial_mask = next(masks)
    min_area = MIN_AREA_FRACTION * np.count_nonzero(initial_mask)
    histogram = _compute_histogram(annotated, initial_mask)
    yield initial_mask
    mismatches: list[int] = []  # frame indices
    for mask in masks:
        is_too_small = np.count_nonzero(mask) < min_area
        distance = cv2.compareHist(histogram, _compute_histogram(frame, mask), cv2.HISTCMP_BHATTACHARYYA)
        mismatches = [*mismatches, frame.index] if is_too_small or distance > MAX_HISTOGRAM_DISTANCE else []
        if is_too_small or len(mismatches) >= MIN_MISMATCH_COUNT:
            extent = f"from frame {numbers[mismatches[0]]} {'onward' if frame.index > annotated.index else 'backward'}"
            on_note(f"The mask may have lost its object {extent}: it is occluded, out of frame or changed in color.")
            yield from chain([mask], masks)
            return
        yield mask


def _compute_histogram(frame: SourceFrame, mask: np.ndarray) -> np.ndarray:
    mask = frame.to_processing_size(mask)
    counts = cv2.calcHist([frame.image], [0, 1, 2], mask, [HISTOGRAM_BIN_COUNT] * 3, [0, 256] * 3)
    indices = np.arange(HISTOGRAM_BIN_COUNT, dtype=np.float32)
    kernel = np.exp(-0.5 * ((indices[:, None] - indices) / HISTOGRAM_SIGMA) ** 2)
    for _ in range(3):  # three rotations restore the axis order
        counts = np.moveaxis(counts, 0, -1) @ kernel
    return counts.ravel()
