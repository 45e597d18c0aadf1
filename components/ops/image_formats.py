"""Conversion of the accepted image types to arrays. This module avoids importing torch, which is slow."""

from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps

MAX_PIXELS = 8192 * 8192
# HEIC and EXR are unsupported. They are listed so that such files raise an error instead of being skipped.
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".tga", ".heic", ".exr"}


def as_channels(image: Any) -> np.ndarray:
    """Convert any input of `as_array` to uint8 [H,W,C]."""
    array = as_array(image)
    if array.dtype == np.uint8:
        return array
    white_level = 65535 if array.dtype == np.uint16 else 255 if array.dtype.kind in "iu" else 1
    minimum, maximum = float(array.min()), float(array.max())
    if not (minimum > -0.01 * white_level and maximum < 1.01 * white_level):
        raise ValueError(f"{array.dtype} pixel values must lie in [0, {white_level}], got [{minimum:g}, {maximum:g}].")
    return (array * np.float32(255 / white_level)).round().clip(0, 255).astype(np.uint8)


def as_array(image: Any) -> np.ndarray:
    """Convert a PIL image, [H,W,C] array or [C,H,W] tensor, or a batch of one, to [H,W,C] without rescaling. C ≤ 4."""
    type_name = type(image).__name__
    if getattr(image, "ndim", 0) == 4 and len(image) == 1:
        image = image[0]
    if isinstance(image, PIL.Image.Image):
        image = PIL.ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            image = np.asarray(image).astype(np.uint16)
        elif image.has_transparency_data or image.mode != "L":
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    elif hasattr(image, "detach"):
        image = image.detach().cpu()
        if image.ndim == 3 and image.shape[0] <= 4:
            image = image.permute(1, 2, 0)
        image = (image.float() if image.is_floating_point() else image).numpy()
    array = np.asarray(image)
    array = array[..., None] if array.ndim == 2 else array
    if array.ndim != 3 or array.shape[2] > 4 or array.size == 0:
        raise ValueError(
            "An image must be a PIL image, an [H,W,C] array or a [C,H,W] tensor with up to 4 channels, "
            f"got {type_name} of shape {array.shape}."
        )
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise ValueError(f"Image area must be at most 8192×8192 pixels, got {array.shape[1]}×{array.shape[0]}.")
    return array
