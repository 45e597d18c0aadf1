"""Training images: scikit-image's public-domain and CC0 photos, and collages generated from them."""

from functools import cache

import cv2
import numpy as np
from skimage import data

PHOTO_NAMES = (
    *("astronaut", "chelsea", "coffee", "rocket") * 3,  # natural color scenes have three times the sampling weight
    *("brick", "camera", "grass", "gravel", "hubble_deep_field", "retina", "text"),
)


@cache
def _load_photo(name: str) -> np.ndarray:
    pixels = getattr(data, name)().astype(np.float32) / 255
    return pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)


def sample_smooth_noise(rng: np.random.Generator, size: int, *, cell_size: float, channels: int = 1) -> np.ndarray:
    """[size,size,channels], roughly standard normal, with features about `cell_size` pixels wide."""
    cell_count = max(2, round(size / cell_size) + 1)
    coarse = rng.standard_normal((cell_count, cell_count, channels), dtype=np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC).reshape(size, size, channels)


def _sample_photo_crop(rng: np.random.Generator, size: int) -> np.ndarray:
    photo = _load_photo(rng.choice(PHOTO_NAMES))
    height, width = photo.shape[:2]
    center = (rng.uniform(0.2, 0.8) * width, rng.uniform(0.2, 0.8) * height)
    transform = cv2.getRotationMatrix2D(center, rng.uniform(0, 360), rng.uniform(0.6, 1.6))
    transform[:, 2] += size / 2 - np.array(center)
    crop = cv2.warpAffine(photo, transform, (size, size), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    if rng.random() < 0.6:  # removes the photos' bias toward orange
        crop = crop[..., rng.permutation(3)]
    return (crop - 0.5) * rng.uniform(0.8, 1.4) + 0.5 + rng.normal(0, 0.05, 3)


def _sample_fill(rng: np.random.Generator, size: int) -> np.ndarray:
    color = rng.uniform(0.1, 0.9) + rng.normal(0, 0.17, 3)
    if rng.random() < 0.4:
        return color + rng.uniform(0.2, 1) * (_sample_photo_crop(rng, size) - 0.5)
    return color + 0.05 * sample_smooth_noise(rng, size, cell_size=100, channels=3)


def _sample_shape(rng: np.random.Generator, size: int) -> np.ndarray:
    """The opacity, [size,size,1] in [0, 1], of one blob, polygon, ellipse or line."""
    opacity = np.zeros((size, size), np.uint8)
    corners = (rng.uniform(0, size, 2) + rng.normal(0, rng.uniform(10, 70), (4, 2))).astype(np.int32)
    match rng.integers(4):
        case 0:
            opacity[sample_smooth_noise(rng, size, cell_size=rng.uniform(25, 90))[..., 0] > rng.uniform(0.3, 1.2)] = 255
        case 1:
            cv2.fillConvexPoly(opacity, cv2.convexHull(corners), 255, cv2.LINE_AA)
        case 2:
            center, axes = corners.ravel()[:2].tolist(), rng.integers(4, 60, 2).tolist()
            cv2.ellipse(opacity, center, axes, rng.uniform(0, 180), 0, 360, 255, -1, cv2.LINE_AA)
        case _:
            cv2.polylines(opacity, [corners], False, 255, int(rng.integers(1, 7)), cv2.LINE_AA)
    return cv2.GaussianBlur(opacity, (0, 0), 0.7)[..., None] / np.float32(255)


def sample_image(rng: np.random.Generator, size: int) -> np.ndarray:
    """A photo crop or a collage, uint8 [size,size,3]."""
    is_photo = rng.random() < 0.45
    image = _sample_photo_crop(rng, size) if is_photo else _sample_fill(rng, size)
    for _ in range(rng.integers(2) if is_photo else rng.integers(1, 10)):
        opacity = _sample_shape(rng, size)
        image = image + opacity * (_sample_fill(rng, size) - image)
    return (image.clip(0, 1) * 255).astype(np.uint8)
