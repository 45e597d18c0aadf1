"""Warping and fusing the stylized references of B-frames, as planned. Images are [B,3,H,W] in [0, 1]."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..flow.field import FlowField
from ..ops.filters import feather_mask, resize_like
from ..ops.illumination import ColorTransform
from ..propagation.fusion import FusionWeighting, estimate_style_difference
from ..propagation.presets import Preset
from ..propagation.reference_buffer import ReferenceBuffer
from ..propagation.repair_regions import rasterize_regions
from ..propagation.shot_illumination import interpolate_shot_illumination, update_shot_illumination
from ..propagation.warped_frame import ImageWarper
from .concealment import apply_color_lut, fit_color_lut
from .planner import BFrameBatch

MAX_STYLE_SAMPLE_ERROR = 0.5  # the keyframes' styles are compared only where both have a lower fusion error
CONCEALMENT_SALIENCY = 1.5, 4.0  # of the shape error, over which concealment fades in


class BFramePredictor:
    def __init__(
        self, buffers: Sequence[ReferenceBuffer], gop_size: int, preset: Preset, fusion: FusionWeighting
    ) -> None:
        """`buffers` are those of the keyframes at positions 0 and `gop_size`."""
        self._buffers, self._gop_size, self._preset, self._fusion = buffers, gop_size, preset, fusion
        self._keyframes = [buffer.references[-1].frame for buffer in buffers]
        self._keyframe_warpers = [ImageWarper(frame.stylized, sharp=preset.sharp_warps) for frame in self._keyframes]
        self._b_frames: dict[int, Tensor] = {}  # finished references, by position

    def update_references(self, batch: BFrameBatch, stylized: Tensor, later_batches: Sequence[BFrameBatch]) -> None:
        """Retain the finished frames, of `batch` and earlier ones, that `later_batches` reference."""
        frames = self._b_frames | dict(zip(batch.positions, stylized.split(1), strict=True))
        positions = {warp.position for later in later_batches for warp in later.warps}
        self._b_frames = {position: frames[position] for position in positions & frames.keys()}

    def predict_frames(self, batch: BFrameBatch, sources: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the predictions, and the part of them that is the fade toward the next keyframe's style."""
        fused, fused_time = torch.zeros_like(sources), torch.zeros_like(batch.shape_saliency)
        keyframe_predictions: list[Tensor] = []
        for number, warp in enumerate(batch.warps):
            if number < len(self._keyframe_warpers):
                warper = self._keyframe_warpers[number]
            else:
                warper = ImageWarper(self._b_frames[warp.position], sharp=self._preset.sharp_warps)
            flow, weight = FlowField(warp.flow, warp.weight).resize(sources.shape[-2:])
            prediction = warper(flow) if self._preset.blind_painter else warp.change(warper(flow))
            keyframe_predictions = [*keyframe_predictions, prediction][:2]
            fused[warp.rows] += weight * prediction
            fused_time[warp.rows] += warp.weight * (warp.position / self._gop_size)
        fade: Tensor | float = 0.0
        if self._fusion.config["time_weight"]:
            # Where the weights depart from the time weights, shift the colors, so that a change of style is uniform.
            both_valid = batch.warps[0].error.maximum(batch.warps[1].error) < MAX_STYLE_SAMPLE_ERROR
            previous, following = keyframe_predictions
            difference = estimate_style_difference(following - previous, resize_like(both_valid.float(), fused))
            fused.addcmul_(resize_like(self._compute_time_weights(batch) - fused_time, fused), difference)
            fade = self._compute_time_weights(batch) * difference
        if self._fusion.config["fit"]:
            self._conceal_errors(fused, sources, batch)
        return fused, fade

    def _compute_time_weights(self, batch: BFrameBatch) -> Tensor:
        return batch.shape_saliency.new_tensor(batch.positions).view(-1, 1, 1, 1) / self._gop_size

    @cached_property
    def _color_luts(self) -> list[Tensor]:
        return list(map(fit_color_lut, self._keyframes))

    def _conceal_errors(self, fused: Tensor, sources: Tensor, batch: BFrameBatch) -> None:
        """Repaired regions are concealed too, since a painter that starts from the canvas would keep wrong shapes."""
        for row, regions in enumerate(batch.error_regions):
            if not regions:
                continue
            estimates, (start, end) = [], CONCEALMENT_SALIENCY
            for lut, warp in zip(self._color_luts, batch.warps, strict=False):
                change = ColorTransform(*(term[row, None] for term in warp.change))
                estimate = apply_color_lut(lut, change.invert()(sources[row, None]))
                estimates.append(estimate if self._preset.blind_painter else change(estimate))
            weight = (resize_like(batch.shape_saliency[row, None], fused) - start).div_(end - start).clamp_(0, 1)
            weight *= feather_mask(rasterize_regions(regions, fused), self._preset.seam_feather)
            fused[row, None].lerp_(estimates[0].lerp(estimates[1], batch.positions[row] / self._gop_size), weight)

    def estimate_illuminations(self, batch: BFrameBatch) -> list[ColorTransform]:
        """For each row, the transform from its stylized pixels to the output."""
        if not self._preset.blind_painter:
            return [self._buffers[0].illumination] * len(batch.positions)
        estimates = [
            update_shot_illumination(buffer.illumination, warp.change, warp.flow)
            for buffer, warp in zip(self._buffers, batch.warps, strict=False)
        ]
        # A keyframe that was not predicted starts a new illumination, which the frames before it must approach.
        if self._buffers[1].references[-1].history.resample_count.max() == 0:
            changes = [warp.change for warp in batch.warps[:2]]
            estimates[0] = interpolate_shot_illumination(estimates, changes, self._compute_time_weights(batch))
        return list(map(ColorTransform, *(term.split(1) for term in estimates[0])))
