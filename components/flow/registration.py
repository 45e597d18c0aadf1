"""Affine registration, which corrects the small shift and scale error in the output of an image editing model."""

import cv2
import numpy as np

from ..ops.images import resize_image

REGISTRATION_SIDES = (128, 256, 512, 1024)  # the longer side of the pyramid levels, in pixels
MIN_REGISTRATION_SIDE = 16  # pixels; a shorter side does not constrain six parameters
MIN_MISALIGNMENT = 1.0  # pixels; a stylized outline may be offset from its edge by half a pixel
MAX_MISALIGNMENT_FRACTION = 0.1  # of the longer side; a larger displacement means that the fit diverged
MIN_CORRELATION_GAIN = 0.12  # of the edge maps. Fitting to edges that the style adds gains up to 0.07
CHANCE_CORRELATION_SCALE = 20  # a fit between unrelated images can correlate by up to this / sqrt(pixel count)


def align_image(stylized: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Align `stylized` to `source`, both uint8 [H,W,3]. Return it unchanged if no misalignment is detected."""
    transform = estimate_misalignment(stylized, source)
    if transform is None:
        return stylized
    flags = cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(stylized, transform, source.shape[1::-1], flags=flags, borderMode=cv2.BORDER_REFLECT)


def estimate_misalignment(stylized: np.ndarray, source: np.ndarray) -> np.ndarray | None:
    """Return the affine map [2,3] from `source` to `stylized` coordinates, or None if it is negligible or uncertain."""
    height, width = source.shape[:2]
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    transform, is_significant, long_side = None, False, max(height, width)
    for side in sorted({min(side, long_side) for side in REGISTRATION_SIDES}):
        shape = tuple(round(length * side / long_side) for length in (height, width))
        if min(shape) < MIN_REGISTRATION_SIDE:
            continue
        fixed, moving = (_compute_edge_strength(resize_image(image, shape)) for image in (source, stylized))
        x_scale, y_scale = shape[1] / width, shape[0] / height
        to_level = np.array([[x_scale, 0, (x_scale - 1) / 2], [0, y_scale, (y_scale - 1) / 2], [0, 0, 1]])
        from_level = np.linalg.inv(to_level)
        initial = _find_integer_shift(fixed, moving) if transform is None else to_level @ transform @ from_level
        correlation, level_transform = _fit_ecc_transform(fixed, moving, initial)
        transform = from_level @ level_transform @ to_level
        distance = np.hypot(*(transform @ corners - corners)[:2]).max()
        is_correlated = correlation > CHANCE_CORRELATION_SCALE / np.sqrt(fixed.size)
        if not (is_correlated and distance < MAX_MISALIGNMENT_FRACTION * long_side):
            transform, is_significant = None, False  # a finer level may still resolve the edges
        elif distance < MIN_MISALIGNMENT:
            return None
        else:
            is_significant = correlation > MIN_CORRELATION_GAIN + cv2.computeECC(fixed, moving)
    return _remove_small_shear(transform[:2], height, width) if transform is not None and is_significant else None


def _remove_small_shear(transform: np.ndarray, height: int, width: int) -> np.ndarray:
    """Models rarely rotate or shear an image, so small off-diagonal terms are a bias from slanted strokes."""
    shear = transform[:, :2] * (1 - np.eye(2))
    offset = shear @ (width / 2, height / 2)
    return transform - np.column_stack([shear, -offset]) if np.hypot(*offset) < MIN_MISALIGNMENT else transform


def _compute_edge_strength(image: np.ndarray) -> np.ndarray:
    """Return float32 [H,W]. Stylization changes colors and may invert contrast, but preserves edge positions."""
    colors = image.astype(np.float32)
    squared_gradient = cv2.Sobel(colors, cv2.CV_32F, 1, 0) ** 2 + cv2.Sobel(colors, cv2.CV_32F, 0, 1) ** 2
    strength = np.sqrt(np.sqrt(cv2.transform(squared_gradient, np.ones((1, 3)))))  # the second root boosts weak edges
    return cv2.GaussianBlur(strength, (0, 0), 1) - cv2.GaussianBlur(strength, (0, 0), 4)


def _find_integer_shift(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """Return the translation [3,3] with the highest correlation. It initializes ECC, which converges only locally."""
    radius = min(round(MAX_MISALIGNMENT_FRACTION * max(fixed.shape)), min(fixed.shape) // 4)
    x, y = cv2.minMaxLoc(cv2.matchTemplate(moving, fixed[radius:-radius, radius:-radius], cv2.TM_CCOEFF))[3]
    return np.array([[1, 0, x - radius], [0, 1, y - radius], [0, 0, 1]])


def _fit_ecc_transform(fixed: np.ndarray, moving: np.ndarray, initial: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the maximum enhanced correlation coefficient (ECC) and its affine transform [3,3]."""
    criteria, mask = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-4), np.ones(fixed.shape, np.uint8)
    try:
        correlation, transform = cv2.findTransformECC(
            fixed, moving, initial[:2].astype(np.float32), cv2.MOTION_AFFINE, criteria, mask, 1
        )
    except cv2.error:  # no convergence: the images are blank or unrelated
        return 0.0, initial
    return correlation, np.vstack([transform, [0, 0, 1]])
