"""Stylized frames, warped together with their sources."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..flow.distortion import compute_roughness
from ..flow.field import FlowField
from ..ops.filters import fill_push_pull, gaussian_blur
from ..ops.illumination import ColorTransform, estimate_illumination
from ..ops.warping import oversample_map, warp_backward, warp_oversampled
from .presets import Preset

MAX_ILLUMINATION_GAIN = 2.2  # a scene that brightens by more than a stop shows content that was not generated
MAX_SMOOTH_ROUGHNESS = 0.2  # pixels of flow roughness that cause no aliasing
ANTIALIAS_SIGMA = 0.8  # pixels; about the blur of an edge in camera footage


class WarpedFrame(NamedTuple):
    """All are [B,C,H,W] in [0, 1], on one frame's grid. Illumination compensation may take the images above 1."""

    stylized: Tensor  # C = 3
    warped_source: Tensor  # C = 3: the source after the same warps and blends; its error estimates that of `stylized`
    visibility: Tensor  # C = 1: 0 where `stylized` is invalid

    def lerp(self, other: "WarpedFrame", weight: Tensor | float) -> "WarpedFrame":
        return WarpedFrame(*(start.lerp(end, weight) for start, end in zip(self, other, strict=True)))

    def fill_occlusions(self) -> "WarpedFrame":
        return WarpedFrame(*(fill_push_pull(image, self.visibility) for image in self[:2]), self.visibility)  # type: ignore[call-arg]

    def compensate_illumination(
        self, source: Tensor, *, source_only: bool = False
    ) -> tuple["WarpedFrame", ColorTransform]:
        """Match the illumination of `source`, and also return the transform that was applied."""
        change = estimate_illumination(source, self.warped_source, self.visibility)
        stylized = self.stylized if source_only else change(self.stylized)
        visibility = self.visibility * (change.mean_gain < MAX_ILLUMINATION_GAIN)
        return WarpedFrame(stylized, change(self.warped_source), visibility), change

    def compensate_by_preset(self, source: Tensor, preset: Preset) -> tuple["WarpedFrame", ColorTransform]:
        if not preset.track_source_changes:
            return self, ColorTransform.identity(source)
        return self.compensate_illumination(source, source_only=preset.blind_painter)


class ImageWarper:
    """Warps one image [1,C,H,W] along any number of flows. With `sharp`, it is oversampled once."""

    def __init__(self, image: Tensor, *, sharp: bool) -> None:
        self._image, self._is_sharp = oversample_map(image) if sharp else image, sharp

    def __call__(self, flow: Tensor) -> Tensor:
        if not self._is_sharp:
            return warp_backward(self._image, flow)
        # A flow discontinuity leaves a jagged edge, which later frames would inherit.
        warped, weight = (
            warp_oversampled(self._image, flow),
            compute_roughness(flow).sub_(MAX_SMOOTH_ROUGHNESS).clamp_(0, 1),
        )
        return warped.lerp_(gaussian_blur(warped, ANTIALIAS_SIGMA), weight)


class FrameWarper:
    def __init__(self, frame: WarpedFrame, *, sharp: bool) -> None:
        self._warp_images, self._visibility = ImageWarper(torch.cat(frame[:2], dim=1), sharp=sharp), frame.visibility

    def __call__(self, field: FlowField) -> WarpedFrame:
        stylized, warped_source = self._warp_images(field.flow).chunk(2, dim=1)
        return WarpedFrame(stylized, warped_source, field.visibility * warp_backward(self._visibility, field.flow))
