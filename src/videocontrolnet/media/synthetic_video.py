"""Synthetic video with exact ground-truth motion, composited from translating layers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np


class Layer(NamedTuple):
    color: np.ndarray  # float32 [H,W,3] in [0, 1]; tiles in both directions
    opacity: np.ndarray  # float32 [H,W] in [0, 1]
    path: np.ndarray  # [F,2]: per-frame (x, y) of the top left corner, in pixels


def _translate_image(image: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Translate a periodic image by a subpixel `offset` in the Fourier domain, which preserves sharpness."""
    rows, columns = np.fft.fftfreq(image.shape[0])[:, None], np.fft.rfftfreq(image.shape[1])
    phase = np.exp(-2j * np.pi * (columns * offset[0] + rows * offset[1])).astype(np.complex64)
    return np.fft.irfft2(np.fft.rfft2(image, axes=(0, 1)) * phase[..., None], image.shape[:2], axes=(0, 1))


def render_layers(layers: Sequence[Layer], width: int, height: int) -> Iterator[np.ndarray]:
    """Yield uint8 [height,width,3] frames; `layers` are ordered back to front."""
    # A Fourier shift requires an image without energy at the Nyquist frequency.
    images = [cv2.GaussianBlur(np.dstack([layer.color, layer.opacity]), (0, 0), 0.7) for layer in layers]
    for offsets in zip(*(layer.path for layer in layers), strict=True):
        frame = np.zeros((height, width, 3), np.float32)
        for image, offset in zip(images, offsets, strict=True):
            translated = _translate_image(image, offset)[:height, :width]
            frame += (translated[..., :3] - frame) * translated[..., 3:]
        yield (frame.clip(0, 1) * 255).round().astype(np.uint8)


def make_linear_path(frame_count: int, velocity: Sequence[float], start: Sequence[float] = (0, 0)) -> np.ndarray:
    return np.add(start, np.arange(frame_count)[:, None] * np.array(velocity))
