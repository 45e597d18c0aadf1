"""Spatial color histograms of an object and its background."""

import math

import torch
from torch import Tensor

COLOR_BIN_COUNT = 12  # per color axis; with more, most bins of a small object would be empty
GRID_SIZE = 8  # cells per side of the grid over the object; there is one color histogram per cell
CELL_SIZE_RATIO = 0.3  # cell size / sqrt(object area), so that the grid spans the object with a margin
MIN_OBJECT_SIZE = 8  # pixels; bounds the cell size when the mask vanishes
CHROMA_GAINS = 1.5, 4  # for red - blue and green - gray, because natural colors have low saturation
CELL_SIGMA, COLOR_SIGMA = 0.8, 0.5  # histogram blur in bins, to tolerate deformation and illumination changes


def compute_bin_indices(image: Tensor, probability: Tensor) -> Tensor:
    """Return the int64 [H,W] bin per pixel, from its color and its cell in a grid that is fitted to the mask."""
    weights = probability[0, 0] + 1e-6
    cell_size = CELL_SIZE_RATIO * weights.sum().sqrt().clamp(min=MIN_OBJECT_SIZE)
    cells = []
    for marginal in (weights.sum(dim=1), weights.sum(dim=0)):
        positions = torch.arange(len(marginal), device=marginal.device)
        center = (positions * marginal).sum() / marginal.sum()
        cells.append(((positions - center) / cell_size + GRID_SIZE / 2).long().clamp(0, GRID_SIZE - 1))
    bins = cells[0][:, None] * GRID_SIZE + cells[1]
    (red, green, blue), gray = image[0], image[0].mean(dim=0)
    for channel in (gray, 0.5 + CHROMA_GAINS[0] * (red - blue), 0.5 + CHROMA_GAINS[1] * (green - gray)):
        bins = bins * COLOR_BIN_COUNT + (channel * COLOR_BIN_COUNT).long().clamp(0, COLOR_BIN_COUNT - 1)
    return bins


def compute_histograms(bins: Tensor, probability: Tensor) -> Tensor:
    """Return the blurred histograms of the object and the background, [2,bin_count]."""
    shape = (GRID_SIZE,) * 2 + (COLOR_BIN_COUNT,) * 3
    # Sums of multiples of 1/16 are exact in any order, which makes `index_add_` deterministic on a GPU.
    weights = (16 * torch.cat([probability, 1 - probability]).flatten(1)).round() / 16
    counts = weights.new_zeros(2, math.prod(shape)).index_add_(1, bins.flatten(), weights).view(2, *shape)
    for length, sigma in zip(shape, (CELL_SIGMA,) * 2 + (COLOR_SIGMA,) * 3, strict=True):
        indices = torch.arange(length, device=bins.device)
        kernel = (-0.5 * ((indices[:, None] - indices) / sigma) ** 2).softmax(dim=0)
        counts = counts.movedim(1, -1) @ kernel  # five rotations restore the axis order
    return counts.flatten(1)
