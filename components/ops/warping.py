"""Image warping by optical flow.

A flow is float32 [B,2,H,W], (dx, dy) in pixels. It is defined *on* one frame's grid and points *into* another frame.
"""

import math
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .filters import apply_separable_filter
from .images import FULL_FRAME, Window

LANCZOS_LOBES = 4


@lru_cache(maxsize=8)
def _get_pixel_grid(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the pixel coordinates (x, y), [2,H,W], and the frame size (width, height), [2,1,1]."""
    rows, columns = (torch.arange(side, dtype=torch.float32, device=device) for side in (height, width))
    coordinates = torch.stack(torch.meshgrid(columns, rows, indexing="xy"))
    return coordinates, coordinates[:, -1:, -1:] + 1


@lru_cache(maxsize=8)
def _get_sampling_grid(height: int, width: int, device: torch.device, density: int) -> tuple[Tensor, Tensor]:
    """Return the pixel coordinates [2,H,W] and the pixel size [2,1,1] in the normalized units of `grid_sample`."""
    coordinates, size = _get_pixel_grid(height, width, device)
    return (2 * coordinates + 1 / density) / size - 1, 2 / size


@lru_cache(maxsize=8)
def _get_flow_bounds(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the flows [2,H,W] from every pixel to the top left and the bottom right corner of the frame."""
    coordinates, size = _get_pixel_grid(height, width, device)
    return -0.5 - coordinates, size - 0.5 - coordinates


def _sample_along_flow(maps: Tensor, flow: Tensor, mode: str, density: int, window: Window) -> Tensor:
    """`maps` has `density` samples per flow pixel along both axes."""
    coordinates, pixel_size = _get_sampling_grid(*flow.shape[-2:], flow.device, density)
    grid = torch.addcmul(coordinates[..., *window], flow[..., *window], pixel_size).permute(0, 2, 3, 1)
    batch_size, height, width, _ = grid.shape
    # On a CPU, grid_sample uses one thread per batch item, so a single image is split into a batch of row bands.
    bands = math.gcd(height, torch.get_num_threads()) if maps.is_cpu and batch_size == 1 else 1
    maps, grid = maps.float().expand(batch_size * bands, -1, -1, -1), grid.reshape(batch_size * bands, -1, width, 2)
    sampled = F.grid_sample(maps, grid, mode=mode, padding_mode="border", align_corners=False)
    return sampled.unflatten(0, (batch_size, bands)).transpose(1, 2).flatten(2, 3)


def warp_backward(maps: Tensor, flow: Tensor, mode: str = "bilinear", window: Window = FULL_FRAME) -> Tensor:
    """Resample `maps` [B or 1,C,H,W] from the frame that `flow` points into, onto a `window` of the flow's grid."""
    return _sample_along_flow(maps, flow, mode, 1, window)


def oversample_map(maps: Tensor) -> Tensor:
    """Upsample [B,C,H,W] to [B,C,2H,2W] by Lanczos interpolation, with the original pixels at even positions."""
    distances = np.arange(2 * LANCZOS_LOBES) - LANCZOS_LOBES + 0.5
    weights = np.sinc(distances) * np.sinc(distances / LANCZOS_LOBES)
    half_pixel, identity = tuple((weights / weights.sum()).tolist()), (1.0,)
    x_shifted = apply_separable_filter(maps, half_pixel, identity)
    y_shifted = apply_separable_filter(maps, identity, half_pixel)
    phases = torch.stack([maps, x_shifted, y_shifted, apply_separable_filter(x_shifted, identity, half_pixel)], dim=2)
    return F.pixel_shuffle(phases.flatten(1, 2), 2)


def warp_oversampled(oversampled: Tensor, flow: Tensor, window: Window = FULL_FRAME) -> Tensor:
    """Warp a result of `oversample_map`, which avoids the interpolation blur of `warp_backward`."""
    return _sample_along_flow(oversampled, flow, "bicubic", 2, window)


def compose_flows(first: Tensor, second: Tensor) -> Tensor:
    """Compose the flows from A to B and from B to C into the flow from A to C."""
    return first + warp_backward(second, first)


def is_in_bounds(flow: Tensor) -> Tensor:
    """Return bool [B,1,H,W]: whether `flow` points inside the other frame."""
    min_flow, max_flow = _get_flow_bounds(*flow.shape[-2:], flow.device)
    is_inside = (flow > min_flow) & (flow < max_flow)
    return is_inside[:, :1] & is_inside[:, 1:]


def compute_visibility(flow: Tensor) -> Tensor:
    """Compute the paper's occlusion map (Appendix B): ones splatted along `flow`, clamped to 1.

    The result is [B,1,H,W] on the frame that `flow` points into, and 0 at pixels that receive no splat.
    """
    batch_size, _, height, width = flow.shape
    x, y = (flow + _get_pixel_grid(height, width, flow.device)[0]).unbind(1)
    # Out-of-bounds targets accumulate in a margin, which is cropped at the end.
    x, y = (x + 1).clamp(0, width + 1), (y + 1).clamp(0, height + 1)
    left, top, stride = x.floor(), y.floor(), width + 3
    corner, x_fraction, y_fraction = (top.long() * stride + left.long()).flatten(1), x - left, y - top
    # Fixed-point weights make the sum independent of order, so the result is deterministic on a GPU.
    total, scale = flow.new_zeros(batch_size, (height + 3) * stride), 4096
    for y_offset, y_weight in ((0, 1 - y_fraction), (stride, y_fraction)):
        for x_offset, x_weight in ((0, 1 - x_fraction), (1, x_fraction)):
            total.scatter_add_(1, corner + y_offset + x_offset, (scale * y_weight * x_weight).round().flatten(1))
    return (total.view(batch_size, 1, -1, stride)[..., 1 : height + 1, 1 : width + 1] / scale).clamp(max=1)


def compute_residual(frame: Tensor, warped: Tensor) -> Tensor:
    """Return the squared difference of two [B,C,H,W] images in [0, 1], averaged over channels: [B,1,H,W]."""
    return (frame - warped).square_().mean(dim=1, keepdim=True)
