"""Measure image quality per preset, with DIS flow and stylized frames whose texture is independent of the source."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from videocontrolnet import PRESETS

from .cases import CLIP_CASES, DEMO_MODEL_CASES, MODEL_FREE_CASES
from .cases.metrics import propagate_with_oracle
from .clips import add_clips_argument, write_contact_sheet
from .oracle import compute_detail_ratio, compute_psnr
from .paired_clips import make_paired_clips

PAIRED_CLIP_SEED = 100
GOP_SIZE = 10


def format_scores(output: np.ndarray, target: np.ndarray) -> str:
    detail_ratio = np.mean(list(map(compute_detail_ratio, output, target)))
    return f"{compute_psnr(output, target):.1f} dB, detail ratio {detail_ratio:.2f}"


def measure_b_frames(preset: str) -> Iterator[str]:
    for speed in (1, 2, 4):
        source, target = make_paired_clips(
            21, size=(320, 192), pan=(0.4 * speed, 0.3), object_count=2, speed=speed, seed=PAIRED_CLIP_SEED + speed
        )
        is_b_frame = np.arange(len(source)) % GOP_SIZE > 0
        keyframes = {index: target[index] for index in range(0, len(source), GOP_SIZE)}
        # `repair=0` isolates motion compensation: repairs would copy the ground truth.
        output = propagate_with_oracle(source, target, keyframes=keyframes, gop_size=GOP_SIZE, repair=0, preset=preset)
        yield f"objects at {speed} px per frame: {format_scores(output[is_b_frame], target[is_b_frame])}"


def measure_slow_pan(preset: str) -> Iterator[str]:
    for object_count in (0, 2):
        source, target = make_paired_clips(301, object_count=object_count, seed=PAIRED_CLIP_SEED)
        output = propagate_with_oracle(source, target, gop_size=GOP_SIZE, preset=preset)
        yield f"frame 300 with {object_count} moving objects: {format_scores(output[-1:], target[-1:])}"


def main() -> None:
    functions: Any = MODEL_FREE_CASES + DEMO_MODEL_CASES + CLIP_CASES
    checks = {check.__name__.removeprefix("check_"): check for check in functions}
    measurements = {"twin_b_frames": measure_b_frames, "slow_pan": measure_slow_pan}  # these have no pass threshold
    case_names = [*checks, *measurements]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {', '.join(case_names)}")
    parser.add_argument("cases", nargs="*", default=case_names, help="case names (default: all)")
    add_clips_argument(parser)
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=PRESETS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sheets", type=Path, help="output directory for contact sheets")
    options = parser.parse_args()
    for name, preset in itertools.product(options.cases, options.presets):
        if name in measurements:
            print(f"     {name}, {preset}: {'; '.join(measurements[name](preset))}", flush=True)
            continue
        clip_arguments = [options.clips] if checks[name] in CLIP_CASES else []
        result = checks[name](np.random.default_rng(options.seed), *clip_arguments, preset=preset)
        print(f"{'ok  ' if result.passed else 'FAIL'} {name}, {preset}: {result.summary}", flush=True)
        if options.sheets:
            write_contact_sheet(options.sheets / f"{name}-{preset}.png", result.videos)


if __name__ == "__main__":
    main()
