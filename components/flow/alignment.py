"""Refinement of an approximate flow against its two frames.

Errors accumulate when flows are composed, and every estimator blurs motion boundaries. Stylized texture exposes flow
errors that the source frames hide. Refinement therefore alternates two steps: a Lucas-Kanade step fits a local affine
motion per surface, and propagating flow from neighboring pixels restores the boundaries between surfaces.

Images are [B,3,H,W] in [0, 1]. The flow is defined on `frame` and points into `reference`, whose batch size may be 1.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.filters import box_blur, downsample_map
from ..ops.illumination import compute_illumination_residual, estimate_illumination
from ..ops.warping import compute_residual, is_in_bounds, warp_backward
from .camera import compare_motion_fit, find_textureless_background, zero_static_flow
from .field import FlowField

AFFINE_CELL_COUNT = 110  # along the longer side; one affine motion is fitted per cell
MIN_AFFINE_CELL_SIZE = 4  # pixels
AFFINE_WINDOW_RADIUS = 4  # cells
FLOW_REGULARIZATION = 1e-5  # squared gradient; in regions with less texture, the flow is only smoothed
FLOW_OUTLIER_ERROR = 4e-4  # a pixel with this squared error has half weight
MAX_REFINEMENT_RESIDUAL = 0.15  # a larger difference is a mismatch and must not enter the illumination residual

# Weak texture needs a wide window to remove discontinuities. Strong texture allows a narrow one, for thin structures.
AFFINE_WINDOW_SIGMA = 2.6  # cells, for weak texture
STRONG_TEXTURE_ENERGY = 6e-4  # the squared gradient at which the window area is halved
SURFACE_FLOW_TOLERANCE = 0.38  # cells; the flow difference within which a neighbor belongs to the same surface
WEAK_TEXTURE_ENERGY = 5e-5  # the squared gradient below which that tolerance increases by up to one cell

# Costs are L1 errors summed over channels. A strict threshold rejects flows that match only in color and are noisy.
NEIGHBOR_COST_RATIO, NEIGHBOR_COST_MARGIN = 0.9, 0.01  # a neighbor's flow must cost less than ratio × cost − margin
MAX_NEIGHBOR_COST = 0.3  # soft upper bound on that threshold
NEIGHBOR_DISTANCE = 1.25  # cells; slightly more than an estimator's blur at a motion boundary

BACKGROUND_OCCLUSION_ERROR = 3e-3  # a larger squared error means that the background is occluded in the reference
SIMILARITY_RADIUS = 3  # pixels
SIMILARITY_RATIO, SIMILARITY_MARGIN = 0.25, 1e-4  # similar patches have an error below ratio × texture energy + margin


class FlowRefiner:
    """Refines the flows from a batch of frames to one reference: call `refine` per frame in order, then `finish`.

    `refine` cannot be batched: a discontinuity that a reflection causes over several composed frames is irreversible.
    """

    def __init__(self, frames: Tensor, reference: Tensor, flow: Tensor, passes: int) -> None:
        """`flow` is approximate and is used only to estimate illumination."""
        self._frames, self._passes, self._compensated_frames = frames, passes, list[Tensor]()
        self._cell_size = max(MIN_AFFINE_CELL_SIZE, max(frames.shape[-2:]) // AFFINE_CELL_COUNT)
        transform = estimate_illumination(frames, warp_backward(reference, flow, "nearest"), is_in_bounds(flow).float())
        self._references = transform(reference).clamp_(0, 1)

    def refine(self, field: FlowField) -> FlowField:
        """Refine the flows of the next frames, one per row of `field`."""
        flow, start = field.flow, sum(map(len, self._compensated_frames))
        frame, reference = (images[start : start + len(flow)] for images in (self._frames, self._references))
        for _ in range(self._passes):
            warped = warp_backward(reference, flow, "bicubic")
            compensated = frame - compute_illumination_residual(frame - warped, MAX_REFINEMENT_RESIDUAL)
            flow = _fit_affine_cells(_build_normal_equations(compensated, warped, flow), flow, self._cell_size)
            flow = _propagate_neighbor_flow(compensated, reference, flow, round(NEIGHBOR_DISTANCE * self._cell_size))
        self._compensated_frames.append(compensated)
        return field._replace(flow=flow)

    def finish(self, field: FlowField) -> FlowField:
        """Assign the camera motion to textureless background and zero flow to static regions, for the whole batch."""
        frames, reference, (flow, visibility) = self._frames, self._references, field
        compensated = torch.cat(self._compensated_frames)
        is_textureless, camera_flow = find_textureless_background(frames, flow, self._cell_size)
        flow_error = compute_residual(compensated, warp_backward(reference, flow, "bicubic"))
        camera_error = compute_residual(compensated, warp_backward(reference, camera_flow, "bilinear"))
        # `flow_error` cannot detect this occlusion, because the estimator matches any pixel of the same color.
        is_occluded = is_textureless & (box_blur(camera_error, 1) >= BACKGROUND_OCCLUSION_ERROR)
        is_visible = is_textureless & ~is_occluded
        # The comparison excludes low-contrast moving objects.
        is_background = is_visible & (compare_motion_fit(camera_error * is_visible, flow_error * is_visible) > 0.5)
        # A wrong flow corrupts `compensated`, so the original frames are compared too.
        static_error = compute_residual(compensated, reference).minimum(compute_residual(frames, reference))
        flow = zero_static_flow(torch.where(is_background, camera_flow, flow), static_error, flow_error)
        return FlowField(flow, visibility.masked_fill(is_background, 1).masked_fill(is_occluded, 0))


def _build_normal_equations(frame: Tensor, warped: Tensor, flow: Tensor) -> Tensor:
    """Return [B,5,H,W]: the structure tensor (xx, xy, yy) and the two right-hand sides.

    The unknown is the total flow, not an increment, so that noise in `flow` does not persist.
    """
    half_mean = (frame + warped).mul_(0.25)
    # High-pass filter, so that the flow does not track illumination gradients.
    padded = F.pad(half_mean - compute_illumination_residual(half_mean, 1), (1, 1, 1, 1), mode="replicate")
    dx, dy = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    error = frame - warped
    weights = is_in_bounds(flow) / box_blur(error.square().sum(dim=1, keepdim=True), 1).div_(FLOW_OUTLIER_ERROR).add_(3)
    pairs = (dx, dx), (dx, dy), (dy, dy), (dx, error), (dy, error)
    equations = torch.stack([(a * b).sum(dim=1) for a, b in pairs], dim=1).mul_(weights)
    equations[:, :3:2].add_(FLOW_REGULARIZATION)
    equations[:, 3:].addcmul_(equations[:, :2], flow[:, :1]).addcmul_(equations[:, 1:3], flow[:, 1:])
    return equations


@lru_cache(maxsize=4)
def _get_window_basis(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For the K cells of a window, return the basis (1, x, y) in cells [3,K], its products [9,K] and x² + y² [K,1]."""
    offsets = torch.arange(-AFFINE_WINDOW_RADIUS, AFFINE_WINDOW_RADIUS + 1.0, device=device)
    x, y = (grid.flatten() for grid in torch.meshgrid(offsets, offsets, indexing="xy"))
    basis = torch.stack([torch.ones_like(x), x, y])
    return basis, (basis[:, None] * basis).flatten(0, 1), (x**2 + y**2)[:, None]


def _fit_affine_cells(equations: Tensor, flow: Tensor, cell_size: int) -> Tensor:
    """Solve for one affine flow per cell (N in total), weighting nearby cells by distance and flow similarity."""
    (height, width), (basis, products, squared_distance) = flow.shape[-2:], _get_window_basis(flow.device)
    cells = downsample_map(torch.cat([equations, flow], dim=1), cell_size)
    rows, columns = cells.shape[-2:]
    windows = F.pad(cells, (AFFINE_WINDOW_RADIUS,) * 4).unfold(2, rows, 1).unfold(3, columns, 1)
    # Sample the cell center: on a motion boundary, the cell mean belongs to neither surface.
    padded = F.pad(flow, (0, -width % cell_size, 0, -height % cell_size), mode="replicate")
    center_flow = padded[..., cell_size // 2 :: cell_size, cell_size // 2 :: cell_size].flatten(2)
    texture = box_blur(cells[:, :1] + cells[:, 2:3], 1).flatten(2) - 2 * FLOW_REGULARIZATION  # [B,1,N]
    tolerance = cell_size * (SURFACE_FLOW_TOLERANCE + 1 / (1 + texture / WEAK_TEXTURE_ENERGY))
    flow_term = _gather_windows(windows[:, 5:]).sub_(center_flow[:, :, None]).square_().sum(dim=1)
    flow_term.div_(tolerance**2).add_(1)
    spatial_term = (squared_distance * ((1 + texture / STRONG_TEXTURE_ENERGY) / (6 * AFFINE_WINDOW_SIGMA**2))).add_(1)
    weights = flow_term.mul_(spatial_term).clamp_(max=1e4).pow_(3).reciprocal_()  # the clamp avoids slow subnormals

    xx, xy, yy = (products @ _gather_windows(windows[:, :3]).mul_(weights[:, None])).mT.unflatten(3, (3, 3)).unbind(1)
    ridge = FLOW_REGULARIZATION / 2  # keeps the matrix nonsingular for a cell with no similar neighbor
    matrix = torch.cat([torch.cat([xx, xy], 3), torch.cat([xy, yy], 3)], 2)
    matrix.diagonal(dim1=2, dim2=3).add_(ridge)
    rhs = basis @ _gather_windows(windows[:, 3:5]).mul_(weights[:, None])
    rhs[:, :, 0].add_(center_flow, alpha=ridge)
    models = torch.linalg.solve_ex(matrix, rhs.flatten(1, 2).mT[..., None]).result[..., 0].mT
    shift, x_slope, y_slope = models.reshape(-1, 2, 3, rows, 1, columns, 1).unbind(2)
    offsets = (torch.arange(cell_size, device=flow.device) + 0.5) / cell_size - 0.5
    return (shift + x_slope * offsets + y_slope * offsets[:, None, None]).reshape(padded.shape)[..., :height, :width]


def _gather_windows(windows: Tensor) -> Tensor:
    """Copy the strided view [B,C,9,9,rows,columns] to a contiguous [B,C,K,N]."""
    return windows.clone(memory_format=torch.contiguous_format).flatten(4).flatten(2, 3)


def _compute_flow_cost(frame: Tensor, reference: Tensor, flow: Tensor) -> Tensor:
    return box_blur((frame - warp_backward(reference, flow)).abs_().sum(dim=1, keepdim=True), 1)


def _propagate_neighbor_flow(frame: Tensor, reference: Tensor, flow: Tensor, distance: int) -> Tensor:
    height, width = flow.shape[-2:]
    padded = F.pad(flow, (distance,) * 4, mode="replicate")
    min_cost = NEIGHBOR_COST_RATIO * _compute_flow_cost(frame, reference, flow) - NEIGHBOR_COST_MARGIN
    min_cost = min_cost / (1 + min_cost / MAX_NEIGHBOR_COST)
    for left, top in ((0, distance), (2 * distance, distance), (distance, 0), (distance, 2 * distance)):
        candidate = padded[..., top : top + height, left : left + width]
        cost = _compute_flow_cost(frame, reference, candidate)
        flow, min_cost = torch.where(cost < min_cost, candidate, flow), cost.minimum(min_cost)
    return flow


def is_similar(frame: Tensor, warped: Tensor) -> Tensor:
    """Return bool [B,1,H,W]: where the local error between the images is far below the local texture energy."""
    texture = box_blur(compute_residual(frame, box_blur(frame, SIMILARITY_RADIUS)), SIMILARITY_RADIUS)
    return box_blur(compute_residual(frame, warped), SIMILARITY_RADIUS) < SIMILARITY_RATIO * texture + SIMILARITY_MARGIN
