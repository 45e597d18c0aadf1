"""Selecting the regions to inpaint from a frame's error saliency. Lengths are in pixels at the flow resolution.

A connected error triggers a repair if its severity, the sum of its saliency above 1, stands out from the *clutter*:
the mean saliency around it. So a small error on a calm face counts, and the many errors of water or foliage do not.
As in hysteresis thresholding, the repair then extends over the weak errors that are connected to its trigger.
"""

from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CLUTTER_WINDOW = 61  # the side of a box filter that is applied twice
# A severity must reach minimum + gain · clutter^exponent. Clutter is 0.1 around a mouth, and 0.35 to 0.6 on water.
DETAIL_SEVERITY = 7.0, 130_000.0, 6
SHAPE_SEVERITY = 15.0, 140.0, 2
BORDER_WIDTH = 3  # errors here trigger nothing: every diagonal pan has thin corners that are in neither keyframe
MASK_GAP_RADIUS = 5  # smaller gaps are closed, since a ragged mask leaves islands of the old prediction
MASK_DILATION = 2

Box = tuple[int, int, int, int]  # left, top, right, bottom


class RepairRegion(NamedTuple):
    mask: np.ndarray  # bool [h,w]
    severity: float
    box: Box

    @property
    def box_fraction(self) -> float:
        return _compute_box_area(self.box) / self.mask.size


def find_repair_regions(saliency: np.ndarray, min_cost: float) -> list[RepairRegion]:
    """Return disjoint regions, the most severe first. `saliency` [3,h,w] is from `compute_error_saliency`.

    Regions are merged if one box costs no more than two. A box costs its fraction of the frame, at least `min_cost`.
    """
    detail, shape, weak = saliency
    window = (CLUTTER_WINDOW, CLUTTER_WINDOW)
    clutter = cv2.blur(cv2.blur(np.minimum(detail, 1), window), window)
    triggers = _select_severe_errors(detail, clutter, *DETAIL_SEVERITY)
    triggers |= _select_severe_errors(shape, clutter, *SHAPE_SEVERITY)
    if not triggers.any():
        return []
    mask = (triggers | (weak > 1)).astype(np.uint8)
    mask = cv2.dilate(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _make_disk(MASK_GAP_RADIUS)), _make_disk(MASK_DILATION))
    labels = _label_components(mask)
    severities = np.bincount(labels.ravel(), ((np.maximum(detail, shape) - 1) * triggers).ravel())
    regions = []
    for label in np.flatnonzero(severities):
        left, top, width, height = cv2.boundingRect(region_mask := (labels == label).astype(np.uint8))
        regions.append(RepairRegion(region_mask > 0, float(severities[label]), (left, top, left + width, top + height)))
    regions = _merge_regions(regions, min_cost * mask.size)
    return sorted(regions, key=lambda region: -region.severity)


def rasterize_regions(regions: Iterable[RepairRegion], like: Tensor) -> Tensor:
    """The union of one or more `regions` as bool [1,1,H,W], at the resolution of `like`."""
    mask = torch.from_numpy(np.any([region.mask for region in regions], axis=0)).to(like.device)
    return F.interpolate(mask[None, None].float(), like.shape[-2:], mode="bilinear") >= 0.5


def _select_severe_errors(
    saliency: np.ndarray, clutter: np.ndarray, minimum: float, gain: float, exponent: float
) -> np.ndarray:
    labels = _label_components(saliency > 1).ravel()
    interior = np.s_[BORDER_WIDTH:-BORDER_WIDTH, BORDER_WIDTH:-BORDER_WIDTH]
    excess = np.zeros_like(saliency)
    excess[interior] = np.maximum(saliency[interior] - 1, 0)
    severities = np.bincount(labels, excess.ravel())
    mean_clutters = np.bincount(labels, clutter.ravel()) / np.bincount(labels).clip(min=1)
    return (severities >= minimum + gain * mean_clutters**exponent)[labels].reshape(saliency.shape)


def _label_components(mask: np.ndarray) -> np.ndarray:
    return cv2.connectedComponents(mask.astype(np.uint8))[1]


def _merge_regions(regions: list[RepairRegion], min_area: float) -> list[RepairRegion]:
    for first, second in combinations(regions, 2):
        left, top, right, bottom = zip(first.box, second.box, strict=True)
        box = min(left), min(top), max(right), max(bottom)
        if _compute_box_area(box) <= sum(max(min_area, _compute_box_area(part.box)) for part in (first, second)):
            merged = RepairRegion(first.mask | second.mask, first.severity + second.severity, box)
            others = [region for region in regions if region is not first and region is not second]
            return _merge_regions([merged, *others], min_area)
    return regions


def _compute_box_area(box: Box) -> int:
    left, top, right, bottom = box
    return (right - left) * (bottom - top)


def _make_disk(radius: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
