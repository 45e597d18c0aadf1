"""Image filters on float [B,C,H,W] tensors, with replicate padding at the border."""

import math
from functools import lru_cache

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Taps = tuple[float, ...]


@lru_cache(maxsize=256)
def _get_filter_kernel(taps: Taps, plane_count: int, device: torch.device) -> Tensor:
    return torch.tensor(taps, device=device).repeat(plane_count, 1, 1, 1)


def apply_separable_filter(maps: Tensor, x_taps: Taps, y_taps: Taps) -> Tensor:
    """Filter along x, then y. An even-length kernel has one more tap after its anchor pixel than before it."""
    # On a CPU, conv2d with so few channels is ten times slower than OpenCV.
    filter_planes = filter_with_opencv if maps.is_cpu else filter_with_conv2d
    return filter_planes(maps.detach().float().flatten(0, 1), x_taps, y_taps).view(maps.shape)


def filter_with_opencv(planes: Tensor, x_taps: Taps, y_taps: Taps) -> Tensor:
    result, anchor = torch.empty(planes.shape), ((len(x_taps) - 1) // 2, (len(y_taps) - 1) // 2)
    kernels = np.array(x_taps, np.float32), np.array(y_taps, np.float32)
    for plane, target in zip(planes.contiguous().numpy(), result.numpy(), strict=True):
        cv2.sepFilter2D(plane, -1, *kernels, dst=target, anchor=anchor, borderType=cv2.BORDER_REPLICATE)
    return result


def filter_with_conv2d(planes: Tensor, x_taps: Taps, y_taps: Taps) -> Tensor:
    groups = max(2, len(planes))  # a single group dispatches to cuDNN, which rounds to TF32 and replans for every size
    margins = (len(x_taps) - 1) // 2, len(x_taps) // 2, (len(y_taps) - 1) // 2, len(y_taps) // 2
    result = F.pad(planes.expand(1, groups, -1, -1), margins, mode="replicate").contiguous()
    result = F.conv2d(result, _get_filter_kernel(x_taps, groups, planes.device), groups=groups)
    result = F.conv2d(result, _get_filter_kernel(y_taps, groups, planes.device).view(groups, 1, -1, 1), groups=groups)
    return result[0, : len(planes)]


def gaussian_blur(maps: Tensor, sigma: float) -> Tensor:
    """`sigma` is in pixels. The kernel radius is 2.5 × `sigma`."""
    if sigma == 0:
        return maps
    taps = tuple(cv2.getGaussianKernel(2 * math.ceil(2.5 * sigma) + 1, sigma).ravel().tolist())
    return apply_separable_filter(maps, taps, taps)


def box_blur(maps: Tensor, radius: int) -> Tensor:
    taps = (1 / (2 * radius + 1),) * (2 * radius + 1)
    return apply_separable_filter(maps, taps, taps)


def dilate_mask(region: Tensor, radius: int) -> Tensor:
    """Dilate the bool `region` by `radius` pixels with a square kernel."""
    return box_blur(region.float(), radius) > 0


def feather_mask(region: Tensor, width: int) -> Tensor:
    """Return an opacity that is 1 on the bool `region` and falls to 0 over `width` pixels around it."""
    return box_blur(dilate_mask(region, width // 2).float(), width // 2).maximum(region)


def downsample_map(maps: Tensor, factor: int) -> Tensor:
    return F.avg_pool2d(maps, factor, ceil_mode=True) if factor > 1 else maps


def resize_map(maps: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resize bilinearly to `shape`, a (height, width)."""
    planes = maps.flatten(0, 1)[:, None]  # a CPU resizes single-channel planes twice as fast as color images
    return F.interpolate(planes, shape, mode="bilinear").view(*maps.shape[:2], *shape)


def resize_like(maps: Tensor, like: Tensor) -> Tensor:
    return resize_map(maps, like.shape[-2:])


def fill_push_pull(values: Tensor, weights: Tensor) -> Tensor:
    """Preserve `values` where `weights` [B,1,H,W] is 1, and interpolate the other pixels smoothly from those."""
    if max(values.shape[-2:]) == 1:
        return values
    coarse_weights = downsample_map(weights, 2)
    coarse = downsample_map(values * weights, 2) / coarse_weights.clamp(min=1e-8)
    return resize_like(fill_push_pull(coarse, (2 * coarse_weights).clamp(max=1)), values).lerp(values, weights)
