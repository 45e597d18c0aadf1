"""Camera motion estimation, for regions where the frames do not constrain the flow.

On a clear sky or a green screen any flow fits, and estimators extrapolate the motion of nearby objects.
Images are [B,3,H,W] in [0, 1], and the flow is defined on the grid of `frame`.
"""

from functools import lru_cache

import torch
from torch import Tensor

from ..ops.filters import box_blur, downsample_map, fill_push_pull, resize_like
from ..ops.warping import compute_residual, is_in_bounds

MAX_TEXTURELESS_CONTRAST = 1.5 / 255  # of a cell against its local mean; above sensor noise, below defocused texture
SIDE_BAND_FRACTION = 1 / 6  # of the width, left and right. The background spans both bands; a subject rarely does
MIN_SIDE_TEXTURE_FRACTION = 0.03  # of the cells in both bands, required to estimate the camera motion
CAMERA_FIT_ITERATIONS = 4  # of reweighted least squares, enough to reject independently moving objects
MIN_PARALLAX_TOLERANCE = 0.3  # pixels by which the background may always deviate from the affine camera motion
MAX_STATIC_FLOW, MIN_STATIC_FRACTION = 0.08, 0.25  # a camera is static if this fraction moves less than this, in pixels
MOTION_FIT_CELL_SIZE = 4  # pixels; two motion models are compared over 3×3 cells
NOISE_OVERFIT_RATIO, NOISE_OVERFIT_MARGIN = 1.25, 2e-5  # how far a flow fitted to noise can undercut the true error
SIGNIFICANT_ERROR_RATIO = 10  # sensor noise does not cause this error ratio, even over 3×3 pixels


def find_textureless_background(frame: Tensor, flow: Tensor, cell_size: int) -> tuple[Tensor, Tensor]:
    """Return the bool mask [B,1,H,W] of textureless background, and the camera flow including parallax."""
    colors = downsample_map(frame, cell_size)
    is_textureless = box_blur(compute_residual(colors, box_blur(colors, 1)), 1) < MAX_TEXTURELESS_CONTRAST**2
    cell_flow = downsample_map(flow, cell_size)
    in_bounds_fraction = downsample_map(is_in_bounds(flow).float(), cell_size)
    is_textured = (box_blur(is_textureless.float(), 1) < 0.4) & (in_bounds_fraction == 1)
    model, is_inlier = _fit_camera_motion(cell_flow, is_textured)
    parallax = fill_push_pull((cell_flow - _compute_affine_flow(model, cell_flow)) * is_inlier, is_inlier.float())
    is_background = resize_like(_is_connected_to_border(is_textureless).float(), flow) > 0
    return is_background, _compute_affine_flow(model, flow) + resize_like(parallax, flow)


@lru_cache(maxsize=4)
def _get_affine_basis(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return (1, x, y) as [3,H·W], with the frame borders at ±1."""
    y, x = ((2 * torch.arange(side, device=device) + 1) / side - 1 for side in shape)
    x, y = torch.meshgrid(x, y, indexing="xy")
    return torch.stack([torch.ones_like(x), x, y]).flatten(1)


def _compute_affine_flow(model: Tensor, like: Tensor) -> Tensor:
    return (model @ _get_affine_basis(like.shape[-2:], like.device)).view_as(like)


def _fit_camera_motion(cell_flow: Tensor, is_textured: Tensor) -> tuple[Tensor, Tensor]:
    """Return the affine motion [B,2,3] of the side bands and its inlier cells. It is zero if a band has no texture."""
    basis, flow = _get_affine_basis(cell_flow.shape[-2:], cell_flow.device), cell_flow.flatten(2)
    bands, is_valid = torch.stack([-basis[1], basis[1]]) > 1 - 2 * SIDE_BAND_FRACTION, is_textured.flatten(2)
    has_texture = ((bands & is_valid).sum(dim=2) > MIN_SIDE_TEXTURE_FRACTION * bands.sum(dim=1)).all(dim=1)
    is_sample = bands.any(dim=0) & is_valid & has_texture[:, None, None]  # [B,1,N]
    weights, nan_mask = is_sample.float(), torch.where(is_sample, 0, torch.nan)
    ridge = 1e-3 * torch.eye(3, device=flow.device)
    for _ in range(CAMERA_FIT_ITERATIONS):
        weighted = basis * weights
        model = torch.linalg.solve_ex(weighted @ basis.T + ridge, weighted @ flow.mT).result.mT
        error = torch.hypot(*(flow - model @ basis).split(1, dim=1))
        tolerance = 3 * (error + nan_mask).nanmedian(dim=2, keepdim=True).values.nan_to_num() + MIN_PARALLAX_TOLERANCE
        weights = is_sample / (1 + (2 * error / tolerance) ** 2) ** 2
    return model, is_textured & (error < tolerance).view_as(is_textured)


def _is_connected_to_border(is_textureless: Tensor) -> Tensor:
    """Select straight runs of cells from the left, right or top border. Objects often touch the bottom border."""
    mask = is_textureless.float()
    return (mask.cumprod(3) + mask.flip(3).cumprod(3).flip(3) + mask.cumprod(2)) > 0


def compare_motion_fit(error: Tensor, flow_error: Tensor) -> Tensor:
    """Return 1 where the squared `error` of a simpler motion is within noise of `flow_error`. All are [B,1,H,W]."""
    simple, dense = box_blur(downsample_map(torch.cat([error, flow_error]), MOTION_FIT_CELL_SIZE), 1).chunk(2)
    return resize_like((simple < NOISE_OVERFIT_RATIO * dense + NOISE_OVERFIT_MARGIN).float(), error)


def zero_static_flow(flow: Tensor, static_error: Tensor, flow_error: Tensor) -> Tensor:
    """If the camera is static, zero the flow of unchanged pixels, which is noise and would cause jitter."""
    is_static = flow[..., ::4, ::4].abs().amax(dim=1, keepdim=True) < MAX_STATIC_FLOW
    is_camera_static = is_static.float().mean(dim=(2, 3), keepdim=True) > MIN_STATIC_FRACTION
    # Cells are too coarse next to a moving object, but there the per-pixel errors differ significantly.
    excess_error = box_blur(flow_error - SIGNIFICANT_ERROR_RATIO * static_error, 1)
    is_significant = excess_error > SIGNIFICANT_ERROR_RATIO * NOISE_OVERFIT_MARGIN
    return flow * (1 - is_camera_static * compare_motion_fit(static_error, flow_error).maximum(is_significant))
