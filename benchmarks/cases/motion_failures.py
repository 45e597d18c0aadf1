"""Cases that optical flow cannot predict: a mouth, two motions in one region, and a whip pan."""

from typing import Any

import cv2
import numpy as np

from videocontrolnet import propagate

from ..oracle import Oracle
from .metrics import CaseResult, stack_images
from .scenes import GRID_X, GRID_Y, HEIGHT, WIDTH, crop_viewport, make_texture, to_uint8_video

MAX_PIXEL_ERROR = 40  # levels; a pixel is incorrect if any channel differs by more


def _draw_ellipse(center_x: float, center_y: float, radius_x: float, radius_y: float) -> np.ndarray:
    """Antialiased alpha [H,W,1], which is empty if `radius_y` is under 0.5."""
    if radius_y < 0.5:
        return np.zeros((HEIGHT, WIDTH, 1), np.float32)
    distance = np.hypot((GRID_X - center_x) / radius_x, (GRID_Y - center_y) / radius_y)
    return np.clip((1 - distance) * min(radius_x, radius_y) + 0.5, 0, 1)[..., None]


def _composite(background: Any, foreground: Any, alpha: np.ndarray) -> np.ndarray:
    return background * (1 - alpha) + np.asarray(foreground, np.float32) * alpha


def _add_noise(rng: np.random.Generator, video: np.ndarray) -> np.ndarray:
    return to_uint8_video((frame + rng.normal(0, 1.5, frame.shape)) / 255 for frame in video)


def _score_regions(source: np.ndarray, target: np.ndarray, regions: Any, limit: float, **options: Any) -> CaseResult:
    """The clip is one shot, and no frame has over `limit` of its bool [H,W] region incorrect."""
    frames = list(propagate(source, painter=Oracle(target), **options))
    output, shot_count = stack_images(frames), frames[-1].shot + 1
    is_incorrect = cv2.absdiff(output, target).max(axis=-1) > MAX_PIXEL_ERROR
    error_rate = is_incorrect.mean(axis=(1, 2), where=regions).max()
    summary = f"incorrect pixels {error_rate:.0%} in the worst frame (expected <= {limit:.0%}), {shot_count} shot(s)"
    return CaseResult(error_rate <= limit and shot_count == 1, summary, (target, output))


def check_talking_mouth(rng: np.random.Generator, **options: Any) -> CaseResult:
    """The mouth of an 80 px face is closed in both keyframes, and opens between them."""
    centers, apertures = 128 + 3 * np.sin(np.arange(37) / 9), np.sin(np.arange(37) * np.pi / 6) ** 2

    def render_face(skin_color: list[float], iris_color: list[float], lip_color: list[float]) -> np.ndarray:
        background, skin_texture, frames = crop_viewport(make_texture(rng)), make_texture(rng), []
        for x, aperture in zip(centers, apertures, strict=True):
            skin = np.array(skin_color, np.float32) + 0.25 * (crop_viewport(skin_texture, 128 - x) - 0.5)
            frame = _composite(background, skin, _draw_ellipse(x, 72, 29, 40))
            for eye_x in (x - 11, x + 11):
                frame = _composite(frame, 0.35 * skin, _draw_ellipse(eye_x, 60, 7, 1.2))
                frame = _composite(frame, 0.6 * skin, _draw_ellipse(eye_x, 69.5, 5.5, 0.6))
                eye = _composite(np.array([0.9, 0.88, 0.85]), iris_color, _draw_ellipse(eye_x, 68, 2.4, 2.4))
                frame = _composite(frame, eye, _draw_ellipse(eye_x, 67.8, 5.5, 2.2))
            mouth_y = 93 + 1.5 * aperture
            frame = _composite(frame, lip_color, _draw_ellipse(x, mouth_y, 10, 2.5 + 3 * aperture))
            frames.append(_composite(frame, [0.12, 0.04, 0.04], _draw_ellipse(x, mouth_y, 7.5, 3 * aperture)))
        return to_uint8_video(frames)

    source = render_face([0.78, 0.58, 0.47], [0.2, 0.13, 0.08], [0.65, 0.35, 0.33])
    target = render_face([0.4, 0.65, 0.45], [0.05, 0.05, 0.35], [0.85, 0.2, 0.3])
    regions = np.stack([_draw_ellipse(x, 94.5, 10, 5.5)[..., 0] > 0.5 for x in centers])
    return _score_regions(_add_noise(rng, source), target, regions, 0.2, **options)


def _render_overlay_pan(rng: np.random.Generator, speed: int, alphas: list[np.ndarray], color: Any) -> np.ndarray:
    scene = make_texture(rng)
    return to_uint8_video(_composite(crop_viewport(scene, speed * t), color, alpha) for t, alpha in enumerate(alphas))


def check_fence_parallax(rng: np.random.Generator, **options: Any) -> CaseResult:
    """Bars 3 px wide and 12 px apart move 2 px per frame, and the background behind them 1 px."""
    alphas = [(((GRID_X + 2 * t) % 12 < 3) & (GRID_Y >= 60))[..., None] for t in range(37)]
    source = _add_noise(rng, _render_overlay_pan(rng, 1, alphas, [0.92, 0.92, 0.88]))
    return _score_regions(source, _render_overlay_pan(rng, 1, alphas, [0.1, 0.05, 0.3]), GRID_Y >= 60, 0.05, **options)


def check_static_overlay(rng: np.random.Generator, **options: Any) -> CaseResult:
    """A logo keeps its screen coordinates during a pan."""
    font = cv2.FONT_HERSHEY_SIMPLEX
    text = cv2.putText(np.zeros((HEIGHT, WIDTH), np.uint8), "TV 24", (190, 24), font, 0.55, 255, 2, cv2.LINE_AA)
    alphas = [text[..., None] / np.float32(255)] * 49
    source = _add_noise(rng, _render_overlay_pan(rng, 2, alphas, [1, 1, 1]))
    return _score_regions(source, _render_overlay_pan(rng, 2, alphas, [1, 0.9, 0.1]), text > 127, 0.1, **options)


def check_whip_pan(rng: np.random.Generator, **options: Any) -> CaseResult:
    """A pan of 400 px in 8 frames, with the motion blur of a 180-degree shutter."""
    speeds = np.r_[np.zeros(14), 10, 35, 65, 90, 90, 65, 35, 10, np.zeros(18)]

    def render_pan(scene: np.ndarray) -> np.ndarray:
        exposures = (
            x + np.linspace(-v / 4, v / 4, int(v / 2) + 1) for x, v in zip(np.cumsum(speeds), speeds, strict=True)
        )
        return to_uint8_video(np.mean([crop_viewport(scene, x) for x in shifts], axis=0) for shifts in exposures)

    scene = make_texture(rng)
    target = render_pan(np.clip(0.7 * (np.roll(scene, 1, axis=2) + make_texture(rng)) - 0.2, 0, 1))
    return _score_regions(_add_noise(rng, render_pan(scene)), target, True, 0.05, **options)
