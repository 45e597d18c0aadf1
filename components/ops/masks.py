"""Interpretation of images and arrays as masks. This module avoids importing torch, which is slow."""

from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps

from .image_formats import as_array, as_channels

MAX_LABEL = 8  # a uint8 image with no greater value is a label map, since it would look black as grayscale
MAX_LABEL_COUNT = 32
MASK_NOISE_LEVEL = 32  # the largest deviation from black, white or gray that is attributed to compression
MAX_GRAY_CHROMA = 8  # a pixel whose channels differ by more levels is colored
MASK_EDGE_WIDTH, LOSSY_MASK_EDGE_WIDTH = 3, 24  # pixels around a region that antialiasing or compression may alter
MAX_MASK_OUTLIER_FRACTION = 0.01  # of the non-black pixels, which may lie outside every drawn region
LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "WEBP")


def as_mask(image: Any, name: str = "The mask", *, max_label: int = MAX_LABEL, is_lossy: bool = False) -> np.ndarray:
    """Convert to uint8 [H,W]: 255 where to edit, 0 where to preserve, and intermediate values on soft edges.

    Args:
        image: Any input of `as_channels`, a bool array or a label map.
        name: The subject of error messages.
        max_label: A uint8 image with no greater value is a label map. Pass 0 for a frame of a fading mask.
        is_lossy: Whether the image may have compression artifacts around edges.
    """
    is_lossy = is_lossy or getattr(image, "format", None) in LOSSY_FORMATS
    labels = None if is_lossy else _extract_mask_labels(image, max_label)
    if labels is not None:
        return (labels > 0) * np.uint8(255)
    channels = as_channels(image)
    color = np.ascontiguousarray(channels[..., : 3 if channels.shape[2] >= 3 else 1])
    if channels.shape[2] in (2, 4) and channels[..., -1].min() < 128:
        mask = _extract_transparent_mask(color, channels[..., -1])
    else:
        mask = _extract_opaque_mask(color, name, LOSSY_MASK_EDGE_WIDTH if is_lossy else MASK_EDGE_WIDTH)
    if is_lossy:
        return np.where(mask < MASK_NOISE_LEVEL, 0, np.where(mask > 255 - MASK_NOISE_LEVEL, 255, mask))
    return mask.copy()


def find_max_label(masks: Iterable[Any]) -> int:
    """Return the `max_label` for a sequence. If any mask exceeds MAX_LABEL, the dark ones are a fade, not labels."""
    return 0 if any(as_channels(mask)[..., :3].max() > MAX_LABEL for mask in masks) else MAX_LABEL


def _extract_mask_labels(image: Any, max_label: int) -> np.ndarray | None:
    """Return object labels [H,W] with 0 for the background, or None if `image` is not a label map."""
    if isinstance(image, PIL.Image.Image) and image.mode == "P" and not image.has_transparency_data:
        indices = np.asarray(PIL.ImageOps.exif_transpose(image))
        palette = np.reshape(image.getpalette() or [], (-1, 3))[np.unique(indices)]
        if _is_label_palette(palette) and (indices == 0).mean() > 0.1:
            return indices
    array = as_array(image)
    if array.dtype.kind not in "iu" or array.shape[2] in (2, 4):
        return None
    if array.dtype != np.uint8:
        max_label = 255 if array.dtype == np.uint16 else MAX_LABEL_COUNT  # 255 is still black in 16-bit grayscale
    return array.max(axis=2) if array.max() <= max_label else None


def _is_label_palette(palette: np.ndarray) -> bool:
    """Whether `palette` is black followed by a few colors. White disqualifies it: black may then be an outline."""
    has_black_background = len(palette) <= MAX_LABEL_COUNT and not palette[0].any() and palette[1:].any(axis=1).all()
    has_color = np.ptp(palette, axis=1).max() > MASK_NOISE_LEVEL
    return bool(has_black_background and has_color and palette.min(axis=1).max() < 255 - MASK_NOISE_LEVEL)


def _compute_value_and_chroma(color: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the HSV value (maximum channel) and chroma (maximum minus minimum channel), both [H,W]."""
    planes = cv2.split(color)
    value = np.maximum.reduce(planes)
    return value, value - np.minimum.reduce(planes)


def _extract_transparent_mask(color: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return `alpha`, unless the image is a black-and-white mask with a transparent margin."""
    (value, chroma), is_opaque = _compute_value_and_chroma(color), alpha == 255
    opaque = value[is_opaque]
    black_count, white_count = (opaque < MASK_NOISE_LEVEL).sum(), (opaque > 255 - MASK_NOISE_LEVEL).sum()
    is_binary = black_count and white_count and black_count + white_count > 0.9 * opaque.size
    if is_binary and chroma[is_opaque].max() <= MASK_NOISE_LEVEL:
        return (value.astype(np.uint16) * alpha // 255).astype(np.uint8)
    return alpha


def _extract_opaque_mask(color: np.ndarray, name: str, edge_width: int) -> np.ndarray:
    """Accept grayscale, shades of a single hue, or uniformly colored regions on a black background."""
    value, chroma = _compute_value_and_chroma(color)
    is_foreground = value > MASK_NOISE_LEVEL
    if chroma.max() > MASK_NOISE_LEVEL:
        if _has_single_hue(color, value, chroma):
            return cv2.convertScaleAbs(value, alpha=255 / int(value.max()))
        borders = (is_foreground[0], is_foreground[-1], is_foreground[:, 0], is_foreground[:, -1])
        if sum(border.mean() < 0.5 for border in borders) >= 3 and _has_uniform_fill(color, is_foreground, edge_width):
            return is_foreground * np.uint8(255)
    elif ((chroma > MAX_GRAY_CHROMA) & is_foreground & (value < 255 - MASK_NOISE_LEVEL)).mean() < 0.1:
        return value
    raise ValueError(
        f"{name} has several colors, so the region to edit is ambiguous; "
        "draw white on black, or on a transparent layer that is saved without the underlying image."
    )


def _has_single_hue(color: np.ndarray, value: np.ndarray, chroma: np.ndarray) -> bool:
    is_saturated = chroma > chroma.max() // 2
    hue = np.array(cv2.mean(color, is_saturated.astype(np.uint8))[:3])
    expected = cv2.merge([cv2.convertScaleAbs(value, alpha=ratio) for ratio in hue / hue.max()])
    is_other_hue = _compute_value_and_chroma(cv2.absdiff(color, expected))[0] > MASK_NOISE_LEVEL
    return _is_near_region(is_other_hue, is_saturated & ~is_other_hue, MASK_EDGE_WIDTH, value > MASK_NOISE_LEVEL)


def _has_uniform_fill(color: np.ndarray, is_foreground: np.ndarray, edge_width: int) -> bool:
    """Whether the foreground consists of a few constant colors, unlike a video frame."""
    gradient = _compute_value_and_chroma(cv2.morphologyEx(color, cv2.MORPH_GRADIENT, np.ones((3, 3))))[0]
    is_fill = (gradient <= 1) & is_foreground
    color_count = len(np.unique((color[is_fill] // MASK_NOISE_LEVEL).astype(int) @ [64, 8, 1]))
    return color_count <= MAX_LABEL_COUNT and _is_near_region(is_foreground, is_fill, edge_width, is_foreground)


def _is_near_region(pixels: np.ndarray, region: np.ndarray, radius: int, is_foreground: np.ndarray) -> bool:
    """Whether `pixels` lie within `radius` of `region`, except for a few outliers. The arrays are bool [H,W]."""
    outliers = pixels & (cv2.dilate(region.astype(np.uint8), np.ones((2 * radius + 1,) * 2)) == 0)
    return bool(outliers.sum() <= MAX_MASK_OUTLIER_FRACTION * is_foreground.sum())
