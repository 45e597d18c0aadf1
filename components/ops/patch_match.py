"""Guided texture synthesis: PatchMatch (Barnes et al., 2009) in the search-and-vote loop of StyLit and EbSynth
(Fišer et al., 2016; Jamriška et al., 2019).

Every output patch is the example patch that best matches both the target's guide and the current stylized output.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .filters import downsample_map

PATCH_SIZE = 6  # pixels
PATCH_STRIDE = 2  # pixels between target patches, so that nine patches vote on every pixel
PATCH_PADDING = (2, 3, 2, 3)  # the extent of a patch around its anchor pixel: left, right, top, bottom
PATCH_COARSEST_AREA = 10_000  # example pixels at the coarsest level, where the search is exhaustive
PATCH_STYLE_WEIGHT = 0.25  # relative to the guide. Higher values erase thin structures such as limbs


class GuidedImage(NamedTuple):
    guide: Tensor  # [1,3,H,W] in [0, 1]
    style: Tensor  # [1,3,H,W] in [0, 1], the stylized image
    context: Tensor  # [1,C,H,W], smooth auxiliary guides that are compared only at the patch center


class PatchTable(NamedTuple):
    """The patches of an example downsampled by `factor`."""

    factor: int
    shape: tuple[int, ...]  # height and width
    patch_rows: Tensor  # `_unfold_patch_rows` of the guide and style channels
    context: Tensor  # [H·W,C]


def build_patch_pyramid(example: GuidedImage) -> list[PatchTable]:
    """Return one table per level, coarsest first."""
    max_level, tables = max(0, math.ceil(math.log(example.guide[0, 0].numel() / PATCH_COARSEST_AREA, 4))), []
    for factor in (2**level for level in range(max_level, -1, -1)):
        features, context = _compute_patch_features(example, factor)
        context = context[0].flatten(1).T.contiguous()
        tables.append(PatchTable(factor, features.shape[-2:], _unfold_patch_rows(features), context))
    return tables


def _compute_patch_features(image: GuidedImage, factor: int) -> tuple[Tensor, Tensor]:
    """Return the guide and style channels [1,6,h,w] and the context, downsampled and weighted for the patch cost."""
    guide, style, context = (downsample_map(maps, factor) for maps in image)
    return torch.cat([guide, PATCH_STYLE_WEIGHT * style], dim=1), PATCH_SIZE * context


def synthesize_patches(example: Sequence[PatchTable], target: GuidedImage, holes: Tensor) -> tuple[Tensor, Tensor]:
    """Fill the bool `holes` [1,1,H,W] of `target`. Return the stylized image and the guide from the same patches."""
    generator, field = torch.Generator(holes.device).manual_seed(0), None
    for table in example:
        level = _PatchMatchLevel(table, target, downsample_map(holes.float(), table.factor) > 0, generator)
        field = level.search_exhaustively() if field is None else level.upsample_field(field)
        field = level.refine_field(field)  # a second iteration gives no visible improvement
    assert field is not None
    guide, style = level.average_patches(field).chunk(2, dim=1)
    return style / PATCH_STYLE_WEIGHT, guide


class _PatchMatchLevel:
    """One pyramid level. A nearest-neighbor `field` is long [h,w,2]: the example (y, x) for every target patch."""

    def __init__(self, example: PatchTable, target: GuidedImage, holes: Tensor, generator: torch.Generator) -> None:
        self.generator, self.holes = generator, holes
        self.patch_rows, self.context, self.width = example.patch_rows, example.context, example.shape[1]
        self.max_position = torch.tensor(example.shape, device=holes.device) - 1
        self.features, context = _compute_patch_features(target, example.factor)
        is_active = F.max_pool2d(F.pad(holes.float(), PATCH_PADDING), PATCH_SIZE, PATCH_STRIDE)[0, 0] > 0
        self.grid_shape, self.active = is_active.shape, is_active.nonzero(as_tuple=True)
        self.positions = PATCH_STRIDE * is_active.nonzero()
        self.target_context = context[0, :, self.positions[:, 0], self.positions[:, 1]].T

    def search_exhaustively(self) -> Tensor:
        """Initialize the field. The style channels are undefined inside the holes, so the cost ignores them there."""
        known = torch.cat([torch.ones_like(self.features[:, :3]), ~self.holes.expand(-1, 3, -1, -1)], dim=1)
        targets = torch.cat([self._gather_targets(self.features), self.target_context], dim=1)
        known = torch.cat([self._gather_targets(known), torch.ones_like(self.target_context)], dim=1)
        indices = torch.arange(len(self.context), device=known.device).view(-1, self.width)
        indices = indices[::PATCH_STRIDE, ::PATCH_STRIDE].flatten()  # `refine_field` covers the skipped positions
        patches = torch.cat([_gather_patches(self.patch_rows, indices, self.width), self.context[indices]], dim=1)
        best = indices[(known @ patches.square().T).addmm_(targets * known, patches.T, alpha=-2).min(dim=1).indices]
        field = best.new_zeros(*self.grid_shape, 2)
        field[self.active] = torch.stack([best // self.width, best % self.width], dim=1)
        return field

    def upsample_field(self, coarse: Tensor) -> Tensor:
        y, x = (torch.arange(side, device=coarse.device) for side in self.grid_shape)
        offsets = torch.stack(torch.meshgrid(y % 2, x % 2, indexing="ij"), dim=2)
        return self._clamp_positions(2 * coarse[y // 2][:, x // 2] + PATCH_STRIDE * offsets - PATCH_STRIDE // 2)

    def refine_field(self, field: Tensor) -> Tensor:
        """Run one iteration of random search and propagation."""
        style = torch.where(self.holes, self.average_patches(field)[:, 3:], self.features[:, 3:])
        targets = self._gather_targets(torch.cat([self.features[:, :3], style], dim=1))
        field, (y, x) = field.clone(), self.active
        min_cost = self._compute_cost(field[y, x], targets)

        def try_candidates(positions: Tensor) -> None:
            positions = self._clamp_positions(positions)
            cost = self._compute_cost(positions, targets)
            field[y, x] = torch.where((cost < min_cost)[:, None], positions, field[y, x])
            min_cost.clamp_(max=cost)

        for radius in (self.width // 2, self.width // 8, 8, 2):
            offsets = torch.randint(-radius, radius + 1, (len(y), 2), generator=self.generator, device=y.device)
            try_candidates(field[y, x] + offsets)
        for dy, dx in ((0, 1), (1, 0), (0, -1), (-1, 0)):
            neighbors = field[(y + dy).clamp(0, self.grid_shape[0] - 1), (x + dx).clamp(0, self.grid_shape[1] - 1)]
            try_candidates(neighbors - PATCH_STRIDE * field.new_tensor([dy, dx]))
        return field

    def average_patches(self, field: Tensor) -> Tensor:
        """The voting step: return the mean [1,6,H,W] of the patches that overlap a pixel. Valid near the holes."""
        patches = _gather_patches(self.patch_rows, self._ravel_positions(field[self.active]), self.width)
        patches, span = patches.view(-1, PATCH_SIZE, PATCH_SIZE, 6), PATCH_SIZE // PATCH_STRIDE
        # Accumulate in stride-sized blocks, so that no `index_add_` call has duplicate indices.
        blocks = F.pad(patches, (0, 1), value=1).view(-1, span, PATCH_STRIDE, span, PATCH_STRIDE, 7)
        rows, columns = (side + span - 1 for side in self.grid_shape)
        total, start = blocks.new_zeros(rows * columns, PATCH_STRIDE**2 * 7), self.active[0] * columns + self.active[1]
        for dy, dx in itertools.product(range(span), repeat=2):
            total.index_add_(0, start + dy * columns + dx, blocks[:, dy, :, dx].flatten(1))
        total = total.view(rows, columns, PATCH_STRIDE, PATCH_STRIDE, 7)
        (height, width), (left, _, top, _) = self.holes.shape[-2:], PATCH_PADDING
        total = total.permute(4, 0, 2, 1, 3).flatten(3).flatten(1, 2)[None, :, top : top + height, left : left + width]
        return total[:, :6] / total[:, 6:].clamp(min=1)

    def _compute_cost(self, positions: Tensor, targets: Tensor) -> Tensor:
        indices = self._ravel_positions(positions)
        context_cost = self.context.index_select(0, indices).sub_(self.target_context).square_().sum(dim=1)
        return _gather_patches(self.patch_rows, indices, self.width).sub_(targets).square_().sum(dim=1) + context_cost

    def _gather_targets(self, maps: Tensor) -> Tensor:
        width = maps.shape[-1]
        return _gather_patches(_unfold_patch_rows(maps), self.positions[:, 0] * width + self.positions[:, 1], width)

    def _ravel_positions(self, positions: Tensor) -> Tensor:
        return positions[:, 0] * self.width + positions[:, 1]

    def _clamp_positions(self, positions: Tensor) -> Tensor:
        return positions.clamp(min=0).minimum(self.max_position)


def _unfold_patch_rows(maps: Tensor) -> Tensor:
    """Return one patch row per pixel, [(H+P−1)·W, P·C] for P = PATCH_SIZE. Full patches need P times the memory."""
    padded = F.pad(maps, PATCH_PADDING, mode="replicate")[0].permute(1, 2, 0).contiguous()
    return padded.flatten(1).unfold(1, PATCH_SIZE * maps.shape[1], maps.shape[1]).flatten(0, 1)


def _gather_patches(patch_rows: Tensor, indices: Tensor, width: int) -> Tensor:
    """Return the patches [N,PATCH_SIZE²·C] at the flat pixel `indices` [N]."""
    row_indices = indices[:, None] + width * torch.arange(PATCH_SIZE, device=indices.device)
    return patch_rows.index_select(0, row_indices.flatten()).view(len(indices), -1)
