"""The interface of flow estimators."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor


class FlowEstimator:
    """Subclass this and implement `estimate`. Overriding the other methods is an optional optimization."""

    def estimate(self, on: Tensor, into: Tensor) -> Tensor:
        """Estimate the flow from `on` to `into`: the offset of every pixel of `on` to its position in `into`.

        Both are RGB [B,3,H,W] in [0, 1]. The result is float32 [B,2,H,W], (dx, dy) in pixels, on the same device.
        """
        raise NotImplementedError

    def with_limits(self, *, max_area: int, iterations: int) -> Self:
        """Return an estimator limited to `max_area` pixels and `iterations` refinement steps, if it has such limits."""
        return self

    def encode(self, frames: Tensor) -> Any:
        """Compute per-frame features. This runs once per frame, regardless of how many pairs contain it."""
        return frames

    def estimate_both_ways(self, first: Any, second: Any) -> tuple[Tensor, Tensor]:
        """Return the flows from `first` to `second` and from `second` to `first`, both results of `encode`."""
        return self.estimate(first, second), self.estimate(second, first)

    def estimate_pairs(self, frames: Tensor, pairs: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        """Return forward and backward flows [P,2,H,W] for P index `pairs` into `frames`. The engine calls this."""
        encoded = {index: self.encode(frames[index, None]) for index in sorted({*chain(*pairs)})}
        forward, backward = zip(*(self.estimate_both_ways(encoded[a], encoded[b]) for a, b in pairs), strict=True)
        return torch.cat(forward), torch.cat(backward)


def get_flow_device(estimator: FlowEstimator | None) -> torch.device:
    """Return the device of the estimator's weights, or the CPU if it has none."""
    return getattr(estimator, "device", torch.device("cpu"))
