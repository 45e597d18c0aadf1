"""Cases for content preservation: moving objects, thin structures, text, zooms and disocclusions."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from videocontrolnet import propagate

from ..clips import read_stylized_pair
from ..oracle import compute_psnr
from .metrics import CaseResult, propagate_with_oracle, stack_images
from .scenes import HEIGHT, WIDTH, crop_viewport, make_rectangle_mask, make_stripes, make_texture, to_uint8_video


def check_fast_square(rng: np.random.Generator, **options: Any) -> CaseResult:
    """A 36 px square that moves 25 px per frame is present in every frame."""
    x_offsets = [abs((25 * t + 10) % 400 - 200) for t in range(25)]
    masks = np.stack([make_rectangle_mask(x, 45, 36, 36) for x in x_offsets])

    def render_clip(color: list[float]) -> np.ndarray:
        background, texture = crop_viewport(make_texture(rng)), make_texture(rng)
        foregrounds = [0.5 * crop_viewport(texture, -x) + color for x in x_offsets]
        return to_uint8_video(np.where(masks, foregrounds, background))

    source, target = render_clip([0.5, 0.4, 0]), render_clip([0, 0.1, 0.5])
    output = propagate_with_oracle(source, target, **options)
    is_correct = abs(output.astype(np.float32) - target).max(axis=-1, keepdims=True) < 40
    coverage = is_correct.mean(axis=(1, 2, 3), where=masks).min()
    return CaseResult(coverage >= 0.8, f"minimum coverage {coverage:.0%} (expected >= 80%)", (target, output))


def check_thin_bar(rng: np.random.Generator, **options: Any) -> CaseResult:
    """A 3 px bar that passes behind an occluder keeps its contrast."""
    occluder_mask = make_rectangle_mask(115, 40, 28, 64)
    bar_masks = np.stack([make_rectangle_mask(53 + 3 * t, 10, 3, 124) & ~occluder_mask for t in range(50)])
    source_background, target_background = (
        np.where(occluder_mask, crop_viewport(make_texture(rng)), crop_viewport(make_texture(rng))) for _ in range(2)
    )
    source = to_uint8_video(np.where(bar_masks, [0.95, 0.95, 0.9], source_background))
    target = to_uint8_video(np.where(bar_masks, [0.05, 0.05, 0.4], target_background))
    output = propagate_with_oracle(source, target, **options)
    actual, expected = ((video - 255 * target_background) * bar_masks for video in (output, target))
    contrast = ((actual * expected).sum(axis=(1, 2, 3)) / np.square(expected).sum(axis=(1, 2, 3))).min()
    return CaseResult(contrast >= 0.8, f"minimum contrast {contrast:.0%} (expected >= 80%)", (target, output))


def check_subtitles(rng: np.random.Generator, **options: Any) -> CaseResult:
    """Three consecutive captions in a static shot are all legible."""
    font = cv2.FONT_HERSHEY_SIMPLEX
    captions = [
        cv2.putText(np.zeros((HEIGHT, WIDTH), np.uint8), text, (30, 128), font, 0.6, 255, 2, cv2.LINE_AA)
        for text in ("Where did you go?", "Down to the river.", "Come back at six!")
    ]
    alpha = np.stack([captions[min(t // 12, 2)] for t in range(37)])[..., None] / 255
    source, target = (
        to_uint8_video(crop_viewport(make_texture(rng)) * (1 - alpha) + alpha * color)
        for color in ([1, 1, 1], [1, 1, 0.2])
    )
    output = propagate_with_oracle(source, target, **options)
    error_counts = (abs(output.astype(np.float32) - target).max(axis=-1) > 50).sum(axis=(1, 2))
    error_ratio = (error_counts / (alpha > 0.5).sum(axis=(1, 2, 3))).max()
    summary = f"incorrect pixels {error_ratio:.0%} of the glyph area (expected <= 10%)"
    return CaseResult(error_ratio <= 0.1, summary, (target, output))


def _make_smooth_zoom(rng: np.random.Generator, frame_count: int, final_zoom: float) -> np.ndarray:
    texture = cv2.GaussianBlur(make_texture(rng, 2 * WIDTH, 2 * HEIGHT), (0, 0), 2)
    y, x = np.mgrid[-HEIGHT // 2 : HEIGHT // 2, -WIDTH // 2 : WIDTH // 2].astype(np.float32)
    steps = np.geomspace(2, 2 / final_zoom, frame_count).tolist()
    return to_uint8_video(cv2.remap(texture, WIDTH + step * x, HEIGHT + step * y, cv2.INTER_CUBIC) for step in steps)


def check_zoom_in(rng: np.random.Generator, **options: Any) -> CaseResult:
    """During a slow 1.8× zoom, generated pixels are regenerated before they are magnified 1.45×.

    The source has no fine detail and the zoom is slow, so neither the residual nor the occlusion mask triggers
    regeneration. The painter returns stripes of a constant period, as a model draws strokes of a constant width.
    """
    source = _make_smooth_zoom(rng, 61, 1.8)
    stripes = make_stripes(*np.indices(source.shape[1:3]))
    output = propagate_with_oracle(source, [stripes] * len(source), **options)
    # The period of a sinusoid is proportional to its amplitude divided by the amplitude of its gradient.
    target_period, *periods = (image.std() / np.diff(image / 1.0, axis=1).std() for image in (stripes, *output))
    magnification = max(periods) / target_period
    summary = f"maximum stripe magnification {magnification:.2f} (expected <= 1.45)"
    return CaseResult(magnification <= 1.45, summary, (source, output))


def check_revealed(rng: np.random.Generator, clip_directory: Path, **options: Any) -> CaseResult:
    """With one user keyframe and no painter, frame 30 scores at least as well as EbSynth's.

    The metrics are the PSNR after a Gaussian blur with σ = 2 px, and the fraction of the frame that has less than
    half of the target's detail.
    """
    ebsynth_scores = {"car-roundabout": (24.3, 0.17), "dance-twirl": (16.8, 0.51)}
    scores, videos, passed = {}, [], True
    for name, (min_psnr, max_blurred_fraction) in ebsynth_scores.items():
        source, target = read_stylized_pair(clip_directory, name)
        output = stack_images(propagate(source, keyframes={0: target[0]}, **options))
        pair = np.array([output[-1], target[-1]], np.float32)
        output_detail, target_detail = (
            cv2.resize(abs(cv2.Laplacian(image.mean(2), -1)), (12, 7), interpolation=cv2.INTER_AREA) for image in pair
        )
        psnr = round(compute_psnr(*(cv2.GaussianBlur(image, (0, 0), 2) for image in pair)), 1)
        blurred_fraction = round(float(np.mean(output_detail < 0.5 * target_detail)), 2)
        scores[name] = psnr, blurred_fraction
        passed &= psnr >= min_psnr and blurred_fraction <= max_blurred_fraction
        videos += [target, output]
    return CaseResult(passed, f"PSNR and blurred fraction {scores} (EbSynth: {list(ebsynth_scores.values())})", videos)
