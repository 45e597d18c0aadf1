"""Source and target clips with identical motion and independent textures, so that copying the source scores low."""

import cv2
import numpy as np

from videocontrolnet.media.synthetic_video import Layer, make_linear_path, render_layers


def make_texture(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Multi-scale colored noise, float32 [height,width,3] in [0, 1]."""
    texture = np.zeros((height, width, 3), np.float32)
    for scale, amplitude in ((1, 0.04), (2, 0.07), (4, 0.08), (10, 0.09), (30, 0.1)):
        noise = rng.standard_normal((height // scale + 2, width // scale + 2, 3), np.float32)
        noise = 0.75 * noise[..., :1] + 0.6 * noise
        texture += amplitude * cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    return (texture + rng.uniform(0.4, 0.6, 3).astype(np.float32)).clip(0, 1)


def make_paired_clips(
    frame_count: int,
    *,
    size: tuple[int, int] = (256, 160),
    pan: tuple[float, float] = (0.23, 0.0),
    object_count: int = 0,
    speed: float = 1.5,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the source and the target, both uint8 [F,H,W,3].

    The moving shapes are ellipses that oscillate at up to `speed` px per frame, and `pan` is in px per frame.
    """
    rng, (width, height) = np.random.default_rng(seed), size
    pan_distance = np.abs(pan) * frame_count
    padded_width, padded_height = (cv2.getOptimalDFTSize(int(length) + 16) for length in size + pan_distance)
    pan_path = make_linear_path(frame_count, pan, tuple(-8 - pan_distance * (np.array(pan) > 0)))
    alphas_and_paths = [(np.ones((padded_height, padded_width), np.float32), pan_path)]
    for _ in range(object_count):
        alpha = np.zeros((height + 32, width + 32), np.float32)
        radii = (rng.uniform(0.1, 0.2, 2) * height).astype(int)
        cv2.ellipse(alpha, (width // 2, height // 2), radii.tolist(), rng.uniform(0, 180), 0, 360, 1.0, -1)
        amplitudes = np.array([0.35 * width, 0.25 * height])
        frequencies = speed * rng.uniform([0.6, 0.3], [0.9, 0.5]) / amplitudes
        phases = np.arange(frame_count)[:, None] * frequencies + rng.uniform(0, 2 * np.pi, 2)
        alphas_and_paths.append((alpha, amplitudes * np.sin(phases)))

    def render_clip() -> np.ndarray:
        layers = [Layer(make_texture(rng, *alpha.shape[::-1]), alpha, path) for alpha, path in alphas_and_paths]
        return np.stack(list(render_layers(layers, *size)))

    return render_clip(), render_clip()
