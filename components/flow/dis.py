"""OpenCV's DIS optical flow, which needs no weights."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor

from .estimator import FlowEstimator

DIS_MIN_SIDE = 32  # pixels; OpenCV raises an error for smaller frames


class DisEstimator(FlowEstimator):
    """Dense inverse search (Kroeger et al., 2016) on the CPU. `DisFlow` wraps it as a pipeline component."""

    def __init__(self, finest_scale: int = 1, patch_stride: int = 3) -> None:
        self.config = {"finest_scale": finest_scale, "patch_stride": patch_stride}

    def estimate(self, on: Tensor, into: Tensor) -> Tensor:
        finest_scale, patch_stride = self.config["finest_scale"], self.config["patch_stride"]
        compute_flow = partial(compute_dis_flow, finest_scale=finest_scale, patch_stride=patch_stride)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # a single pair cannot saturate many cores
            flows = np.stack(list(pool.map(compute_flow, _to_grayscale_uint8(on), _to_grayscale_uint8(into))))
        return torch.from_numpy(flows).to(on.device).permute(0, 3, 1, 2).contiguous()

    def estimate_pairs(self, frames: Tensor, pairs: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        first, second = (self.encode(frames[list(indices)]) for indices in zip(*pairs, strict=True))
        return self.estimate_both_ways(first, second)


def compute_dis_flow(on: np.ndarray, into: np.ndarray, *, finest_scale: int, patch_stride: int) -> np.ndarray:
    """Return the float32 flow [H,W,2] from `on` to `into`, both grayscale uint8 [H,W]."""
    # Create an instance per call: reusing one across frame sizes can crash the process.
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    dis.setFinestScale(finest_scale)
    dis.setPatchStride(patch_stride)
    rows, columns = (max(0, DIS_MIN_SIDE - side) for side in on.shape)
    first, second = (cv2.copyMakeBorder(image, 0, rows, 0, columns, cv2.BORDER_REPLICATE) for image in (on, into))
    return dis.calc(first, second, np.empty(0, np.float32))[: on.shape[0], : on.shape[1]]


def _to_grayscale_uint8(frames: Tensor) -> np.ndarray:
    """Convert RGB [B,3,H,W] in [0, 1] to uint8 [B,H,W]."""
    red, green, blue = frames.float().unbind(1)
    gray = (0.299 * 255) * red + (0.587 * 255) * green + (0.114 * 255) * blue
    return gray.round().clamp(0, 255).byte().contiguous().cpu().numpy()


def get_stored_class_name(component: object) -> str:
    """Return the class name that flow caches and resume fingerprints hash. Both DIS classes are stored as "DisFlow"."""
    return "DisFlow" if type(component) is DisEstimator else type(component).__name__
