"""The region of a frame that is passed to the diffusion model, and its resolution."""

import math
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from ..ops.images import FULL_FRAME, Window, compute_bounding_window, resize_image, scale_to_area

CROP_MARGIN = 0.25  # context around an edited object, as a fraction of its longer side
MIN_CROP_MARGIN = 16  # pixels: two latent cells of context
MIN_NATIVE_AREA_FRACTION = 0.5  # of the model's training resolution, below which its composition degrades
REPAIR_MARGIN = 32  # pixels of stylized context around a repair
# The allowed side lengths of a repair, as fractions of the square root of the crop's area. Every new size costs a GPU
# a kernel selection and a CUDA graph. The first fits the smallest repair, and the second a person.
REPAIR_SIDE_FRACTIONS = (0.42, 0.75)
MAX_REPAIR_SIDE_FRACTION = 0.8  # of the crop's side; a longer repair saves too little and uses the full side


@dataclass(frozen=True)
class Crop:
    window: Window  # in frame coordinates
    shape: tuple[int, ...]  # the height and width to which the window is resized
    cell_size: int  # the view is padded, never stretched, to a multiple of this
    borders: tuple[int, int, int, int]  # top, bottom, left, right: overscan, which is generated and then discarded
    repair_window: Window = FULL_FRAME  # in the coordinates of the padded view

    @classmethod
    def from_mask(cls, edit: np.ndarray, *, native_side: int, cell_size: int, overscan: int = 0) -> Self:
        """Enclose the bool [H,W] mask `edit`. A small window is upsampled to the area `native_side`²."""
        *_, width, height = cv2.boundingRect(edit.astype(np.uint8))
        window = compute_bounding_window(edit, max(MIN_CROP_MARGIN, round(CROP_MARGIN * max(width, height))))
        shape = edit[window].shape
        is_small = shape[0] * shape[1] < MIN_NATIVE_AREA_FRACTION * native_side**2
        # Overscan applies only where the window touches a frame border.
        top, left = (overscan * (span.start == 0) for span in window)
        bottom, right = (overscan * (span.stop >= length) for span, length in zip(window, edit.shape, strict=True))
        shape = scale_to_area(shape, native_side**2) if is_small else shape
        return cls(window, shape, cell_size, (top, bottom, left, right))

    def restrict_to_repair(self, repair: np.ndarray) -> Self:
        """Restrict the view to the bool [H,W] mask `repair`. The scale is unchanged, so that textures match."""
        mask = self._extract_full_view(repair * np.uint8(255), cv2.BORDER_CONSTANT) > 0
        cell_counts = (round(fraction * math.sqrt(mask.size) / self.cell_size) for fraction in REPAIR_SIDE_FRACTIONS)
        sides, spans = [count * self.cell_size for count in cell_counts], []
        for span, length in zip(compute_bounding_window(mask, REPAIR_MARGIN), mask.shape, strict=True):
            start, stop = span.start, min(span.stop, length)
            side = next((side for side in sides if stop - start <= side <= MAX_REPAIR_SIDE_FRACTION * length), length)
            start = min(max(0, (start + stop - side) // 2), length - side)
            spans.append(slice(start, start + side))
        return replace(self, repair_window=(spans[0], spans[1]))

    def extract_view(self, image: np.ndarray) -> np.ndarray:
        """Crop, resize and pad a uint8 frame, [H,W,3] or [H,W], to the model's input."""
        return self._extract_full_view(image)[self.repair_window]

    def paste_view(self, view: np.ndarray, frame: np.ndarray) -> np.ndarray:
        """Invert `extract_view`: return a copy of `frame` with `view` in the window."""
        result, full_view, (top, _, left, _) = frame.copy(), self._extract_full_view(frame), self.borders
        full_view[self.repair_window] = view
        unpadded = full_view[top : top + self.shape[0], left : left + self.shape[1]]
        result[self.window] = resize_image(unpadded, frame[self.window].shape)
        return result

    def _extract_full_view(self, image: np.ndarray, border_type: int = cv2.BORDER_REFLECT) -> np.ndarray:
        view = resize_image(image[self.window], self.shape, cv2.INTER_LINEAR if image.ndim == 2 else cv2.INTER_CUBIC)
        return self.pad_image(cv2.copyMakeBorder(view, *self.borders, border_type))

    def pad_image(self, image: np.ndarray) -> np.ndarray:
        bottom, right = (-side % self.cell_size for side in image.shape[:2])
        return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
