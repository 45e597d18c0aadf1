"""Compare the temporal consistency of the demonstration model's videos with that of independent frames."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

from videocontrolnet import VideoControlNetPipeline, write_video
from videocontrolnet.evaluation import frame_scores

from .clips import add_clips_argument, load_clips

BASELINE_FRAME_COUNT = 6


def compute_warp_errors(source: np.ndarray, output: Any) -> np.ndarray:
    """Per frame, the motion-compensated difference from the previous frame; NaN at the start of a shot."""
    return np.array([score.warp_error for score in frame_scores(source, output)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_clips_argument(parser)
    parser.add_argument("--prompt", default="ink sketch")
    parser.add_argument("--save", type=Path, help="output directory for the videos")
    options = parser.parse_args()
    pipe = VideoControlNetPipeline.from_template("demo")
    pipe.set_progress_bar_config(disable=True)

    def translate_clip(clip: np.ndarray) -> list[Any]:
        return list(pipe.stream(clip, options.prompt, generator=torch.manual_seed(0)))

    print(f"| Clip | Ratio to independent frames, first {BASELINE_FRAME_COUNT} | At keyframes | Between keyframes |")
    print("|---|---|---|---|")
    for name, clip in load_clips(options.clips, area=480 * 270).items():
        frames, baseline_clip = translate_clip(clip), clip[:BASELINE_FRAME_COUNT]
        errors = compute_warp_errors(clip, [frame.image for frame in frames])
        # Identical noise for all frames is the most temporally consistent way to generate them independently.
        baseline = [translate_clip(frame[None])[0].image for frame in baseline_clip]
        ratio = np.nanmean(errors[:BASELINE_FRAME_COUNT]) / np.nanmean(compute_warp_errors(baseline_clip, baseline))
        is_keyframe = np.array([frame.kind != "B" for frame in frames])
        is_transition = is_keyframe | np.roll(is_keyframe, 1)
        keyframe_error, b_frame_error = np.nanmean(errors[is_transition]), np.nanmean(errors[~is_transition])
        print(f"| {name} | {ratio:.2f} | {keyframe_error:.3g} | {b_frame_error:.3g} |", flush=True)
        if options.save:
            write_video(options.save / f"{name}.mp4", (frame.image for frame in frames))


if __name__ == "__main__":
    main()
