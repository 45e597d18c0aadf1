"""Error concealment, for regions that no reference predicts.

Such a region is replaced by the source, mapped through a color lookup table (LUT) that is fitted to a keyframe. It
lacks the style's texture, but has the source's shapes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.filters import gaussian_blur
from ..propagation.warped_frame import WarpedFrame

LUT_SIZE = 12  # bins per color axis
LUT_SAMPLE_STRIDE = 2  # pixels
LUT_PRIOR_WEIGHT = 1e-5  # of the long tail of the smoothing kernel, which fills the colors that no keyframe has
CONCEALMENT_SIGMA = 0.8  # pixels; keeps sensor noise out of the result


def fit_color_lut(keyframe: WarpedFrame) -> Tensor:
    """[1,3,S,S,S]: the mean stylized color for each source color, indexed by (blue, green, red)."""
    stylized, source, visibility = (
        maps[0, :, ::LUT_SAMPLE_STRIDE, ::LUT_SAMPLE_STRIDE].flatten(1) for maps in keyframe
    )
    red, green, blue = (source.clamp(0, 1) * (LUT_SIZE - 1)).round().long()
    # Integers sum identically in any order, which makes the result deterministic on a GPU.
    values = (255 * torch.cat([stylized * visibility, visibility])).round().long()
    sums = values.new_zeros(4, LUT_SIZE**3).index_add_(1, (blue * LUT_SIZE + green) * LUT_SIZE + red, values)
    table = sums.view(4, LUT_SIZE, LUT_SIZE, LUT_SIZE).float()
    bins = torch.arange(LUT_SIZE, device=table.device)
    distances = (bins[:, None] - bins).abs()
    kernel = (-distances.square().float()).exp() + LUT_PRIOR_WEIGHT / (1 + distances)
    for _ in range(3):  # each product filters one axis, and three rotations restore their order
        table = table.movedim(1, -1) @ kernel
    return (table[:3] / table[3:].clamp(min=1e-20))[None]


def apply_color_lut(lut: Tensor, source: Tensor) -> Tensor:
    """`source` is [1,3,H,W] in [0, 1]."""
    grid = (2 * gaussian_blur(source, CONCEALMENT_SIGMA) - 1).permute(0, 2, 3, 1)[:, None]
    return F.grid_sample(lut, grid, padding_mode="border", align_corners=True)[:, :, 0]
