"""An optical flow with its visibility map."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.filters import resize_map
from ..ops.warping import warp_backward

FLOW_DISCONTINUITY_THRESHOLD = 0.3  # pixels; interpolating across a larger step is wrong for both surfaces


class FlowField(NamedTuple):
    """The correspondence from one frame to another, on the grid of the first."""

    flow: Tensor  # [B,2,H,W], pointing into the other frame
    visibility: Tensor  # [B,1,H,W] in [0, 1], the paper's O: 0 where the pixel is occluded in the other frame

    @classmethod
    def concatenate(cls, fields: Iterable["FlowField"]) -> "FlowField":
        return cls(*map(torch.cat, zip(*fields, strict=True)))

    def split_batch(self) -> list["FlowField"]:
        return list(map(FlowField, self.flow.split(1), self.visibility.split(1)))

    def compose(self, other: "FlowField") -> "FlowField":
        """Compose this field, from A to B, with `other`, from B to C, into the field from A to C."""
        flow, visibility = warp_backward(torch.cat(other, dim=1), self.flow).split([2, 1], dim=1)
        return FlowField(self.flow + flow, self.visibility.minimum(visibility))

    def resize(self, shape: tuple[int, ...]) -> "FlowField":
        """Resample to `shape`, a (height, width), using the nearest neighbor at flow discontinuities."""
        height, width = self.flow.shape[-2:]
        if (height, width) == shape:
            return self
        flow, nearest = resize_map(self.flow, shape), F.interpolate(self.flow, shape, mode="nearest-exact")
        is_discontinuous = (flow - nearest).abs_().sum(dim=1, keepdim=True) > FLOW_DISCONTINUITY_THRESHOLD
        flow = torch.where(is_discontinuous, nearest, flow)
        flow[:, 0].mul_(shape[1] / width)
        flow[:, 1].mul_(shape[0] / height)
        return FlowField(flow, resize_map(self.visibility, shape))
