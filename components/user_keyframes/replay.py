"""Recovering the painter's results from the exported frames of an earlier run. Tensors are [1,3,H,W] in [0, 1]."""

import numpy as np
from torch import Tensor

from ..footage.source_frames import SourceFrame
from ..ops.filters import fill_push_pull
from ..ops.illumination import estimate_illumination
from ..ops.images import to_tensor

MIN_RECOVERABLE_OPACITY = 0.1  # of a mask; below it, unblending amplifies the 8-bit rounding too much


def recover_stylized_frame(frame: SourceFrame, exported: np.ndarray, source: Tensor) -> Tensor:
    """Undo the blend of `exported` over `source` through the edit mask, at the processing resolution."""
    stylized = to_tensor(frame.to_processing_size(exported), source.device)
    if frame.edit_mask is None:
        return stylized
    opacity = to_tensor(frame.to_processing_size(frame.edit_mask), source.device)
    unblended = source + (stylized - source) / opacity.clamp(min=MIN_RECOVERABLE_OPACITY)
    return fill_push_pull(unblended, (opacity > MIN_RECOVERABLE_OPACITY).float())


def recover_repair_patch(predicted: Tensor, exported: Tensor, opacity: Tensor) -> Tensor:
    """Return the image that, blended over `predicted` with `opacity` [1,1,H,W], reproduces `exported`.

    A color grade that has since been applied to the keyframes is applied to the patch too.
    """
    exported = estimate_illumination(predicted, exported, 1 - opacity.ceil())(exported)
    return predicted + (exported - predicted) / opacity.clamp(min=1e-3)
