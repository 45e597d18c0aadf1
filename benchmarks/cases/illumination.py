"""Cases for camera pan artifacts, letterbox bars and illumination changes."""

from typing import Any

import numpy as np

from videocontrolnet import PaintRequest, propagate

from .metrics import CaseResult, compute_banding, propagate_with_oracle, stack_images, translate_with_demo
from .scenes import GRID_Y, crop_viewport, make_gray_pan, make_texture, to_uint8_video


def check_pan_seams(rng: np.random.Generator, **options: Any) -> CaseResult:
    """During a pan, the demonstration model's background keeps its brightness and has no vertical seams."""
    output = translate_with_demo(rng, make_gray_pan(rng, 100, speed=2), "ink sketch", **options)
    first_profile, last_profile = (np.quantile(frame.mean(axis=-1), 0.7, axis=0)[8:-8] for frame in output[[0, -1]])
    first_step, last_step = (abs(profile[4:] - profile[:-4]).max() for profile in (first_profile, last_profile))
    darkening, max_step = first_profile.mean() - last_profile[-100:].mean(), first_step + 3
    summary = f"darkening {darkening:.0f} (expected <= 5), largest step {last_step:.0f} (expected <= {max_step:.0f})"
    return CaseResult(darkening <= 5 and last_step <= max_step, summary, (output,))


def check_pan_streaks(rng: np.random.Generator, **options: Any) -> CaseResult:
    """After a long pan, the output has little more horizontal banding than a frame that is generated independently."""
    source = make_gray_pan(rng, 73, speed=4)
    output = translate_with_demo(rng, source, "oil painting", strength=0.6, gop_size=8, **options)
    baseline = translate_with_demo(rng, source[-1:], "oil painting", strength=0.6, **options)[0]
    banding, max_banding = compute_banding(output[-1]), compute_banding(baseline) + 0.25
    return CaseResult(banding <= max_banding, f"banding {banding:.0%} (expected <= {max_banding:.0%})", (output,))


def check_letterbox(rng: np.random.Generator, **options: Any) -> CaseResult:
    """Letterbox bars stay black."""
    scene, bar_mask = make_texture(rng), (GRID_Y < 18) | (GRID_Y >= 126)
    source = to_uint8_video(crop_viewport(scene, 3 * t) * ~bar_mask[..., None] for t in range(30))
    output = translate_with_demo(rng, source, "oil painting", **options)
    bar_level = output[:, (GRID_Y < 14) | (GRID_Y >= 130)].mean()
    return CaseResult(bar_level <= 8, f"mean bar level {bar_level:.0f} (expected <= 8)", (output,))


def check_fading_flash(rng: np.random.Generator, **options: Any) -> CaseResult:
    """A flash that decays over four frames is not detected as a cut, and the output is unchanged after it."""
    flash_opacities = dict(zip(range(13, 18), (1, 0.7, 0.45, 0.25, 0.1), strict=True))
    scene, stylized_scene = crop_viewport(make_texture(rng)), crop_viewport(make_texture(rng))

    def add_flash(image: np.ndarray, index: int) -> np.ndarray:
        return image + (1 - image) * flash_opacities.get(index, 0)

    def generate_frame(request: PaintRequest) -> np.ndarray:  # varies between calls, as diffusion does
        image = stylized_scene + 0.35 * (crop_viewport(make_texture(rng)) - 0.5)
        return to_uint8_video([add_flash(image, request.index)])[0]

    frames = list(propagate(to_uint8_video(add_flash(scene, t) for t in range(30)), painter=generate_frame, **options))
    output, shot_count = stack_images(frames), frames[-1].shot + 1
    difference = abs(output[-1].astype(np.float32) - output[0]).mean()
    summary = f"shot count {shot_count} (expected 1), difference from frame 0 {difference:.1f} (expected <= 3)"
    return CaseResult(shot_count == 1 and difference <= 3, summary, (output,))


def check_sunset(rng: np.random.Generator, **options: Any) -> CaseResult:
    """A color shift to orange at constant brightness is transferred to the output."""
    scenes = make_texture(rng), make_texture(rng)
    gains = [1 + np.clip((t - 5) / 60, 0, 1) * np.array([0.2, -0.03, -0.25], np.float32) for t in range(80)]
    source, target = (
        to_uint8_video(crop_viewport(scene, 0.5 * t) * gain for t, gain in enumerate(gains)) for scene in scenes
    )
    output = propagate_with_oracle(source, target, **options)
    images = to_uint8_video([crop_viewport(scenes[1], 39.5)])[0], output[-1], target[-1]
    baseline, actual, expected = (image[..., 0].mean() - image[..., 2].mean() for image in images)
    fraction = (actual - baseline) / (expected - baseline)
    return CaseResult(fraction >= 0.8, f"transferred color shift {fraction:.0%} (expected >= 80%)", (target, output))
