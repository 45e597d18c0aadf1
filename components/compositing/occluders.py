"""Distinguishing an occluder of a surface from a reflection or shadow, which is gradual or has low contrast.

Images are float32 [h,w,3] in [0, 1], and masks bool [h,w], all on the surface's grid.
"""

import cv2
import numpy as np

OCCLUDER_CHANGE = 0.2  # a sudden color change of this size is an occluder, whatever its motion
MOVING_OCCLUDER_CHANGE = 0.1  # the same threshold for pixels that move independently of the surface
WEAK_OCCLUDER_CHANGE, OCCLUDER_GROWTH_RADIUS = 0.05, 8  # the hysteresis threshold, and its radius in pixels
OCCLUDER_BORDER_WIDTH = 3  # pixels by which the detected mask may exceed the occluder
TRANSPARENT_CHANGE_RATIO, OPAQUE_CHANGE_RATIO = 0.25, 0.75  # of the local maximum change, within that border


def detect_occluders(
    image: np.ndarray, appearances: tuple[np.ndarray, ...], moves_independently: np.ndarray, search_radius: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return where `image` matches none of the surface's `appearances`, and the high-confidence part of that."""
    change = np.min([_compute_color_change(image, appearance, search_radius) for appearance in appearances], axis=0)
    is_changed = dilate_array(erode_array(dilate_array(change > WEAK_OCCLUDER_CHANGE, 2), 3), 1)  # close, then open
    is_moving = (change > MOVING_OCCLUDER_CHANGE) & moves_independently
    occluded = seeds = erode_array(change > OCCLUDER_CHANGE, 1) | erode_array(is_moving, 2)
    for _ in range(OCCLUDER_GROWTH_RADIUS):
        occluded = dilate_array(occluded, 1) & is_changed
    return occluded, occluded & (dilate_array(seeds, 2) | moves_independently)


def compute_occluder_matte(image: np.ndarray, appearances: tuple[np.ndarray, ...], occluded: np.ndarray) -> np.ndarray:
    """Float32 [h,w]: `occluded` with a soft edge on the occluder's outline. Otherwise a halo would surround it."""
    change = np.min([np.abs(image - appearance).max(axis=2) for appearance in appearances], axis=0)
    ratio = change / cv2.dilate(change, np.ones((3, 3), np.uint8)).clip(min=MOVING_OCCLUDER_CHANGE)
    alpha = ((ratio - TRANSPARENT_CHANGE_RATIO) / (OPAQUE_CHANGE_RATIO - TRANSPARENT_CHANGE_RATIO)).clip(
        0, 1
    ) * occluded
    matte = occluded.astype(np.float32)
    for _ in range(OCCLUDER_BORDER_WIDTH):  # eroding inward leaves no hole where the occluder has the surface's color
        matte = np.maximum(alpha, cv2.erode(matte, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))))
    return matte


def _compute_color_change(image: np.ndarray, reference: np.ndarray, radius: int) -> np.ndarray:
    """The distance of each pixel from the range of the colors of `reference` within `radius` pixels."""
    kernel, image, reference = (
        np.ones((2 * radius + 1,) * 2, np.uint8),
        suppress_noise(image),
        suppress_noise(reference),
    )
    return np.maximum(image - cv2.dilate(reference, kernel), cv2.erode(reference, kernel) - image).max(axis=2)


def suppress_noise(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), 0.7)


def dilate_array(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)) > 0


def erode_array(mask: np.ndarray, radius: int) -> np.ndarray:
    return ~dilate_array(~mask, radius)
