"""Measure the RMS error of samplers against a 200-step DDIM solution, on the demonstration model."""

import argparse
from collections.abc import Iterator
from typing import Any

import diffusers
import numpy as np
import torch

from videocontrolnet import VideoControlNetPipeline
from videocontrolnet.jobs.settings import DEMO_STYLES

from .clips import add_clips_argument, load_clips

STEP_COUNTS = {"DDIM": (20,), "DPMSolverMultistep": (10, 12, 14, 16), "UniPCMultistep": (12,)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_clips_argument(parser)
    frames = [clip[0] for clip in load_clips(parser.parse_args().clips, area=256 * 144).values()]
    pipe: Any = VideoControlNetPipeline.from_template("demo")
    pipe.set_progress_bar_config(disable=True)
    scheduler_config = pipe.scheduler.config

    def generate_images(guidance: float, sampler: str, step_count: int) -> Iterator[np.ndarray]:
        """Yield one image per style, in [0, 255]."""
        options = {
            "preset": "paper",
            "guidance_scale": guidance,
            "num_inference_steps": step_count,
            "output_type": "np",
        }
        for index, style in enumerate(DEMO_STYLES):
            pipe.scheduler = getattr(diffusers, f"{sampler}Scheduler").from_config(scheduler_config)
            yield 255 * pipe([frames[index % len(frames)]], style, generator=torch.manual_seed(index), **options).frames

    for guidance in (pipe.config.default_guidance_scale, 7.5):
        references = list(generate_images(guidance, "DDIM", 200))
        for sampler, step_counts in STEP_COUNTS.items():
            for step_count in step_counts:
                pairs = zip(generate_images(guidance, sampler, step_count), references, strict=True)
                error = np.mean([np.sqrt(np.square(image - reference).mean()) for image, reference in pairs])
                print(f"Guidance {guidance}, {sampler}, {step_count} steps: RMS error {error:.2f} of 255", flush=True)


if __name__ == "__main__":
    main()
