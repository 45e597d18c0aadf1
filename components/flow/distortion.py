"""Measures of the geometric distortion that a warp causes. Flows are [B,2,H,W], and results are [B,1,H,W]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.filters import box_blur, downsample_map, resize_like

JACOBIAN_CELL_SIZE = 2  # pixels
JACOBIAN_BLUR_RADIUS = 2  # cells; without averaging, gradient noise would be measured as stretching
INVALID_WARP_SCALE, VALID_WARP_SCALE = 0.35, 0.55  # source pixels per output pixel, in the most stretched direction
DISCONTINUITY_ROUGHNESS = 0.5  # pixels; a pixel with a greater roughness is a flow discontinuity
DISCONTINUITY_RADIUS = 4  # pixels
# The fraction of discontinuous pixels within that radius, at a single motion boundary and in incoherent flow.
VALID_DISCONTINUITY_FRACTION, INVALID_DISCONTINUITY_FRACTION = 0.4, 0.6


def _compute_principal_scales(flow: Tensor) -> tuple[Tensor, Tensor]:
    """Return the smaller and larger singular value of the Jacobian per cell. The first is negative at a fold."""
    cells, gradients = downsample_map(flow, JACOBIAN_CELL_SIZE) / JACOBIAN_CELL_SIZE, []
    for axis, padding in ((3, (1, 1, 0, 0)), (2, (0, 0, 1, 1))):
        differences, length = F.pad(cells, padding, mode="replicate").diff(dim=axis), cells.shape[axis]
        backward, forward = differences.narrow(axis, 0, length), differences.narrow(axis, 1, length)
        gradients.append(backward.clamp(forward.clamp(max=0), forward.clamp(min=0)))  # minmod ignores motion boundaries
    ux, vx, uy, vy = box_blur(torch.cat(gradients, dim=1).clamp(-1, 1), JACOBIAN_BLUR_RADIUS).split(1, dim=1)
    conformal, shear = torch.hypot(2 + ux + vy, vx - uy) / 2, torch.hypot(ux - vy, vx + uy) / 2
    return conformal - shear, conformal + shear


def compute_magnification(flow: Tensor) -> Tensor:
    """Return the linear magnification of the warp: the square root of its area ratio."""
    min_scale, max_scale = _compute_principal_scales(flow)
    return resize_like((min_scale * max_scale).clamp(min=INVALID_WARP_SCALE**2).rsqrt(), flow)


def compute_roughness(flow: Tensor) -> Tensor:
    """Return the L1 distance in pixels between `flow` and its 3×3 mean."""
    return (flow - box_blur(flow, 1)).abs_().sum(dim=1, keepdim=True)


def compute_warp_validity(flow: Tensor) -> Tensor:
    """Return 1 where the warp preserves texture and 0 where it overstretches or fragments it, regardless of color."""
    scale_score = (_compute_principal_scales(flow)[0] - INVALID_WARP_SCALE) / (VALID_WARP_SCALE - INVALID_WARP_SCALE)
    discontinuities = downsample_map((compute_roughness(flow) > DISCONTINUITY_ROUGHNESS).float(), JACOBIAN_CELL_SIZE)
    margin = INVALID_DISCONTINUITY_FRACTION - box_blur(discontinuities, DISCONTINUITY_RADIUS // JACOBIAN_CELL_SIZE)
    continuity_score = margin / (INVALID_DISCONTINUITY_FRACTION - VALID_DISCONTINUITY_FRACTION)
    return resize_like(scale_score.clamp_(0, 1) * continuity_score.clamp_(0, 1), flow)
