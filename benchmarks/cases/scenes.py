"""Synthetic inputs for the quality cases. A texture is float [H,W,3] in [0, 1], and a clip is uint8 [F,H,W,3]."""

from collections.abc import Iterable

import cv2
import numpy as np

WIDTH, HEIGHT = 256, 144
GRID_Y, GRID_X = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)


def make_texture(rng: np.random.Generator, width: int = 1024, height: int = 256) -> np.ndarray:
    """Colored 1/f noise with hard-edged disks, float32 in [0, 1]."""
    texture = np.zeros((height, width, 3), np.float32)
    for cell_size in (64, 32, 16, 8, 4, 2):
        noise = rng.standard_normal((height // cell_size + 2, width // cell_size + 2, 3), np.float32)
        noise = 0.75 * noise[..., :1] + 0.6 * noise
        texture += cell_size**0.3 * cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    texture = rng.uniform(0.4, 0.6, 3).astype(np.float32) + 0.14 * texture / texture.std()
    for _ in range(width * height // 2500):
        center = int(rng.integers(width)), int(rng.integers(height))
        cv2.circle(texture, center, int(rng.integers(3, 10)), rng.uniform(0.1, 0.9, 3).tolist(), -1)
    return cv2.GaussianBlur(texture, (0, 0), 0.6).clip(0, 1)


def crop_viewport(texture: np.ndarray, shift: float = 0.0) -> np.ndarray:
    x = GRID_X + np.float32(60 + shift)
    return cv2.remap(texture, x, GRID_Y + 60, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)


def make_rectangle_mask(left: int, top: int, width: int, height: int) -> np.ndarray:
    return ((left <= GRID_X) & (left + width > GRID_X) & (top <= GRID_Y) & (top + height > GRID_Y))[..., None]


def to_uint8_video(frames: Iterable[np.ndarray]) -> np.ndarray:
    return (np.clip(list(frames), 0, 1) * 255).round().astype(np.uint8)


def make_gray_pan(rng: np.random.Generator, frame_count: int, speed: int) -> np.ndarray:
    scene = make_texture(rng).mean(axis=-1, keepdims=True).repeat(3, axis=-1)
    return to_uint8_video(crop_viewport(scene, speed * t) for t in range(frame_count))


def make_noisy_pan(rng: np.random.Generator, frame_count: int) -> np.ndarray:
    """A slow pan with fine detail and sensor noise."""
    scene = make_texture(rng)
    scene += 0.12 * cv2.GaussianBlur(rng.standard_normal((256, 1024), np.float32), (0, 0), 0.5)[..., None]
    frames = (crop_viewport(scene, 0.7 * t) for t in range(frame_count))
    return to_uint8_video(frame + rng.normal(0, 3 / 255, (HEIGHT, WIDTH, 1)) for frame in frames)


def make_stripes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Diagonal sinusoidal stripes with a period of 10 px along both axes, uint8 [H,W,3]."""
    return np.repeat((127.5 + 110 * np.sin((x + y) * 2 * np.pi / 10))[..., None], 3, 2).astype(np.uint8)


def make_glossy_motion(
    rng: np.random.Generator, photo: np.ndarray, frame_count: int = 25, size: tuple[int, int] = (320, 180)
) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
    """Rotate, zoom and deform the uint8 `photo` slightly, and add sensor noise and moving specular highlights.

    Returns the clip and, per frame, the (x, y) maps into `photo`, from which ground truth can be rendered.
    """
    y, x = np.mgrid[: size[1], : size[0]].astype(np.float32)
    photo, phases, frames, coordinate_maps = cv2.GaussianBlur(photo, (0, 0), 1.0), rng.uniform(0, 6, 4), [], []
    for t in range(frame_count):
        cos, sin = (1 - 0.003 * t) * np.cos(0.004 * t), (1 - 0.003 * t) * np.sin(0.004 * t)
        u, v = x - size[0] / 2, y - size[1] / 2
        map_x = photo.shape[1] / 2 + cos * u - sin * v + 0.4 * t + 2 * np.sin(y / 45 + phases[0]) * np.sin(t / 7)
        map_y = photo.shape[0] / 2 + sin * u + cos * v + 2 * np.sin(x / 60 + phases[1]) * np.sin(t / 9)
        coordinate_maps.append((map_x.astype(np.float32), map_y.astype(np.float32)))
        highlights = 14 * np.sin((x - 3 * t) / 19 + phases[2]) * np.sin((y + 1.5 * t) / 23 + phases[3])
        frame = cv2.remap(photo, *coordinate_maps[-1], cv2.INTER_CUBIC) + highlights[..., None]
        frames.append((frame + rng.normal(0, 3, frame.shape)) / 255)
    return to_uint8_video(frames), coordinate_maps
