"""Illumination changes with an illumination-invariant painter.

A model that is conditioned only on edges or depth ignores the source's brightness, so its new pixels would not match
compensated old ones. Instead, stylized pixels are stored as generated, and each output frame is multiplied by the
shot's illumination: the color transform accumulated since its first frame.
"""

from collections.abc import Sequence

from torch import Tensor

from ..ops.illumination import ColorTransform
from ..ops.warping import is_in_bounds
from .warped_frame import MAX_ILLUMINATION_GAIN

ILLUMINATION_DECAY = 0.5  # toward the identity, per frame area of new content; otherwise auto-exposure accumulates
FADE_IN_LEVEL = 0.1  # a frame whose maximum is lower is the start of a fade-in


def compute_initial_illumination(source: Tensor) -> ColorTransform:
    """The identity, unless `source` [1,3,H,W] is nearly black."""
    gain, offset = ColorTransform.identity(source)
    return ColorTransform(gain * (source.max() / FADE_IN_LEVEL).clamp(max=1), offset)


def update_shot_illumination(illumination: ColorTransform, change: ColorTransform, flow: Tensor) -> ColorTransform:
    """Compose with `change`, decaying by the area that `flow` reveals. An excessive gain resets it."""
    gain, offset = illumination.compose(change)
    new_area = 1 - is_in_bounds(flow).float().mean(dim=(2, 3), keepdim=True)
    retention = (1 - ILLUMINATION_DECAY * new_area) * (change.mean_gain < MAX_ILLUMINATION_GAIN)
    decayed = ColorTransform(gain**retention, offset * retention)
    # Generated frames are already well exposed, and a gain above 1 would clip them.
    return ColorTransform(*(term / decayed.mean_gain.clamp(min=1) for term in decayed))


def interpolate_shot_illumination(
    estimates: Sequence[ColorTransform], changes: Sequence[ColorTransform], time_weight: Tensor
) -> ColorTransform:
    """Blend a frame's `estimates` from the previous and the next keyframe, given the `changes` since each."""
    previous, following = ((change.mean_gain < MAX_ILLUMINATION_GAIN) + 1e-3 for change in changes)
    weight = time_weight * following / (time_weight * following + (1 - time_weight) * previous)
    return ColorTransform(*(first.lerp(second, weight) for first, second in zip(*estimates, strict=True)))
