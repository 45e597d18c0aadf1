"""Dissolve detection.

In a dissolve each pixel changes too little for the inpainting mask. But motion, reflections and passing objects leave
much of a frame correlated with its reference, and a dissolve leaves none of it so.
"""

from torch import Tensor

from ..ops.filters import downsample_map
from .warped_frame import WarpedFrame

DISSOLVE_GRID_SIZE = 80  # cells along the longer side; their means are free of sensor noise
DISSOLVE_BLOCK_SIZE = 8  # cells per side of the blocks that are compared
MIN_BLOCK_CONTRAST = 0.02  # standard deviation; a flatter block is uninformative
MIN_UNCHANGED_BLOCK_FRACTION = 0.25  # with fewer unchanged blocks, the whole frame has changed
DISSOLVE_VARIANCE_RATIO = 0.08  # action footage stays below 0.03, and a third of a dissolve exceeds this
DISSOLVE_HOLD_FRAMES = 36  # for which a dissolve is assumed to continue, since its end is too faint to detect


def is_dissolving(source: Tensor, reference: WarpedFrame) -> Tensor:
    """Bool [B]: whether `source` [B,3,H,W] differs everywhere from the illumination-compensated `reference`."""
    cell_size = max(1, max(source.shape[-2:]) // DISSOLVE_GRID_SIZE)
    current, previous, visibility = (downsample_map(maps, cell_size) for maps in (source, *reference[1:]))
    is_visible = (visibility > 0.75).float()
    visible_fraction = downsample_map(is_visible, DISSOLVE_BLOCK_SIZE)

    def compute_block_variance(maps: Tensor) -> Tensor:
        mean, mean_square = (
            downsample_map(moment * is_visible, DISSOLVE_BLOCK_SIZE) / visible_fraction
            for moment in (maps, maps.square())
        )
        return (mean_square - mean.square()).mean(dim=1, keepdim=True)

    total = compute_block_variance(current) + compute_block_variance(previous)
    is_valid = (visible_fraction > 0.5) & (total > 2 * MIN_BLOCK_CONTRAST**2)
    # The variance ratio is 1 for unrelated images.
    is_changed = is_valid & (compute_block_variance(current - previous) > DISSOLVE_VARIANCE_RATIO * total)
    valid, changed = (mask.flatten(1).float().mean(dim=1) for mask in (is_valid, is_changed))
    return (changed > (1 - MIN_UNCHANGED_BLOCK_FRACTION) * valid) & (valid > MIN_UNCHANGED_BLOCK_FRACTION)
