"""How much of a shot the user's keyframes cover, and which additional keyframe would cover the most.

A pixel is covered if it can be tracked to a keyframe. A candidate's gain is the total length of its pixels' tracks
through uncovered frames, which one pass in each direction accumulates for all candidates at once.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..flow.field import FlowField
from ..footage.source_frames import SourceFrame
from ..ops.filters import downsample_map, resize_like
from ..ops.illumination import compute_prediction_error, estimate_illumination
from ..ops.warping import warp_backward
from ..propagation.motion import MotionEstimator
from ..propagation.painter import compute_edit_mask
from ..storage.spool import open_spool

COVERAGE_GRID_SIZE = 60  # cells along the longer side
MAX_TRACKED_ERROR = 0.006  # squared: at 20 of 255 levels, the flow has reached different content
GAIN_TIE_RATIO = 0.99  # candidates within this ratio of the best gain are tied
MIN_UNCOVERED_FRACTION = 0.005  # of a shot's pixels; less does not justify another keyframe


class ShotCoverage(NamedTuple):
    covered_fraction: float
    best_index: int | None  # None if coverage is complete
    gain: float  # the fraction that a keyframe at `best_index` would add


class CoarseFrame(NamedTuple):
    """Tensors are [1,C,h,w] on the coverage grid."""

    frame_index: int
    edit_mask: Tensor
    backward: FlowField | None  # into the previous frame
    forward: FlowField | None


def estimate_coverage(frames: Iterable[SourceFrame], painted: Collection[int], motion: MotionEstimator) -> ShotCoverage:
    """`frames` is one shot, and `painted` holds the indices of the user's keyframes."""
    with open_spool() as coarse_frames, open_spool() as forward_coverages, open_spool() as uncovered_maps:
        covered = None
        for frame in _iterate_coarse_frames(frames, motion):
            covered = _warp_visible(covered, frame.backward, frame.edit_mask)
            covered = covered.clamp(min=float(frame.frame_index in painted))
            coarse_frames.append(frame)
            forward_coverages.append(covered)
        covered = None
        for frame, forward_coverage in zip(reversed(coarse_frames), reversed(forward_coverages), strict=True):
            covered = _warp_visible(covered, frame.forward, frame.edit_mask)
            covered = covered.clamp(min=float(frame.frame_index in painted))
            uncovered_maps.append(frame.edit_mask * (1 - covered.maximum(forward_coverage)))
        before = _accumulate_uncovered(reversed(uncovered_maps), (frame.backward for frame in coarse_frames))
        after = _accumulate_uncovered(uncovered_maps, (frame.forward for frame in reversed(coarse_frames)))[::-1]
        uncovered_areas = np.array([float(uncovered.mean()) for uncovered in reversed(uncovered_maps)])
        total_area = max(sum(float(frame.edit_mask.mean()) for frame in coarse_frames), 1e-6)
        gains = (np.add(before, after) - uncovered_areas) / total_area
        uncovered_fraction = min(1.0, float(uncovered_areas.sum() / total_area))
        if uncovered_fraction < MIN_UNCOVERED_FRACTION:
            return ShotCoverage(1 - uncovered_fraction, None, 0.0)
        tied = np.flatnonzero(gains >= GAIN_TIE_RATIO * gains.max())
        best = tied[len(tied) // 2]  # the median has the shortest propagation distance
        gain = min(uncovered_fraction, float(gains[best]))
        return ShotCoverage(1 - uncovered_fraction, coarse_frames[best].frame_index, gain)


def _accumulate_uncovered(uncovered_maps: Iterable[Tensor], fields: Iterable[FlowField | None]) -> Sequence[float]:
    """For each frame, the uncovered area summed along its pixels' tracks through it and the preceding frames."""
    track_lengths, totals = None, []
    for uncovered, field in zip(uncovered_maps, fields, strict=True):
        # A covered pixel ends a track, since the rest of that track is covered too.
        track_lengths = uncovered + _warp_visible(track_lengths, field, uncovered) * (uncovered > 0)
        totals.append(float(track_lengths.mean()))
    return totals


def _warp_visible(maps: Tensor | None, field: FlowField | None, like: Tensor) -> Tensor:
    if maps is None or field is None:
        return torch.zeros_like(like)
    return warp_backward(maps, field.flow) * field.visibility


def _iterate_coarse_frames(frames: Iterable[SourceFrame], motion: MotionEstimator) -> Iterator[CoarseFrame]:
    previous, coarse_frame = None, None
    for frame in (frame for frame in frames if not frame.is_flash):
        source, coarse_backward = motion.get_flow_inputs(frame), None
        cell_size = max(1, max(source.shape[-2:]) // COVERAGE_GRID_SIZE)
        if previous is not None and coarse_frame is not None:
            (backward, forward), reference = motion.estimate_pair(frame, previous), motion.get_flow_inputs(previous)
            coarse_backward = _coarsen_field(backward, source, reference, cell_size)
            yield coarse_frame._replace(forward=_coarsen_field(forward, reference, source, cell_size))
        edit_mask = downsample_map(resize_like(compute_edit_mask(frame, motion.get_pixels(frame)), source), cell_size)
        previous, coarse_frame = frame, CoarseFrame(frame.index, edit_mask.cpu(), coarse_backward, None)
    assert coarse_frame is not None
    yield coarse_frame


def _coarsen_field(field: FlowField, source: Tensor, reference: Tensor, cell_size: int) -> FlowField:
    warped = warp_backward(reference, field.flow)
    error = compute_prediction_error(source, estimate_illumination(source, warped, field.visibility)(warped))
    is_tracked = (field.visibility > 0.5) & (error < MAX_TRACKED_ERROR)
    flow, visibility = (downsample_map(maps, cell_size).cpu() for maps in (field.flow, is_tracked.float()))
    return FlowField(flow / cell_size, visibility)
