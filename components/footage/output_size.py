"""The arguments `height` and `width` of diffusers' pipelines, for a video."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ops.image_formats import MAX_PIXELS
from ..ops.images import as_rgb, has_aspect_ratio, resize_image, scale_to_area

MAX_OUTPUT_SIDE = math.isqrt(MAX_PIXELS)


@dataclass(frozen=True)
class OutputSize:
    """A side that is None is derived from the other and the source's aspect ratio."""

    height: int | None
    width: int | None

    def __post_init__(self) -> None:
        for name, side in vars(self).items():
            if side is not None and not (isinstance(side, numbers.Integral) and 1 <= int(side) <= MAX_OUTPUT_SIDE):
                raise ValueError(f"`{name}` must be an integer in [1, {MAX_OUTPUT_SIDE}], got {side!r}.")

    def resize_input(self, frame: Any) -> np.ndarray:
        """Resize a source frame at its own aspect ratio, so that masks and keyframes still match it."""
        image = as_rgb(frame)
        shape = self._compute_shape(image)
        return resize_image(
            image, shape if has_aspect_ratio(image, shape) else scale_to_area(image.shape, math.prod(shape))
        )

    def resize_output(self, image: np.ndarray) -> np.ndarray:
        return resize_image(image, self._compute_shape(image))

    def _compute_shape(self, image: np.ndarray) -> tuple[int, int]:
        height, width = image.shape[:2]
        scale = (self.height or 0) / height or (self.width or width) / width
        return self.height or max(1, round(scale * height)), self.width or max(1, round(scale * width))
