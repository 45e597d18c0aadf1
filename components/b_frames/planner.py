"""Planning hierarchical B-frames: their references, fusion weights and repairs.

The middle frame of a GoP is finished first, then the middles of both halves, and so on. Each frame is predicted from
both keyframes, and from the repaired pixels of its two nearest finished frames. All of this is decided on the source
alone and at the flow resolution, so tensors here are [B,C,h,w]. A *position* counts from the previous keyframe.
"""

from collections.abc import Iterator, Sequence
from itertools import batched, islice, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..flow.field import FlowField
from ..footage.source_frames import SourceFrame
from ..ops.filters import feather_mask, resize_like
from ..ops.illumination import ColorTransform
from ..ops.warping import warp_backward
from ..propagation.error_model import PredictionErrors, compute_error_saliency, measure_prediction_errors
from ..propagation.fusion import FusionWeighting, compute_fusion_error
from ..propagation.motion import TRACKING_BATCH_AREA, MotionEstimator
from ..propagation.painter import compute_edit_mask
from ..propagation.planning import Gop
from ..propagation.repair_regions import RepairRegion, find_repair_regions, rasterize_regions
from ..propagation.warped_frame import WarpedFrame
from .budget import RepairBudget

B_FRAME_BATCH_AREA = 3_200_000  # pixels at the processing resolution, which bounds the memory: six frames of 960×540
MIN_REPAIRED_WEIGHT = 1e-4  # of a B-frame reference outside its repairs, where it only resamples the keyframes again


class FinishedSource(NamedTuple):
    """The planner's model of a finished frame."""

    repaired: Tensor | None  # the fraction of each pixel that comes from repairs; None for a keyframe
    warped_source: Tensor
    visibility: Tensor


class ReferenceWarp(NamedTuple):
    """The predictions from one reference for some `rows` of a batch."""

    position: int
    rows: list[int]
    flow: Tensor
    change: ColorTransform  # of the illumination since the reference
    error: Tensor  # from `compute_fusion_error`
    weight: Tensor


class BFrameBatch(NamedTuple):
    """Frames of one level, which do not depend on each other."""

    positions: list[int]
    warps: list[ReferenceWarp]  # from the previous keyframe, from the next keyframe, and then from B-frames
    shape_saliency: Tensor  # of the fused prediction; above 1, it shows the wrong content
    error_regions: list[list[RepairRegion]]  # by row
    repairs: list[list[RepairRegion]]  # those of them that the cap allows


class BFramePlanner:
    def __init__(
        self, previous: SourceFrame, gop: Gop, motion: MotionEstimator, fusion: FusionWeighting, min_repair_cost: float
    ) -> None:
        self._motion, self._fusion, self._min_repair_cost = motion, fusion, min_repair_cost
        self._frames = [previous, *(tracked.frame for tracked in gop.b_frames), gop.keyframe]
        self._last = last = len(self._frames) - 1
        # By the positions of a frame and of its reference.
        self._fields = {(position, 0): tracked.field for position, tracked in enumerate(gop.b_frames, 1)}
        batches = motion.track_batches(gop.keyframe, self._frames[-2:0:-1])
        backward = (field for _, fields in batches for field in fields.split_batch())
        self._fields |= {(last - distance, last): field for distance, field in enumerate(backward, 1)}

    def plan_batches(self, keyframes: Sequence[WarpedFrame]) -> list[BFrameBatch]:
        """`keyframes` are the previous and the next keyframe, at the processing resolution."""
        finished = {
            position: FinishedSource(None, *map(self._motion.to_flow_resolution, keyframe[1:]))
            for position, keyframe in zip((0, self._last), keyframes, strict=True)
        }
        cap = self._motion.preset.repair
        budget = RepairBudget(None if cap is None else cap * self._last, self._min_repair_cost)
        batches = list(self._plan_levels(dict(finished), budget))
        # Skipping a repair changes the predictions of later levels, so those are planned again.
        return list(self._plan_levels(finished, budget)) if budget.reserve_for_worst() else batches

    def _plan_levels(self, finished: dict[int, FinishedSource], budget: RepairBudget) -> Iterator[BFrameBatch]:
        batch_size = max(1, B_FRAME_BATCH_AREA // self._frames[0].image[..., 0].size)
        for level in self._iterate_levels():
            for intervals in batched(level, batch_size, strict=False):
                yield self._plan_batch(intervals, finished, budget)

    def _iterate_levels(self) -> Iterator[list[tuple[int, int, int]]]:
        """Yield the positions (previous, current, next) of each level's frames. Flashes are last, and no references."""
        inner = (position for position in range(1, self._last) if not self._frames[position].is_flash)
        positions = [0, *inner, self._last]
        bounds = [0, len(positions) - 1]
        while level := [(first, (first + last) // 2, last) for first, last in pairwise(bounds) if last - first > 1]:
            yield [(positions[first], positions[middle], positions[last]) for first, middle, last in level]
            bounds = sorted([*bounds, *(middle for _, middle, _ in level)])
        yield [(first, flash, last) for first, last in pairwise(positions) for flash in range(first + 1, last)]

    def _plan_batch(
        self, intervals: Sequence[tuple[int, int, int]], finished: dict[int, FinishedSource], budget: RepairBudget
    ) -> BFrameBatch:
        """Adds to `finished` the frames that contain repaired pixels. The others are of no use as references."""
        positions = [position for _, position, _ in intervals]
        frames = [self._frames[position] for position in positions]
        sources = self._motion.get_flow_inputs(*frames)
        warps, fused = self._fuse_sources(sources, intervals, finished)
        state, errors = fused.split([5, 3], dim=1)  # the channels of FinishedSource and of PredictionErrors
        tolerance = 1 + (self._motion.preset.tolerance - 1) * state[:, 4:]
        saliency = compute_error_saliency(sources, PredictionErrors(*errors.split(1, dim=1)), tolerance)
        saliency *= torch.cat([resize_like(compute_edit_mask(frame, sources), sources) for frame in frames])
        batch = BFrameBatch(positions, warps, saliency[:, 1:2].clone(), [], [])
        for row, (position, maps) in enumerate(zip(positions, saliency.cpu().numpy(), strict=True)):
            batch.error_regions.append(regions := find_repair_regions(maps, budget.merge_cost))
            batch.repairs.append(repairs := [region for region in regions if budget.accept_repair(position, region)])
            result = state[row, None]
            if repairs:
                opacity = feather_mask(rasterize_regions(repairs, sources), 2)
                ones = torch.ones_like(opacity)
                result = result.lerp(torch.cat([ones, sources[row, None], ones], dim=1), opacity)
            if repairs or any(row in warp.rows for warp in warps[2:]):
                finished[position] = FinishedSource(*result.split([1, 3, 1], dim=1))
        return batch

    def _fuse_sources(
        self, sources: Tensor, intervals: Sequence[tuple[int, int, int]], finished: dict[int, FinishedSource]
    ) -> tuple[list[ReferenceWarp], Tensor]:
        """Return the warps with normalized weights, and the weighted mean of the maps from `_predict_sources`."""
        targets: dict[int, dict[int, int]] = {0: {}, self._last: {}}  # for each reference, positions by row
        for row, (previous, position, following) in enumerate(intervals):
            for reference in sorted({0, previous, following, self._last} & finished.keys()):
                targets.setdefault(reference, {})[row] = position
        self._estimate_fields(
            [(position, key) for key, positions in targets.items() for position in positions.values()]
        )
        groups = dict(islice(targets.items(), 2)), dict(islice(targets.items(), 2, None))  # keyframes and B-frames
        results = [result for group in groups if group for result in self._predict_sources(sources, group, finished)]
        log_total = torch.full_like(sources[:, :1], -torch.inf)
        for warp, _ in results:
            log_total[warp.rows] = torch.logaddexp(log_total[warp.rows], warp.weight)
        warps, fused = [], torch.zeros_like(results[0][1])
        for warp, maps in results:
            warps.append(warp._replace(weight=(warp.weight - log_total[warp.rows]).exp()))
            fused[warp.rows] += warps[-1].weight * maps
        return warps, fused

    def _estimate_fields(self, pairs: Sequence[tuple[int, int]]) -> None:
        missing = [pair for pair in pairs if pair not in self._fields]
        for batch in batched(missing, max(1, TRACKING_BATCH_AREA // self._frames[0].image[..., 0].size), strict=False):
            paths = [self._frames[min(pair) : max(pair) + 1][:: 1 if pair[1] < pair[0] else -1] for pair in batch]
            self._fields |= zip(batch, self._motion.track_paths(paths).split_batch(), strict=True)

    def _predict_sources(
        self, sources: Tensor, targets: dict[int, dict[int, int]], finished: dict[int, FinishedSource]
    ) -> Iterator[tuple[ReferenceWarp, Tensor]]:
        """For each reference, yield a warp whose `weight` is a logarithm, and the warped maps with their errors."""
        preset, sizes = self._motion.preset, [len(positions) for positions in targets.values()]
        pairs = [(position, key) for key, positions in targets.items() for position in positions.values()]
        flow, visibility = FlowField.concatenate(self._fields[pair] for pair in pairs)
        sources = sources[[row for positions in targets.values() for row in positions]]
        references = (
            self._warp_reference(finished[key], part) for key, part in zip(targets, flow.split(sizes), strict=True)
        )
        repaired, warped_source, warped_visibility = map(torch.cat, zip(*references, strict=True))
        prediction = WarpedFrame(repaired, warped_source, visibility * warped_visibility)
        change = ColorTransform.identity(sources)
        if preset.track_source_changes:
            prediction, change = prediction.compensate_illumination(sources, source_only=True)
        errors = measure_prediction_errors(sources, prediction, flow)
        distances = sources.new_tensor([abs(position - key) for position, key in pairs]).view(-1, 1, 1, 1)
        error = compute_fusion_error(errors)
        log_weight = self._fusion.compute_log_weight(sources, prediction, error, distances)
        if 0 not in targets:
            log_weight += (repaired + MIN_REPAIRED_WEIGHT).log()
        gain, offset = (term.expand(len(pairs), -1, -1, -1) for term in change)
        tensors = flow, gain, offset, error, log_weight, torch.cat([*prediction, *errors], dim=1)
        parts = zip(targets.items(), *(tensor.split(sizes) for tensor in tensors), strict=True)
        for (key, rows), flow, gain, offset, error, log_weight, maps in parts:
            yield ReferenceWarp(key, list(rows), flow, ColorTransform(gain, offset), error, log_weight), maps

    def _warp_reference(self, reference: FinishedSource, flow: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        visibility, is_sharp = warp_backward(reference.visibility, flow), self._motion.preset.sharp_warps
        repaired = (
            torch.zeros_like(visibility) if reference.repaired is None else warp_backward(reference.repaired, flow)
        )
        return repaired, warp_backward(reference.warped_source, flow, "bicubic" if is_sharp else "bilinear"), visibility
