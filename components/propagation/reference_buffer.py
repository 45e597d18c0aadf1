"""The reference buffer: the keyframes from which a shot's next P-frame is predicted.

Repeated resampling blurs an image. So each pixel is predicted from the reference in which it was resampled least,
which also restores content that was temporarily occluded.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..flow.distortion import compute_magnification
from ..flow.field import FlowField
from ..footage.source_frames import SourceFrame
from ..ops.filters import gaussian_blur
from ..ops.illumination import ColorTransform, compute_prediction_error
from ..ops.warping import is_in_bounds, warp_backward
from .inpaint_mask import InpaintMasker
from .motion import MotionEstimator
from .warped_frame import MAX_ILLUMINATION_GAIN, FrameWarper, WarpedFrame

REFERENCE_ERROR_FLOOR = 1e-4  # a smaller difference between references is noise
REFERENCE_COST_SIGMA = 2.0  # pixels; smoothing the cost makes references meet in regions, not in speckle
RESAMPLE_PENALTY = 0.3  # the log error that is accepted to avoid one resampling
INVALID_REFERENCE_COST = 100  # above any valid cost
MAX_MAGNIFICATION = 1.3  # pixels that are magnified further look blurred beside newly generated ones
# Fixed-point steps per unit in a checkpoint.
IMAGE_STEPS = 4 * 255  # exact for 8-bit images; the rounding over 50 keyframes totals half a level
FACTOR_STEPS = 1024  # fine enough that a slow zoom or sunrise accumulates
FLOW_STEPS = 64
MASK_STEPS = 32
MAX_FIXED_POINT_VALUE = 2**29  # the scale is otherwise unbounded


class ResamplingHistory(NamedTuple):
    """Per-pixel resample count, scale and gain since generation. All are [1,1,H,W]."""

    resample_count: Tensor
    scale: Tensor
    gain: Tensor  # of illumination compensation

    @classmethod
    def identity(cls, like: Tensor) -> "ResamplingHistory":
        ones = torch.ones_like(like[:, :1])
        return cls(0 * ones, ones, ones)

    def warp(self, flow: Tensor, gain: Tensor) -> "ResamplingHistory":
        resample_count, scale, previous_gain = warp_backward(torch.cat(self, dim=1), flow, "nearest").split(1, dim=1)
        return ResamplingHistory(resample_count + 1, scale * compute_magnification(flow), previous_gain * gain)

    def reset(self, mask: Tensor) -> "ResamplingHistory":
        return ResamplingHistory(
            *(new.where(mask, old) for new, old in zip(self.identity(self.gain), self, strict=True))
        )


class Reference(NamedTuple):
    source: Tensor  # [1,3,H,W] in [0, 1]
    frame: WarpedFrame
    history: ResamplingHistory
    field: FlowField | None = None  # from the latest keyframe into this one; None for the latest itself


class Prediction(NamedTuple):
    frame: WarpedFrame  # illumination-compensated, with a binary `visibility`
    history: ResamplingHistory
    references: tuple[Reference, ...] = ()  # those to retain, with fields from the predicted frame


@dataclass(frozen=True)
class ReferenceBuffer:
    references: tuple[Reference, ...]  # oldest first
    illumination: ColorTransform  # from stylized pixels to output; the identity unless `blind_painter` is set
    dissolve_end: int = 0  # references before this index show a dissolve, and are discarded
    style_reference: np.ndarray | None = None  # uint8 [H,W,3]: the last I-frame, if the painter takes a reference

    def predict_frame(
        self, frame: SourceFrame, field: FlowField, motion: MotionEstimator, masker: InpaintMasker
    ) -> Prediction:
        """`field` points from `frame` into the latest reference."""
        preset, source = motion.preset, motion.get_pixels(frame)
        references, candidates, histories, costs = [], [], [], []
        for reference in self.references:
            full_field = field
            if reference.field is not None:
                full_field = motion.reacquire_reference(frame, field.compose(reference.field), reference.source)
            candidate = FrameWarper(reference.frame, sharp=preset.sharp_warps)(full_field)
            candidate, change = candidate.compensate_by_preset(source, preset)
            history = reference.history.warp(full_field.flow, change.mean_gain)
            is_invalid = (
                masker.compute_inpaint_mask(source, candidate) | (history.gain > MAX_ILLUMINATION_GAIN)
            ).float()
            error = gaussian_blur(compute_prediction_error(source, candidate.warped_source), REFERENCE_COST_SIGMA)
            cost = (error + REFERENCE_ERROR_FLOOR).log() + RESAMPLE_PENALTY * history.resample_count
            cost = cost + (history.scale > MAX_MAGNIFICATION) * INVALID_REFERENCE_COST / 10
            references.append(reference._replace(field=full_field))
            candidates.append(candidate._replace(visibility=1 - is_invalid))
            histories.append(history)
            costs.append(gaussian_blur(cost, REFERENCE_COST_SIGMA) + INVALID_REFERENCE_COST * is_invalid)
        best = torch.stack(costs).min(dim=0).indices
        selections = [(best == position).float() for position in range(len(references))]
        visibility, *history_maps = (
            torch.stack(list(maps)).gather(0, best[None])[0]
            for maps in ([candidate.visibility for candidate in candidates], *zip(*histories, strict=True))
        )
        areas = [selection * visibility for selection in selections]
        retained = _select_references(references, areas, preset.older_references)
        mosaic = _blend_selections(candidates, selections)._replace(visibility=visibility)
        return Prediction(mosaic, ResamplingHistory(*history_maps), retained)

    def quantize(self) -> "ReferenceBuffer":
        """Round as a checkpoint does. Every run continues from this, so a resumed run gives the same frames."""
        return self.from_tensors(self.to_tensors(), self.illumination.gain.device)

    def to_tensors(self) -> dict[str, Tensor]:
        """The references are in fixed point, which compresses tenfold. The keys are a stored format."""
        tensors = {"settles_at": torch.tensor(self.dissolve_end), "tone": torch.cat(self.illumination)}
        if self.style_reference is not None:
            tensors["look"] = torch.from_numpy(self.style_reference)
        for position, (source, frame, history, field) in enumerate(self.references):
            channels = torch.cat([source, *frame, *history, *(field or ())], dim=1)
            channels *= _get_fixed_point_steps(channels.device)[:, : channels.shape[1]]
            tensors[f"reference.{position}"] = channels.round_().clamp_(max=MAX_FIXED_POINT_VALUE).int().contiguous()
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], device: torch.device) -> "ReferenceBuffer":
        references = []
        for position in range(sum(name.startswith("reference.") for name in tensors)):
            channels = tensors[f"reference.{position}"].to(device)
            if channels.is_floating_point():  # resume format 1, which has no scale, gain or "tone"
                channels = torch.cat([channels[:, :11], torch.ones_like(channels[:, :2]), channels[:, 11:]], dim=1)
            else:
                channels = channels / _get_fixed_point_steps(channels.device)[:, : channels.shape[1]]
            source, *maps = channels[:, :13].split([3, 3, 3, 1, 1, 1, 1], dim=1)
            field = FlowField(*channels[:, 13:].split([2, 1], dim=1)) if channels.shape[1] > 13 else None
            references.append(Reference(source, WarpedFrame(*maps[:3]), ResamplingHistory(*maps[3:]), field))
        illumination = ColorTransform.identity(channels)
        if "tone" in tensors:
            illumination = ColorTransform(*tensors["tone"].to(device).split(1))
        style_reference = tensors["look"].cpu().numpy() if "look" in tensors else None
        return cls(tuple(references), illumination, int(tensors.get("settles_at", 0)), style_reference)


@cache
def _get_fixed_point_steps(device: torch.device) -> Tensor:
    """[1,16,1,1]: for the channels of a reference's source, frame, history and field."""
    frame, history = [*[IMAGE_STEPS] * 6, MASK_STEPS], [1, FACTOR_STEPS, FACTOR_STEPS]
    steps = [*[255] * 3, *frame, *history, FLOW_STEPS, FLOW_STEPS, MASK_STEPS]
    return torch.tensor(steps, dtype=torch.float32, device=device)[None, :, None, None]


def _blend_selections(candidates: list[WarpedFrame], selections: list[Tensor]) -> WarpedFrame:
    """Feather the binary `selections` [1,1,H,W], without extending a candidate into its invalid pixels."""
    weights = [
        gaussian_blur(selection, 1.0) * candidate.visibility.maximum(selection)
        for selection, candidate in zip(selections, candidates, strict=True)
    ]
    mosaic, total = candidates[0], weights[0]
    for candidate, weight in zip(candidates[1:], weights[1:], strict=True):
        total = total + weight
        mosaic = mosaic.lerp(candidate, weight / total.clamp(min=1e-6))
    return mosaic


def _select_references(references: list[Reference], used_areas: list[Tensor], count: int) -> tuple[Reference, ...]:
    """Rank by the area that each predicts now, plus its unresampled pixels in bounds, which may only be occluded."""
    scores = []
    for reference, used_area in zip(references, used_areas, strict=True):
        assert reference.field is not None
        generated_area = ((reference.history.resample_count == 0) * reference.frame.visibility).mean()
        scores.append(float(used_area.mean() + generated_area * is_in_bounds(reference.field.flow).float().mean()))
    best = sorted(range(len(references)), key=lambda position: -scores[position])[:count]
    return tuple(references[position] for position in sorted(best) if scores[position] > 0)
