"""Cases for geometric distortion of propagated pixels, and for spatially uniform cross-fades."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from videocontrolnet import propagate

from ..clips import read_clip, read_clip_masks
from ..oracle import compute_psnr
from . import scenes
from .metrics import CaseResult, compute_straightness, propagate_with_oracle, stack_images
from .scenes import crop_viewport, make_noisy_pan, make_rectangle_mask, make_stripes, make_texture, to_uint8_video


def check_line_art(rng: np.random.Generator, clip_directory: Path, **options: Any) -> CaseResult:
    """Lines in a user keyframe track a known motion despite sensor noise and moving specular highlights."""
    psnrs, videos = [], []
    for name in ("camel", "dance-twirl", "blackswan"):
        source, coordinate_maps = scenes.make_glossy_motion(rng, read_clip(clip_directory / f"{name}.mp4", 1, 640)[0])
        target = np.stack([make_stripes(x, y) for x, y in coordinate_maps])
        videos.append(stack_images(propagate(source, keyframes={0: target[0]}, **options)))
        psnrs.append(compute_psnr(videos[-1][1:, 20:-20, 20:-20], target[1:, 20:-20, 20:-20]))
    return CaseResult(np.mean(psnrs) >= 30, f"PSNR {np.round(psnrs, 1)} dB (expected mean >= 30)", videos)


def check_straight_lines(rng: np.random.Generator, clip_directory: Path, **options: Any) -> CaseResult:
    """Lines on a real clip are straight after 20 frames, inside the object mask or, without one, the central region."""
    min_scores, scores, videos = (0.95, 0.85), [], []
    for name in ("talking-head", "car-roundabout"):
        source = read_clip(clip_directory / f"{name}.mp4", 21, 320)
        stripes = make_stripes(*np.mgrid[: source.shape[1], :320])
        videos.append(stack_images(propagate(source, keyframes={0: stripes}, **options)))
        region: Any = np.s_[30:-30, 60:-60]
        if (mask_directory := clip_directory / "masks" / name).is_dir():
            region = cv2.erode(read_clip_masks(mask_directory, source)[-1], np.ones((17, 17))) > 127
        scores.append(compute_straightness(videos[-1][-1])[region].mean())
    summary = f"straightness {np.round(scores, 2)} (expected >= {min_scores})"
    return CaseResult(all(np.greater_equal(scores, min_scores)), summary, videos)


def check_green_screen(rng: np.random.Generator, **options: Any) -> CaseResult:
    """Pixels generated on a textureless background stay static while the foreground moves."""
    x_offsets = [round(100 + 70 * np.sin(t / 12)) for t in range(60)]

    def render_frames(background: Any) -> Iterator[np.ndarray]:
        texture = make_texture(rng)
        for x in x_offsets:
            yield np.where(make_rectangle_mask(x, 35, 50, 109), crop_viewport(texture, -x), background)

    source = to_uint8_video(frame + rng.normal(0, 1 / 255, frame.shape) for frame in render_frames([0.05, 0.75, 0.2]))
    output = propagate_with_oracle(source, to_uint8_video(render_frames(crop_viewport(make_texture(rng)))), **options)
    masks = [~make_rectangle_mask(x - 12, 23, 74, 121)[..., 0] for x in x_offsets]  # the background
    differences = abs(np.diff(output.astype(np.float32), axis=0))
    drift = np.mean([difference[mask].mean() for difference, mask in zip(differences, masks[1:], strict=True)])
    return CaseResult(drift <= 1, f"background difference per frame {drift:.1f} (expected <= 1)", (source, output))


def _check_cross_fade(weights: np.ndarray, videos: tuple[np.ndarray, ...]) -> CaseResult:
    """`weights`, [F,H,W,C], are the measured interpolation weights of the later keyframe."""
    first_weight, max_std = weights[0].mean(), weights.std(axis=(1, 2, 3)).max()
    summary = f"first weight {first_weight:.0%} (expected <= 12%), spatial deviation {max_std:.2f} (expected <= 0.05)"
    return CaseResult(first_weight <= 0.12 and max_std <= 0.05, summary, videos)


def check_two_looks(rng: np.random.Generator, **options: Any) -> CaseResult:
    """The cross-fade between a red and a blue user keyframe has the same weight at every pixel."""
    source = make_noisy_pan(rng, 18)
    red, blue = (to_uint8_video(0.5 * source / 255 + tint) for tint in ([0.5, 0.1, 0], [0, 0.1, 0.5]))
    output = stack_images(propagate(source, keyframes={0: red[0], 17: blue[17]}, **options))
    weights = np.diff(output[..., ::2].astype(np.float32) - red[..., ::2]) / 255
    return _check_cross_fade(weights[1:, :, 16:-16], (source, output))


def check_prompt_fade(rng: np.random.Generator, **options: Any) -> CaseResult:
    """The cross-fade into a frame of `repaint_at` has the same weight at every pixel."""
    source = make_noisy_pan(rng, 22)
    target = np.full_like(source, 230)
    target[20:] = 20
    output = propagate_with_oracle(source, target, repaint_at=[20], **options)
    return _check_cross_fade((230 - output[9:, :, 16:-16].astype(np.float32)) / 210, (source, output))
