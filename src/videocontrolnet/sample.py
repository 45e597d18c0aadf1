"""The synthetic sample clip: a village landscape of outlined layers with parallax motion."""

import cv2
import numpy as np

from .media.synthetic_video import Layer, make_linear_path, render_layers

WIDTH, HEIGHT, FRAME_COUNT = 384, 256, 48
FRAME_RATE = 16  # frames per second
LAYER_SIZE = 640, 288  # (width, height); layers tile beyond it
SUPERSAMPLING = 3  # for antialiasing
OUTLINE_COLOR = (45, 40, 55)

Color = tuple[int, int, int]
Vector = tuple[float, float]


class Canvas:
    def __init__(self) -> None:
        self.pixels = np.zeros((LAYER_SIZE[1] * SUPERSAMPLING, LAYER_SIZE[0] * SUPERSAMPLING, 4), np.uint8)

    def draw_polygon(self, points: np.ndarray | list[Vector], color: Color, *, outline: bool = True) -> None:
        vertices = [np.round(np.array(points) * SUPERSAMPLING).astype(np.int32)]
        cv2.fillPoly(self.pixels, vertices, (*color, 255))
        if outline:
            cv2.polylines(self.pixels, vertices, True, (*OUTLINE_COLOR, 255), 4)

    def draw_rectangle(self, left: float, top: float, right: float, bottom: float, color: Color) -> None:
        self.draw_polygon([(left, top), (right, top), (right, bottom), (left, bottom)], color)

    def draw_ellipse(self, x: float, y: float, radii: Vector, color: Color, *, outline: bool = True) -> None:
        angles = np.linspace(0, 2 * np.pi, 48)
        self.draw_polygon(np.stack([np.cos(angles), np.sin(angles)], 1) * radii + (x, y), color, outline=outline)

    def draw_circles(self, circles: list[tuple[int, int, int]], color: Color) -> None:
        """Draw (x, y, radius) circles with a single outline around their union."""
        for x, y, radius in circles:
            self.draw_ellipse(x, y, (radius + 1.4,) * 2, OUTLINE_COLOR, outline=False)
        for x, y, radius in circles:
            self.draw_ellipse(x, y, (radius, radius), color, outline=False)

    def draw_ground(self, baseline: float, amplitude: float, cycle_count: int, color: Color) -> None:
        x = np.linspace(-8, LAYER_SIZE[0] + 8, 160)
        y = baseline + amplitude * np.sin(2 * np.pi * cycle_count * x / LAYER_SIZE[0] + cycle_count)
        self.draw_polygon(np.vstack([np.stack([x, y], 1), [(x[-1], LAYER_SIZE[1]), (x[0], LAYER_SIZE[1])]]), color)

    def to_layer(self, velocity: Vector, start: Vector = (0, 0)) -> Layer:
        rgba = cv2.resize(self.pixels, LAYER_SIZE, interpolation=cv2.INTER_AREA) / np.float32(255)
        color = np.where(rgba[..., 3:] > 0, rgba[..., :3] / rgba[..., 3:].clip(1e-3), np.divide(OUTLINE_COLOR, 255))
        # Low-amplitude noise gives optical flow a texture to match inside uniform regions.
        noise = cv2.GaussianBlur(np.random.default_rng(0).standard_normal(LAYER_SIZE[::-1], np.float32), (0, 0), 1.5)
        color = (color + 0.05 * noise[..., None]).astype(np.float32)
        return Layer(color, rgba[..., 3], make_linear_path(FRAME_COUNT, velocity, start))


def _draw_sky() -> Canvas:
    canvas = Canvas()
    canvas.pixels[:] = np.linspace((110, 175, 240, 255), (330, 270, 200, 255), len(canvas.pixels)).clip(0, 255)[:, None]
    canvas.draw_ellipse(330, 42, (20, 20), (255, 220, 90))
    for x, y in ((50, 40), (215, 30)):
        cloud = [(x - 20, y + 4, 9), (x - 6, y - 2, 13), (x + 10, y + 1, 11), (x + 23, y + 5, 8)]
        canvas.draw_circles(cloud, (255, 255, 255))
    return canvas


def _draw_mountains() -> Canvas:
    canvas = Canvas()
    for x, top in ((150, 88), (380, 84), (40, 76), (265, 68)):
        canvas.draw_polygon([(x - 125, 215), (x, top), (x + 125, 215)], (130, 140, 185))
        half_width = 26 * 125 / (215 - top)
        snow = [(0, 0), (half_width, 26), (half_width / 2, 21), (0, 30), (-half_width / 2, 21), (-half_width, 26)]
        canvas.draw_polygon(np.add(snow, (x, top)), (250, 250, 255))
    return canvas


def _draw_balloon() -> Canvas:
    canvas = Canvas()
    canvas.draw_polygon([(43, 78), (77, 78), (65, 104), (55, 104)], (250, 235, 200))
    for width, color in ((25, (225, 60, 60)), (17, (255, 240, 200)), (7, (225, 60, 60))):
        canvas.draw_ellipse(60, 60, (width, 28), color)
    canvas.draw_rectangle(53, 102, 67, 112, (150, 95, 50))
    return canvas


def _draw_village() -> Canvas:
    canvas = Canvas()
    canvas.draw_ground(178, 9, 3, (150, 200, 105))
    wall_colors = ((250, 235, 200), (245, 190, 120), (240, 245, 250), (240, 175, 165), (250, 225, 130))
    for index, wall_color in enumerate(wall_colors):
        x, floor, eaves = 45 + 92 * index, 206 + 4 * (index % 2), 172 - 9 * (index % 3)
        canvas.draw_rectangle(x + 10, eaves - 24, x + 17, eaves, (170, 90, 70))
        canvas.draw_rectangle(x - 25, eaves, x + 25, floor, wall_color)
        canvas.draw_polygon([(x - 31, eaves), (x, eaves - 25), (x + 31, eaves)], (200, 75, 55))
        canvas.draw_rectangle(x - 17, floor - 21, x - 5, floor, (120, 75, 50))
        canvas.draw_rectangle(x + 4, eaves + 8, x + 17, eaves + 21, (90, 150, 215))
    return canvas


def _draw_roadside() -> Canvas:
    canvas = Canvas()
    canvas.draw_ground(232, 4, 4, (90, 165, 80))
    for x in (90, 290, 480):
        canvas.draw_rectangle(x - 5, 185, x + 5, 246, (130, 85, 55))
        canvas.draw_circles([(x - 18, 178, 18), (x + 18, 176, 19), (x, 156, 21), (x, 182, 16)], (55, 140, 70))
        for dx, y in ((-17, 178), (4, 154), (17, 180)):
            canvas.draw_ellipse(x + dx, y, (3.5, 3.5), (240, 80, 60))
    for x in (160, 370):
        canvas.draw_rectangle(x - 6, 230, x + 62, 235, (245, 240, 225))
        for post in range(x, x + 60, 17):
            canvas.draw_rectangle(post, 221, post + 6, 248, (245, 240, 225))
    return canvas


def make_sample_clip() -> list[np.ndarray]:
    """Return 48 uint8 [256,384,3] frames. Nearer layers move faster and occlude the farther ones."""
    layers = [
        _draw_sky().to_layer((-0.1, 0)),
        _draw_mountains().to_layer((-0.35, 0)),
        _draw_balloon().to_layer((1.6, -0.5), start=(70, 22)),
        _draw_village().to_layer((-1.1, 0)),
        _draw_roadside().to_layer((-2.6, 0)),
    ]
    return list(render_layers(layers, WIDTH, HEIGHT))
