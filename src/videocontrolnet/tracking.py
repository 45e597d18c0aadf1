"""Mask tracking within a shot by optical flow."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cv2
import numpy as np
import torch

from .components.flow.dis import DisEstimator
from .components.flow.estimator import FlowEstimator, get_flow_device
from .components.footage.source_frames import DEFAULT_MAX_AREA, SourceFrame
from .components.ops.images import match_size, resize_image, to_image, to_tensor
from .components.ops.masks import as_mask
from .masking.shots import check_frame_index, track_within_shot
from .masking.tracker import MaskTracker

TRACKING_AREA = 480 * 270  # pixels; the tracker's pixel constants are tuned for this resolution
MIN_OBJECT_AREA = 60 * 60  # a smaller object is tracked at a higher resolution, up to DEFAULT_MAX_AREA


def track_mask(
    video: Iterable[Any],
    mask: Any,
    *,
    frame: int = 0,
    flow: FlowEstimator | None = None,
    device: torch.device | str | None = None,
    on_note: Callable[[str], object] = warnings.warn,
) -> Iterator[np.ndarray]:
    """Lazily yield a uint8 [H,W] mask per frame of `video`: `mask` tracked within its shot, and empty elsewhere.

    Args:
        video: Frames in any form that `propagate` accepts. They are read once.
        mask: An image with the frames' aspect ratio, white on the object.
        frame: The index of the frame that `mask` was drawn on.
        flow: The optical flow estimator; DIS by default.
        device: The device for warping; by default, that of `flow`.
        on_note: Called with a message when the mask reaches a cut or tracking is lost.
    """
    check_frame_index(video, frame)
    initial_mask, estimator = _binarize_mask(as_mask(mask)), flow or DisEstimator()
    device = device or get_flow_device(estimator)
    if not initial_mask.any():
        raise ValueError("`mask` is empty: it has no pixel above 127.")

    @torch.no_grad()
    def track_frames(annotated: SourceFrame, sources: Iterable[SourceFrame]) -> Iterator[np.ndarray]:
        current_mask = _binarize_mask(match_size(initial_mask, annotated.full_shape, "The mask"))
        initial_probability = to_tensor(annotated.to_processing_size(current_mask), device)
        tracker = MaskTracker(to_tensor(annotated.image, device), initial_probability, estimator)
        yield current_mask.copy()
        for source in sources:
            if not source.is_flash:
                probability = to_image(tracker.track_frame(to_tensor(source.image, device)))[..., 0]
                current_mask = _binarize_mask(resize_image(probability, source.full_shape, cv2.INTER_CUBIC))
            yield current_mask.copy()

    area = MIN_OBJECT_AREA * initial_mask.size / np.count_nonzero(initial_mask)
    return track_within_shot(video, frame, track_frames, int(np.clip(area, TRACKING_AREA, DEFAULT_MAX_AREA)), on_note)


def _binarize_mask(mask: np.ndarray) -> np.ndarray:
    return (mask > 127) * np.uint8(255)
