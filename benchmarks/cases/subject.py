"""The worst frame of the moving subject in real clips, against per-frame stylization by a feed-forward network.

The perceptual distance downloads timm/resnet18.a1_in1k.
"""

from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from videocontrolnet import PaintRequest, propagate

from ..clips import read_clip_masks, read_stylized_pair
from ..oracle import Oracle
from .metrics import CaseResult, compute_flicker, stack_images

CLIP_NAMES = "bmx-trees", "dance-twirl", "camel", "car-roundabout", "blackswan"
REPAIR_STEP_RATIO = 0.3  # a repair runs 4 denoising steps, and a keyframe 14
MIN_REPAIR_AREA = 0.4  # of the frame: the smallest window in which Stable Diffusion works
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), 0.226


class SubjectScores(NamedTuple):
    worst_psnr: Any  # dB, after a blur with σ = 2 px
    worst_distance: Any  # between normalized ResNet-18 features
    worst_speckle: Any  # pixel-scale contrast relative to the target's
    mean_speckle: Any  # far below 1, the output is blurred
    flicker: Any  # relative to the target's
    cost: Any  # relative to generating every frame


def check_subject(rng: np.random.Generator, clip_directory: Path, **options: Any) -> CaseResult:
    """No frame of the subject is wrong or speckled, at under a third of the cost of generating every frame."""
    import timm

    network = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(0, 1, 2)).eval()
    scores, videos = [], []
    for name in CLIP_NAMES:
        source, target = read_stylized_pair(clip_directory, name)
        oracle, masks = Oracle(target), read_clip_masks(clip_directory / "masks" / name, source)
        output = stack_images(propagate(source, painter=oracle, **options))
        regions = np.stack([cv2.dilate(mask, np.ones((15, 15))) > 127 for mask in masks])
        errors, speckles = zip(
            *map(_measure_frame, *(v[regions.any(axis=(1, 2))] for v in (output, target, regions))), strict=True
        )
        distance = _compute_perceptual_distances(network, output, target, regions).max()
        flicker = np.divide(*compute_flicker(source, output, target))
        cost = sum(map(_estimate_cost, oracle.requests)) / len(source)
        scores.append((10 * np.log10(255**2 / max(errors)), distance, max(speckles), np.mean(speckles), flicker, cost))
        videos += [target, output]
    table = SubjectScores(*np.transpose(scores))
    psnr, speckle = table.worst_psnr.min(), table.worst_speckle.max()
    distance, detail, flicker, cost = map(
        np.mean, (table.worst_distance, table.mean_speckle, table.flicker, table.cost)
    )
    checks = {
        f"worst PSNR {psnr:.1f} dB (expected >= 25)": psnr >= 25,
        f"mean worst distance {distance:.3f} (expected <= 0.13)": distance <= 0.13,
        f"speckle {speckle:.2f} (expected <= 1.1)": speckle <= 1.1,
        f"detail {detail:.2f} (expected >= 0.85)": detail >= 0.85,
        f"flicker {flicker:.2f} (expected <= 0.45)": flicker <= 0.45,
        f"cost {cost:.2f} (expected <= 0.3)": cost <= 0.3,
    }
    return CaseResult(all(checks.values()), ", ".join(checks), videos)


def _measure_frame(actual: np.ndarray, expected: np.ndarray, region: np.ndarray) -> tuple[float, float]:
    """Return the blurred squared error in `region`, and the ratio of the pixel-scale contrasts."""
    error = np.square(cv2.GaussianBlur(actual.astype(np.float32) - expected, (0, 0), 2)[region]).mean()
    details = [cv2.absdiff(image, cv2.medianBlur(image, 3)).mean(axis=2)[region] for image in (actual, expected)]
    return float(error), float(np.linalg.norm(details[0]) / np.linalg.norm(details[1]))


def _estimate_cost(request: PaintRequest) -> float:
    *_, width, height = cv2.boundingRect(cv2.dilate(request.mask.astype(np.uint8), np.ones((17, 17))))
    return REPAIR_STEP_RATIO * max(MIN_REPAIR_AREA, width * height / request.mask.size) if request.is_repair else 1.0


@torch.no_grad()
def _compute_perceptual_distances(
    network: torch.nn.Module, output: np.ndarray, target: np.ndarray, regions: np.ndarray
) -> np.ndarray:
    inputs = ((torch.tensor(video) / 255 - torch.tensor(IMAGENET_MEAN)) / IMAGENET_STD for video in (output, target))
    distances = []
    for first, second in zip(*(network(pixels.permute(0, 3, 1, 2)) for pixels in inputs), strict=True):
        weights = F.adaptive_avg_pool2d(torch.tensor(regions).float(), first.shape[-2:])
        squared = (F.normalize(first, dim=1) - F.normalize(second, dim=1)).square().sum(dim=1)
        distances.append((squared * weights).sum((1, 2)) / weights.sum((1, 2)).clamp(min=1))
    return torch.stack(distances).mean(dim=0).numpy()
