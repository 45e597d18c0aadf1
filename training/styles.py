"""The demonstration model's styles, as image filters that produce its training targets.

A filter takes an image ([S,S,3]) and its Canny edges ([S,S,1]) and returns [S,S,3], all float32 in about [0, 1].
"""

from collections.abc import Callable

import cv2
import numpy as np

from .images import sample_smooth_noise

Style = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma).reshape(image.shape)


def _draw_strokes(edges: np.ndarray, *, width: float) -> np.ndarray:
    """The opacity of lines along `edges`. It is lower where edges are dense, to separate contours from texture."""
    edge_density = (_blur_image(edges, 4) * 4.5 - 0.55).clip(0, 0.6)
    return (_blur_image(edges, width) * width * 3.2).clip(0, 1) * (1 - edge_density)


def _smooth_colors(image: np.ndarray, *, saturation: float) -> np.ndarray:
    smoothed = cv2.bilateralFilter(cv2.medianBlur(image, 5), 9, 0.2, 5)
    gray = smoothed.mean(2, keepdims=True)
    return (gray + saturation * (smoothed - gray)).clip(0, 1)


def _hue_to_rgb(hue: np.ndarray) -> np.ndarray:
    return (0.5 + 0.7 * np.cos(2 * np.pi * (hue - np.array([0, 1 / 3, 2 / 3], np.float32)))).clip(0, 1)


def _blend_color(background: np.ndarray, color: tuple[float, float, float], opacity: np.ndarray) -> np.ndarray:
    return background + opacity * (np.array(color, np.float32) - background)


def render_ink_sketch(image: np.ndarray, edges: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    darkness = 1 - _blur_image(image.mean(2, keepdims=True), 1.5)
    shading = (_blur_image(edges, 5) * 5).clip(0, 1) * darkness * 0.45
    background = np.broadcast_to(np.array([0.96, 0.94, 0.88], np.float32), image.shape)
    shaded = _blend_color(background, (0.25, 0.27, 0.33), shading)
    return _blend_color(shaded, (0.04, 0.04, 0.08), _draw_strokes(edges, width=0.9))


def render_neon_lights(image: np.ndarray, edges: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    color = _hue_to_rgb(0.7 + 0.15 * sample_smooth_noise(rng, len(edges), cell_size=70))
    strokes = _draw_strokes(edges, width=0.9)
    glow = color * (0.8 * strokes + _blur_image(strokes, 4))
    return np.array([0.02, 0.01, 0.06], np.float32) + glow + 0.3 * strokes**2


def render_blueprint(image: np.ndarray, edges: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    background = np.array([0.06, 0.24, 0.58], np.float32) + 0.1 * (_blur_image(image.mean(2, keepdims=True), 2) - 0.5)
    return _blend_color(background, (0.92, 0.97, 1.0), _draw_strokes(edges, width=0.8))


def render_watercolor(image: np.ndarray, edges: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (0.45 + 0.55 * _smooth_colors(image, saturation=1.8)) * (1 - 0.55 * _draw_strokes(edges, width=1.0))


def render_oil_painting(image: np.ndarray, edges: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return _smooth_colors(image, saturation=1.3) * (1 - 0.3 * _draw_strokes(edges, width=0.9))


def render_stained_glass(image: np.ndarray, edges: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    colors = _smooth_colors(image, saturation=4)
    colors = (colors + 0.05) / (colors.max(2, keepdims=True) + 0.2)
    return _blend_color(colors, (0.03, 0.03, 0.03), (1.3 * _draw_strokes(edges, width=1.2)).clip(0, 1))


STYLES: dict[str, Style] = {
    "ink sketch": render_ink_sketch,
    "neon lights": render_neon_lights,
    "blueprint": render_blueprint,
    "watercolor": render_watercolor,
    "oil painting": render_oil_painting,
    "stained glass": render_stained_glass,
}
