"""Depth maps with a consistent scale and shift throughout a shot."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..flow.dis import DisEstimator
from ..ops.images import resize_image, scale_to_area, to_image, to_tensor
from ..ops.warping import compose_flows, compute_residual, is_in_bounds, warp_backward
from ..propagation.painter import PaintRequest

DEPTH_HEADROOM = 0.1  # fraction of the output range into which depths nearer than the first frame's are compressed
MIN_DEPTH_CONTRAST = 6  # 8-bit levels; below this in the first frame (a fade-in), frames are normalized independently
DEPTH_FIT_AREA = 192 * 108  # pixels; sufficient to fit two parameters
MIN_DEPTH_OVERLAP = 0.25  # fraction of a frame
MAX_OVERLAP_RESIDUAL = (24 / 255) ** 2  # permissive, because forward-backward consistency is also required
DEPTH_FIT_ITERATIONS = 5  # of reweighted least squares, which rejects objects that moved in depth


class ShotDepthEstimator:
    """Removes the per-frame scale and shift ambiguity of a monocular depth model.

    Both are fitted on the overlap with the shot's first frame or, if that is too small, with the last keyframe.
    Per-frame normalization would change every pixel whenever a near object entered the view.

    Args:
        estimate_depth: Maps uint8 [H,W,3] to raw inverse depth, [1,h,w] at any resolution.
        name: The key prefix of the anchors in the shot's state, which checkpoints include.
    """

    def __init__(self, estimate_depth: Callable[[np.ndarray], Tensor], name: str = "depth") -> None:
        self._estimate_depth, self._first_key, self._last_key = estimate_depth, f"{name}.first", f"{name}.last"

    def __call__(self, request: PaintRequest) -> np.ndarray:
        shot, state, depth = request.shot, request.shot.kept, self._estimate_normalized_depth(request.source)
        if shot.first_frame.std() >= MIN_DEPTH_CONTRAST:
            if self._first_key not in state:
                first = depth if request.index == shot.start else self._estimate_normalized_depth(shot.first_frame)
                state[self._first_key] = _make_depth_anchor(shot.first_frame, first).numpy(force=True)
            if request.index != shot.start:
                current, keys = _make_depth_anchor(request.source, depth), (self._first_key, self._last_key)
                fits = (_fit_depth(current, torch.from_numpy(state[key]).contiguous()) for key in keys if key in state)
                scale, shift = next(filter(None, fits), (1, 0))
                depth = scale * depth + shift
                if not request.is_repair:
                    current[:, 3:] = scale * current[:, 3:] + shift
                    state[self._last_key] = current.numpy(force=True)
        depth = (1 - DEPTH_HEADROOM) * depth
        excess = (depth - (1 - DEPTH_HEADROOM)).clamp(min=0)
        depth = depth - excess + DEPTH_HEADROOM * excess / (excess + DEPTH_HEADROOM)
        return to_image(F.interpolate(depth, request.source.shape[:2], mode="bilinear"))

    def _estimate_normalized_depth(self, image: np.ndarray) -> Tensor:
        depth = self._estimate_depth(image).float()[None]
        return (depth - depth.min()) / (depth.max() - depth.min()).clamp(min=1e-6)


def _make_depth_anchor(image: np.ndarray, depth: Tensor) -> Tensor:
    """Downsample to [1,4,h,w]: RGB and inverse depth. A stored depth spans 0 (far) to 1 in the shot's first frame."""
    shape = min(image.shape[:2], scale_to_area(image.shape, DEPTH_FIT_AREA))
    return torch.cat([to_tensor(resize_image(image, shape), "cpu"), F.interpolate(depth.cpu(), shape, mode="area")], 1)


def _fit_depth(current: Tensor, anchor: Tensor) -> tuple[float, float] | None:
    """Return the scale and shift from the depth of `current` to that of `anchor`; None if the overlap is too small."""
    forward, backward = DisEstimator().estimate_both_ways(current[:, :3], anchor[:, :3])
    overlap = (
        is_in_bounds(forward)
        & (compose_flows(forward, backward).norm(dim=1, keepdim=True) < 1)
        & (compute_residual(current[:, :3], warp_backward(anchor[:, :3], forward)) < MAX_OVERLAP_RESIDUAL)
    )
    if overlap.float().mean() < MIN_DEPTH_OVERLAP:
        return None
    source, target = current[:, 3:][overlap].double(), warp_backward(anchor[:, 3:], forward)[overlap].double()
    basis, weights = torch.stack([source, torch.ones_like(source)]), torch.ones_like(source)
    # A weak prior toward scale 1, which is otherwise undetermined if the overlap has constant depth.
    prior = torch.tensor([1e-7, 0]).double() * len(source)
    for _ in range(DEPTH_FIT_ITERATIONS):
        fit = torch.linalg.solve((basis * weights) @ basis.T + prior.diag(), (basis * weights) @ target + prior)
        error = (fit @ basis - target).abs()
        weights = 1 / (1 + (error / (2 * error.median() + 1e-4)) ** 2) ** 2
    scale, shift = fit.tolist()
    return (scale, shift) if scale > 0 else None
