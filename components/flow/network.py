"""Code common to FlowFormer and RAFT: a bounded processing resolution, cost maps and convex upsampling.

Shapes: B frames of H×W pixels become a grid of h×w cells of 8×8 pixels, and N = h·w.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from ..storage.manifest import wrap_with_overwrite_check
from .estimator import FlowEstimator

FLOW_CELL_SIZE = 8  # pixels
FLOW_MAX_AREA = 960 * 544  # pixels; memory use is quadratic in the area
FLOW_TOLERANCE = 0.01  # pixels
COST_WINDOW_RADIUS = 4  # cells
MAX_COSTS_PER_BATCH = 100_000_000  # cost map elements: 12 pairs of 480×272 in both directions


@dataclass(frozen=True)
class FlowPadding:
    """Resizes and pads frames for a network, and inverts that for their flow. Sizes are (height, width)."""

    original: tuple[int, int]
    scaled: tuple[int, int]
    padded: tuple[int, int]

    @classmethod
    def from_size(cls, height: int, width: int, *, min_side: int, max_area: int | None) -> "FlowPadding":
        """Pad to a multiple of the cell size and to `min_side`, or downsample if that would exceed `max_area`."""
        if max_area is not None and max_area < min_side**2:
            raise ValueError(f"`max_area` must be None or at least {min_side**2} pixels, got {max_area}.")
        rows, columns = (max(min_side, side + -side % FLOW_CELL_SIZE) for side in (height, width))
        if max_area is None or rows * columns <= max_area:
            return cls((height, width), (height, width), (rows, columns))
        exact_short_side = math.sqrt(max_area * min(height, width) / max(height, width))
        short_side = min(rows, columns, max(min_side, round(exact_short_side / FLOW_CELL_SIZE) * FLOW_CELL_SIZE))
        long_side = min(max(rows, columns), int(max_area // (short_side * FLOW_CELL_SIZE)) * FLOW_CELL_SIZE)
        rows, columns = (short_side, long_side) if height <= width else (long_side, short_side)
        return cls((height, width), (min(height, rows), min(width, columns)), (rows, columns))

    @property
    def margins(self) -> tuple[int, int, int, int]:
        """Left, right, top and bottom, in the order of `F.pad`."""
        rows, columns = self.padded[0] - self.scaled[0], self.padded[1] - self.scaled[1]
        return columns // 2, columns - columns // 2, rows // 2, rows - rows // 2

    def preprocess_frames(self, frames: Tensor) -> Tensor:
        """Convert RGB [B,3,*original] in [0, 1] to float32 [B,3,*padded] in [-1, 1]."""
        frames = frames.float()
        if self.scaled != self.original:
            frames = F.interpolate(frames, self.scaled, mode="bilinear", antialias=True)
        return F.pad(2 * frames - 1, self.margins, mode="replicate")

    def restore_flow(self, flow: Tensor) -> Tensor:
        """Convert `flow` [B,2,*padded] to [B,2,*original], rescaling its vectors to original pixels."""
        left, _, top, _ = self.margins
        height, width = self.scaled
        flow = flow[..., top : top + height, left : left + width]
        if self.scaled == self.original:
            return flow.contiguous()
        rescaled = flow[:, 0] * (self.original[1] / width), flow[:, 1] * (self.original[0] / height)
        return F.interpolate(torch.stack(rescaled, dim=1), self.original, mode="bilinear")


class EncodedFlowFrames(NamedTuple):
    features: Tensor  # [B,256,h,w], matched against the features of the other frame
    context: Tensor  # [B,256,h,w], conditions the flow that is defined on these frames
    padding: FlowPadding


class NetworkFlow(FlowEstimator, ModelMixin, ConfigMixin):
    """The base class of a network that computes all-pairs costs and then refines a flow iteratively.

    Pairs are batched up to MAX_COSTS_PER_BATCH. With a nonzero `tolerance` the batch size is 1, so that pairs stop
    independently. A subclass's constructor initializes the weights randomly. Its arguments are read on every call.

    Args:
        iterations: The maximum number of refinement steps per pair.
        tolerance: Stop when the largest update is below this many pixels at the processing resolution. 0 disables it.
        max_area: Larger frames are downsampled to this many pixels, and their flow is upsampled. None means no limit.
        half_precision: Run a float16 copy in the `balanced` and `fast` presets, falling back to float32 on overflow.
    """

    min_side: int
    _float16_copy: Any = None  # created by `with_limits` if `half_precision` is set
    save_pretrained = wrap_with_overwrite_check(ModelMixin.save_pretrained)
    save_config = wrap_with_overwrite_check(ConfigMixin.save_config)

    def _encode_features(self, frames: Tensor) -> Tensor:
        """Map RGB [B,3,H,W] in [-1, 1] to [B,256,h,w]."""
        raise NotImplementedError

    def _encode_context(self, frames: Tensor) -> Tensor:
        """Map RGB [B,3,H,W] in [-1, 1] to [B,256,h,w]."""
        raise NotImplementedError

    def _decode(self, costs: Tensor, context: Tensor, iterations: int) -> Tensor:
        """Map `costs` [B·N,1,h,w] and `context` [B,256,h,w] to a float32 flow [B,2,H,W] in pixels."""
        raise NotImplementedError

    @torch.no_grad()
    @apply_forward_hook
    def estimate(self, on: Tensor, into: Tensor, iterations: int | None = None) -> Tensor:
        """As `FlowEstimator.estimate`, in at most `iterations` steps (default: `config.iterations`)."""
        if on.shape != into.shape:
            raise ValueError(f"`on` and `into` must have the same shape, got {list(on.shape)} and {list(into.shape)}.")
        iterations, padding = self._resolve_iterations(iterations), self._compute_padding(on)
        first, into_features = self.encode(on), self._run_encoder(self._encode_features, into, padding)
        return padding.restore_flow(self._compute_flows(first.features, into_features, first.context, iterations))

    @torch.no_grad()
    @apply_forward_hook
    def encode(self, frames: Tensor) -> EncodedFlowFrames:
        padding = self._compute_padding(frames)
        features = self._run_encoder(self._encode_features, frames, padding)
        return EncodedFlowFrames(features, self._run_encoder(self._encode_context, frames, padding), padding)

    @torch.no_grad()
    @apply_forward_hook
    def estimate_both_ways(self, first: EncodedFlowFrames, second: EncodedFlowFrames) -> tuple[Tensor, Tensor]:
        if first.padding != second.padding or len(first.features) != len(second.features):
            raise ValueError("`first` and `second` must be encoded from the same shape with the same `max_area`.")
        on, into = torch.cat([first.features, second.features]), torch.cat([second.features, first.features])
        flows = self._compute_flows(on, into, torch.cat([first.context, second.context]), self._resolve_iterations())
        forward, backward = first.padding.restore_flow(flows).chunk(2)
        return forward, backward

    def estimate_pairs(self, frames: Tensor, pairs: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        if self._float16_copy is not None:
            forward, backward = self._float16_copy.estimate_pairs(frames, pairs)
            if (forward + backward).isfinite().all():
                return forward, backward
            self._float16_copy = None  # these weights overflow in float16
        features, context, padding = self.encode(frames)
        first, second = (
            EncodedFlowFrames(features[indices], context[indices], padding)
            for indices in torch.tensor(pairs, device=frames.device).T
        )
        return self.estimate_both_ways(first, second)

    def with_limits(self, *, max_area: int, iterations: int) -> Self:
        clone: Any = copy.copy(self)  # the same weights with a separate config
        max_area = max(min(max_area, self.config.max_area or max_area), self.min_side**2)
        # The convergence check synchronizes with the GPU, which costs more than it saves at so few iterations.
        clone.register_to_config(max_area=max_area, iterations=min(iterations, self.config.iterations), tolerance=0)
        vars(clone).pop("_float16_copy", None)
        if self.config.half_precision and self.dtype == torch.float32:
            vars(clone)["_float16_copy"] = copy.deepcopy(clone).half()  # a submodule would be added to `self` too
        return clone

    def _run_encoder(self, encoder: Callable[[Tensor], Tensor], frames: Tensor, padding: FlowPadding) -> Tensor:
        batches = frames.split(_compute_flow_batch_size(math.prod(padding.padded) // FLOW_CELL_SIZE**2))
        return torch.cat([encoder(padding.preprocess_frames(batch).to(self.dtype)) for batch in batches])

    def _compute_flows(self, on: Tensor, into: Tensor, context: Tensor, iterations: int) -> Tensor:
        """Map features and context, all [B,256,h,w], to flow [B,2,H,W]."""
        batch_size = 1 if self.config.tolerance else _compute_flow_batch_size(math.prod(on.shape[-2:]))
        batches = zip(on.split(batch_size), into.split(batch_size), context.split(batch_size), strict=True)
        return torch.cat([self._decode(compute_all_pairs_costs(a, b), guide, iterations) for a, b, guide in batches])

    def _resolve_iterations(self, iterations: int | None = None) -> int:
        iterations = self.config.iterations if iterations is None else iterations
        if iterations < 1:
            raise ValueError(f"`iterations` must be at least 1, got {iterations}.")
        return iterations

    def _compute_padding(self, frames: Tensor) -> FlowPadding:
        if frames.ndim != 4 or frames.shape[1] != 3 or not frames.numel() or not frames.is_floating_point():
            raise ValueError(f"Frames must be float RGB [B,3,H,W] in [0, 1], got {frames.dtype} {list(frames.shape)}.")
        return FlowPadding.from_size(*frames.shape[-2:], min_side=self.min_side, max_area=self.config.max_area)


def _compute_flow_batch_size(cell_count: int) -> int:
    """The lower bound on `cell_count` limits batches of small frames, whose per-cell activations dominate memory."""
    return max(1, MAX_COSTS_PER_BATCH // max(cell_count, 2000) ** 2)


def make_cell_grid(size: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the float32 (x, y) coordinates [h,w,2] of a grid of `size` (h, w)."""
    rows, columns = (torch.arange(side, dtype=torch.float32, device=device) for side in size)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)


def compute_all_pairs_costs(on: Tensor, into: Tensor) -> Tensor:
    """Map features [B,C,h,w] to [B·N,1,h,w]: the dot product of every cell of `on` with every cell of `into`.

    The result is float32, because `grid_sample` needs coordinates in the map's dtype and float16 would round them.
    """
    return (on.flatten(2).mT.float() @ into.flatten(2).float()).view(-1, 1, *into.shape[-2:])


def sample_cost_windows(costs: Tensor, centers: Tensor) -> Tensor:
    """Sample `costs` [B·N,1,h',w'] at 9×9 points around the (x, y) `centers` [B,h,w,2], giving [B,81,h,w]."""
    offsets = torch.arange(0.5 - COST_WINDOW_RADIUS, 1 + COST_WINDOW_RADIUS, device=costs.device)
    positions = (centers.reshape(-1, 2, 1) + offsets).unbind(1)
    x, y = (position * (2 / side) - 1 for position, side in zip(positions, costs.shape[:1:-1], strict=True))
    # Both networks were trained with windows in x-major order.
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[:, None]), dim=-1)
    return F.grid_sample(costs, grid, align_corners=False).view(*centers.shape[:3], -1).permute(0, 3, 1, 2)


def has_flow_converged(update: Tensor, tolerance: float) -> bool:
    """Whether every component of `update` [B,2,h,w], which is in cells, is below `tolerance` pixels.

    It tests the maximum, because the mean would hide a small object that has not converged.
    """
    return tolerance > 0 and FLOW_CELL_SIZE * update.abs().max().item() < tolerance


def upsample_convex(flow: Tensor, logits: Tensor) -> Tensor:
    """Upsample `flow` [B,2,h,w] in cells to float32 [B,2,H,W] in pixels. `logits` [B,576,h,w] weight 3×3 cells."""
    height, width = flow.shape[-2:]
    weights = logits.float().reshape(-1, 1, 9, FLOW_CELL_SIZE**2, height, width).softmax(dim=2)
    neighbors = F.unfold(FLOW_CELL_SIZE * flow, kernel_size=3, padding=1).view(-1, 2, 9, 1, height, width)
    return F.pixel_shuffle((weights * neighbors).sum(dim=2).flatten(1, 2), FLOW_CELL_SIZE)
