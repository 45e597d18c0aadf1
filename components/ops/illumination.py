"""Separation of illumination changes from content changes. Images are [B,3,H,W] in [0, 1]."""

from typing import NamedTuple

import torch
from torch import Tensor

from .filters import box_blur, downsample_map, gaussian_blur, resize_like

ILLUMINATION_FIT_BLOCKS = 32  # along the longer side; block means suppress sensor noise and small flow errors
MIN_VISIBLE_BLOCK_FRACTION = 0.1  # with fewer visible blocks, the fit is unreliable and the identity is returned
ILLUMINATION_FIT_ITERATIONS = 3  # of reweighted least squares, enough to reject moving objects
MIN_BLOCK_DEVIATION = 1 / 255  # blocks with a smaller error are never outliers
LOW_CONTRAST_STD = 0.02  # below this, contrast is mostly noise, so the gain is estimated from brightness
ILLUMINATION_DEAD_ZONE = 2 / 255  # smaller changes are noise and would cause flicker; twice this applies in full
MIN_INVERTIBLE_GAIN = 0.01  # a smaller gain destroys the image content
MAX_ILLUMINATION_RESIDUAL = 0.1  # a smooth difference above 25 levels is an object, not a reflection
SENSOR_NOISE_SIGMA = 0.8  # pixels; removes two thirds of the noise and preserves half the contrast of a 1-pixel line
ILLUMINATION_RESIDUAL_BLOCKS = 80  # along the longer side; the residual is low-pass filtered over three blocks


class ColorTransform(NamedTuple):
    """A global illumination change. A sunset is mostly gain; a flash or haze is mostly offset."""

    gain: Tensor  # [B,3,1,1]
    offset: Tensor  # [B,3,1,1]

    @classmethod
    def identity(cls, like: Tensor) -> "ColorTransform":
        return cls(like.new_ones(1, 3, 1, 1), like.new_zeros(1, 3, 1, 1))

    @property
    def mean_gain(self) -> Tensor:
        """The gain averaged over channels, [B,1,1,1]."""
        return self.gain.mean(dim=1, keepdim=True)

    def compose(self, other: "ColorTransform") -> "ColorTransform":
        return ColorTransform(self.gain * other.gain, other(self.offset))

    def invert(self) -> "ColorTransform":
        gain = 1 / self.gain.clamp(min=MIN_INVERTIBLE_GAIN)
        return ColorTransform(gain, -gain * self.offset)

    def __call__(self, image: Tensor) -> Tensor:
        """Apply the transform without clamping, so that it stays invertible."""
        return torch.addcmul(self.offset, image, self.gain)


def estimate_illumination(frame: Tensor, warped: Tensor, visibility: Tensor) -> ColorTransform:
    """Fit the transform that gives `warped` the mean and variance of `frame` where `visibility` [B,1,H,W] is 1.

    It matches moments because a regression would interpret every mismatch as a loss of contrast.
    """
    block_size = max(1, max(frame.shape[-2:]) // ILLUMINATION_FIT_BLOCKS)
    target, source, visibility = (downsample_map(maps, block_size).flatten(2) for maps in (frame, warped, visibility))
    is_visible = visibility > 0.75
    nan_mask = torch.where(is_visible, 0, torch.nan)
    difference = target - source + nan_mask
    error = difference - difference.nanmedian(dim=2, keepdim=True).values
    stacked = torch.stack(torch.broadcast_tensors(target, source))
    for _ in range(ILLUMINATION_FIT_ITERATIONS):
        squared_error = error.square().mean(dim=1, keepdim=True) + nan_mask
        median_error = squared_error.nanmedian(dim=2, keepdim=True).values + MIN_BLOCK_DEVIATION**2
        weights = (1 + squared_error / (4 * median_error)).pow(-2).nan_to_num()
        weights = weights / (weights.sum(dim=2, keepdim=True) + 1e-6)
        target_mean, source_mean = means = (stacked * weights).sum(dim=3, keepdim=True)
        target_variance, source_variance = ((stacked - means).square() * weights).sum(dim=3, keepdim=True)
        brightness_ratio = (target_mean + LOW_CONTRAST_STD) / (source_mean.clamp(min=0) + LOW_CONTRAST_STD)
        # The prior depends only on the contrast of `warped`: a white frame after a textured one has a gain of 0.
        prior = LOW_CONTRAST_STD**4 / (source_variance + LOW_CONTRAST_STD**2)
        gain = ((target_variance + prior * brightness_ratio**2) / (source_variance + prior)).sqrt()
        offset = target_mean - gain * source_mean
        error = target - (gain * source + offset)
    squared_change = ((gain - 1) * source + offset).square().mean(dim=1, keepdim=True)
    rms_change = (squared_change * weights).sum(dim=2, keepdim=True).sqrt()
    is_reliable = is_visible.float().mean(dim=2, keepdim=True) > MIN_VISIBLE_BLOCK_FRACTION
    strength = (rms_change / ILLUMINATION_DEAD_ZONE - 1).clamp(0, 1) * is_reliable
    return ColorTransform((1 + strength * (gain - 1))[..., None], (strength * offset)[..., None])


def compute_illumination_residual(difference: Tensor, max_residual: float) -> Tensor:
    """Return the low-frequency part of `difference` (soft reflections and shadows), clamped to ±`max_residual`."""
    block_size = max(4, max(difference.shape[-2:]) // ILLUMINATION_RESIDUAL_BLOCKS)
    blocks = downsample_map(difference.clamp(-max_residual, max_residual), block_size)
    return resize_like(box_blur(blocks, 1), difference)


def compute_prediction_error(frame: Tensor, warped: Tensor, max_residual: float = MAX_ILLUMINATION_RESIDUAL) -> Tensor:
    """Return the squared difference [B,1,H,W] after removing sensor noise and the illumination residual."""
    difference = frame - warped.clamp(0, 1)
    difference = difference - compute_illumination_residual(difference, max_residual)
    return gaussian_blur(difference, SENSOR_NOISE_SIGMA).square_().mean(dim=1, keepdim=True)
