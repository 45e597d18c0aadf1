"""Conversion and resizing of user images, uint8 arrays and tensors."""

import math
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from .image_formats import as_channels

Window = tuple[slice, slice]  # rows and columns
FULL_FRAME = slice(None), slice(None)


def as_rgb(image: Any) -> np.ndarray:
    """Convert a PIL image, [H,W,C] array or [C,H,W] tensor to uint8 [H,W,3], composited over black."""
    channels = as_channels(image)
    color = channels[..., : 3 if channels.shape[2] >= 3 else 1]
    if channels.shape[2] in (2, 4):
        color = (color * (channels[..., -1:] / 255)).round().astype(np.uint8)
    # Always copy, because a capture loop may reuse one buffer for every frame.
    return np.array(np.broadcast_to(color, (*color.shape[:2], 3)), order="C")


def as_rgba(image: Any) -> np.ndarray:
    """Convert any input of `as_rgb` to uint8 [H,W,4] with straight alpha."""
    channels = as_channels(image)
    rgba = np.full((*channels.shape[:2], 4), 255, np.uint8)
    rgba[..., :3] = channels[..., : 3 if channels.shape[2] >= 3 else 1]
    if channels.shape[2] in (2, 4):
        rgba[..., 3] = channels[..., -1]
    return rgba


def scale_to_area(shape: tuple[int, ...], area: float) -> tuple[int, int]:
    """Return the (height, width) with the aspect ratio of `shape` and about `area` pixels."""
    factor = math.sqrt(area / (shape[0] * shape[1]))
    return max(1, round(shape[0] * factor)), max(1, round(shape[1] * factor))


def resize_image(image: np.ndarray, shape: tuple[int, ...], upsample_filter: int = cv2.INTER_LANCZOS4) -> np.ndarray:
    """Resize a uint8 image or mask to `shape[:2]`. `upsample_filter` is an OpenCV interpolation flag."""
    if image.shape[:2] == shape[:2]:
        return image
    interpolation = cv2.INTER_AREA if shape[0] < image.shape[0] else upsample_filter
    return cv2.resize(image, shape[1::-1], interpolation=interpolation)


def compute_bounding_window(area: np.ndarray, margin: int) -> Window:
    """Return the bounding box of the bool [H,W] `area`, extended by `margin` pixels."""
    left, top, width, height = cv2.boundingRect(area.astype(np.uint8))
    return slice(max(0, top - margin), top + height + margin), slice(max(0, left - margin), left + width + margin)


def has_aspect_ratio(image: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Compare with a tolerance of 2%, which allows for sides rounded to a multiple of a model's stride."""
    return abs(math.log(image.shape[0] * shape[1] / (image.shape[1] * shape[0]))) <= 0.02


def check_aspect_ratio(image: np.ndarray, shape: tuple[int, ...], name: str) -> None:
    if not has_aspect_ratio(image, shape):
        raise ValueError(
            f"{name} is {image.shape[1]}×{image.shape[0]}, but the video's frames are {shape[1]}×{shape[0]}. "
            "It must have the same aspect ratio."
        )


def match_size(image: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Validate the aspect ratio of a user image or mask, and resize it to the frame `shape`."""
    check_aspect_ratio(image, shape, name)
    return resize_image(image, shape, cv2.INTER_LINEAR if image.ndim == 2 else cv2.INTER_LANCZOS4)


def to_tensor(image: np.ndarray, device: torch.device | str) -> Tensor:
    """Convert uint8 [H,W,C] or [H,W] to float32 [1,C,H,W] in [0, 1]."""
    return torch.tensor(np.atleast_3d(image), device=device).permute(2, 0, 1)[None].contiguous() / 255


def to_image(pixels: Tensor) -> np.ndarray:
    """Convert [1,C,H,W] in [0, 1] to uint8 [H,W,C]."""
    return (pixels[0].float() * 255).round_().clamp_(0, 255).byte().permute(1, 2, 0).contiguous().cpu().numpy()
