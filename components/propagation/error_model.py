"""Estimating which prediction errors a viewer would notice. Tensors are [B,C,h,w] at the flow resolution.

Squared errors are in units of UNIT_ERROR. The source is warped along with the stylized frame, so its error can be
measured, and stands for the error of the output.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..flow.distortion import compute_roughness
from ..ops.filters import downsample_map, gaussian_blur, resize_like
from ..ops.illumination import MAX_ILLUMINATION_RESIDUAL, compute_illumination_residual
from .warped_frame import MAX_SMOOTH_ROUGHNESS, WarpedFrame

UNIT_ERROR = 0.005  # squared: 18 of 255 levels
DETAIL_ERROR_SIGMA = 0.8  # pixels; removes two thirds of the sensor noise, and keeps half of a one-pixel line
SHAPE_ERROR_SIGMA = 1.8  # pixels; averages out ripples and glints, but not a limb
OCCLUSION_ERROR_WEIGHT = 1.5  # relative to a flow discontinuity; an occluded pixel's color may match by chance

MIN_DETAIL_THRESHOLD = 0.1  # in an otherwise exact prediction, as around a mouth that is a pixel too wide
MAX_DETAIL_THRESHOLD = 2.0  # a larger error is noticeable in any surround
ERROR_MASKING = 4.0  # the ratio by which an error must exceed the geometric mean of its surround
MASKING_CELL_SIZE, MASKING_SIGMA = 4, 2.5  # pixels, and cells: that surround
TOLERATED_SHIFT = 0.2  # pixels; the flow's own noise displaces every edge this far
SHAPE_THRESHOLD = 0.5  # 13 levels over the width of a finger
GEOMETRY_WEIGHT, GEOMETRY_SIGMA = 0.8, 5.0  # a wide unpredicted area is noticeable, but not an object's thin outline
WEAK_THRESHOLD, WEAK_GEOMETRY_WEIGHT = 0.28, 2.0  # for pixels that are worth inpainting together with a repair
SALIENCY_SIGMA = 1.5  # pixels
MAX_DETAIL_SALIENCY = 8.0  # per pixel, so that a few bright specks do not outweigh a limb
MAX_SHAPE_SALIENCY = 32.0  # higher, since a wrong shape of high contrast is noticeable in any clutter


class PredictionErrors(NamedTuple):
    detail: Tensor  # the squared error that neither sensor noise nor soft reflections explain
    shape: Tensor  # the same at low frequencies
    geometry: Tensor  # occlusion and flow discontinuity, where the colors may match although the strokes are wrong


def measure_prediction_errors(source: Tensor, prediction: WarpedFrame, flow: Tensor | None) -> PredictionErrors:
    difference = source - prediction.warped_source.clamp(0, 1)
    difference -= compute_illumination_residual(difference, MAX_ILLUMINATION_RESIDUAL)
    detail, shape = (
        gaussian_blur(difference, sigma).square_().mean(dim=1, keepdim=True) / UNIT_ERROR
        for sigma in (DETAIL_ERROR_SIGMA, SHAPE_ERROR_SIGMA)
    )
    discontinuity = 0 if flow is None else (compute_roughness(flow) - MAX_SMOOTH_ROUGHNESS).clamp_(0, 1)
    return PredictionErrors(detail, shape, OCCLUSION_ERROR_WEIGHT * (1 - prediction.visibility) + discontinuity)


def compute_error_saliency(source: Tensor, errors: PredictionErrors, tolerance: Tensor | float) -> Tensor:
    """[B,3,h,w]: the detail, shape and weak errors, each relative to its threshold times `tolerance`."""
    detail, shape, geometry = errors.detail / tolerance, errors.shape / tolerance, errors.geometry
    log_detail = downsample_map((detail + MIN_DETAIL_THRESHOLD / 50).log(), MASKING_CELL_SIZE)
    surround = resize_like(gaussian_blur(log_detail, MASKING_SIGMA), detail).exp()
    threshold = (MIN_DETAIL_THRESHOLD + ERROR_MASKING * surround).clamp(max=MAX_DETAIL_THRESHOLD)
    threshold += TOLERATED_SHIFT**2 * _compute_squared_gradient(source) / UNIT_ERROR
    ratios = (
        (detail / threshold).clamp_(max=MAX_DETAIL_SALIENCY),
        (shape / SHAPE_THRESHOLD * (1 + geometry)).clamp_(max=MAX_SHAPE_SALIENCY),
        (detail / WEAK_THRESHOLD + WEAK_GEOMETRY_WEIGHT * geometry).clamp_(max=MAX_DETAIL_SALIENCY),
    )
    saliency = gaussian_blur(torch.cat(ratios, dim=1), SALIENCY_SIGMA)
    saliency[:, :2] += GEOMETRY_WEIGHT * gaussian_blur(geometry, GEOMETRY_SIGMA)
    return saliency


def _compute_squared_gradient(images: Tensor) -> Tensor:
    padded = F.pad(gaussian_blur(images, DETAIL_ERROR_SIGMA), (1, 1, 1, 1), mode="replicate")
    dx, dy = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    return (dx.square_() + dy.square_()).mean(dim=1, keepdim=True) / 4
