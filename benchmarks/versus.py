"""Compare the speed of the presets with the paper's method and with ControlNet on every frame.

The clips are concatenated into one file, which every preset reads, translates and writes. All methods use the same
device and dtype, and full-size models with random weights. The output of an untrained FlowFormer is unusable, so it
runs for its compute cost and DIS supplies the flow.
"""

import argparse
import copy
import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import diffusers
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from videocontrolnet import DisFlow, FlowEstimator, FlowFormer, open_video, write_video
from videocontrolnet.components.ops.images import to_tensor

from .clips import add_clips_argument, list_clips
from .full_size import build_components, build_pipeline, build_safety_components, select_device, write_lcm_lora
from .meter import Cost, OperationCounter, Stages, profile_call

PAPER_STEP_COUNT = 20
PAPER_GOP_SIZE = 10
PAPER_FLOWS_PER_GOP = 2 + 4 * (PAPER_GOP_SIZE - 1)  # two for the P-frame and four per B-frame
SAMPLE_FRAME_COUNT = 37  # operations are counted over an I-frame and one GoP of the maximum size
PAPER_METHOD, PER_FRAME_METHOD = "paper's recipe", "ControlNet on every frame"  # keys of the JSON report


class TimedFlow(FlowEstimator):
    """Runs `network` for its compute cost, and returns the flow that DIS computes concurrently on the CPU."""

    def __init__(self, network: Any) -> None:
        self.network = network

    def with_limits(self, *, max_area: int, iterations: int) -> Self:
        self.network = self.network.with_limits(max_area=max_area, iterations=iterations)
        return self

    def estimate_pairs(self, frames: Tensor, pairs: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        with ThreadPoolExecutor(1) as executor:
            dis_result = executor.submit(DisFlow().estimate_pairs, frames.cpu(), pairs)
            self.network.estimate_pairs(frames, pairs)
            forward, backward = dis_result.result()
        return forward.to(frames.device), backward.to(frames.device)


@dataclass
class SpeedBenchmark:
    device: str
    network: Any
    video_path: Path
    clip_lengths: dict[str, int]  # of the clips that are concatenated in `video_path`

    def measure_call(self, function: Callable[[], object], stages: Stages, default_stage: str) -> Cost:
        """Counting distorts GPU timings, so on a GPU the counted run is the warm-up for a second, timed run."""
        with OperationCounter() as counter:
            cost = profile_call(function, stages, default_stage, self.device)
        if self.device == "cuda":
            cost = profile_call(function, stages, default_stage, self.device)
        return cost._replace(operation_count=counter.counts_by_name.total())

    def measure_baselines(self, components: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Both baselines repeat identical calls, which are measured once. Warping, masking and I/O are excluded."""
        frames = list(islice(open_video(self.video_path), 2))
        image = Image.fromarray(np.pad(frames[0], ((0, -len(frames[0]) % 8), (0, 0), (0, 0))))
        mask = image.convert("L").point(lambda level: 255 * (level > 128))
        pipe = diffusers.StableDiffusionControlNetInpaintPipeline(**components)
        pipe.set_progress_bar_config(disable=True)
        stages = get_common_stages(pipe) | {"denoising": [(pipe.unet, "forward"), (pipe.controlnet, "forward")]}
        inpaint_cost = self.measure_call(
            lambda: pipe("a swan", image, mask, image, num_inference_steps=PAPER_STEP_COUNT), stages, "other"
        )
        tensors = [to_tensor(frame, self.device) for frame in frames]
        flow_cost = self.measure_call(lambda: self.network.estimate(*tensors), {}, "flow")
        paper_cost = inpaint_cost.add(flow_cost.scale(PAPER_FLOWS_PER_GOP)).scale(1 / PAPER_GOP_SIZE)
        return {PAPER_METHOD: summarize_cost(paper_cost), PER_FRAME_METHOD: summarize_cost(inpaint_cost)}

    def measure_preset(self, pipe: Any, preset: str, cuda_graphs: bool) -> dict[str, Any]:
        flow, timestamps, frame_types = TimedFlow(self.network), list[float](), list[str]()

        def translate_video(frame_count: int | None = None) -> None:
            video, flow.network = islice(open_video(self.video_path), frame_count), copy.copy(self.network)
            timestamps[:], frame_types[:] = [time.perf_counter()], []

            def iterate_images() -> Iterator[np.ndarray]:
                for frame in pipe.stream(video, "a swan", preset=preset, flow=flow, cuda_graphs=cuda_graphs):
                    timestamps.append(time.perf_counter())
                    frame_types.append(frame.kind)
                    yield frame.image

            with TemporaryDirectory() as directory:
                write_video(Path(directory, "output.mp4"), iterate_images(), rate=24)

        stages = get_common_stages(pipe) | {
            "denoising": [(pipe, "denoise_latents")],
            "flow": [(flow, "estimate_pairs")],
        }
        with OperationCounter() as counter:
            cost = profile_call(lambda: translate_video(SAMPLE_FRAME_COUNT), stages, "other", self.device)
        operations_per_frame = counter.counts_by_name.total() / len(frame_types)
        if self.device == "cuda" or sum(self.clip_lengths.values()) > SAMPLE_FRAME_COUNT:
            cost = profile_call(translate_video, stages, "other", self.device)
        clip_boundaries = np.cumsum([0, *self.clip_lengths.values()])
        frame_rates = np.diff(clip_boundaries) / np.diff(np.take(timestamps, clip_boundaries))
        return summarize_cost(cost.scale(1 / len(frame_types))._replace(operation_count=operations_per_frame)) | {
            "key_frames": len(frame_types) - frame_types.count("B"),
            "by_clip": dict(zip(self.clip_lengths, frame_rates.tolist(), strict=True)),
        }


def get_common_stages(pipe: Any) -> dict[str, list[tuple[Any, str]]]:
    return {"autoencoder": [(pipe.vae, "encode"), (pipe.vae, "decode")], "safety": [(pipe, "run_safety_checker")]}


def summarize_cost(frame_cost: Cost) -> dict[str, Any]:
    return {
        "frames_a_second": 1 / sum(frame_cost.stage_seconds.values()),
        "seconds_a_frame": frame_cost.stage_seconds,
        "peak_gb": frame_cost.peak_bytes / 1e9,
        "operations_a_frame": frame_cost.operation_count,
    }


def concatenate_clips(paths: list[Path], output_path: Path, size: tuple[int, int], max_frames: float) -> dict[str, int]:
    """Write up to `max_frames` frames, cropped and scaled to `size`. Return the frame count per clip name."""
    clip_lengths: Counter[str] = Counter()

    def iterate_frames() -> Iterator[Image.Image]:
        for path in paths:
            for frame in open_video(path):
                if clip_lengths.total() < max_frames:
                    clip_lengths[path.stem] += 1
                    yield ImageOps.fit(Image.fromarray(frame), size)

    write_video(output_path, iterate_frames(), rate=24)
    return clip_lengths


def print_report(report: dict[str, Any]) -> None:
    for name, row in report["methods"].items():
        stages = ", ".join(f"{stage} {1000 * seconds:.1f}" for stage, seconds in row["seconds_a_frame"].items())
        speedup = f", {report['speedup'][name]:.1f}× the paper's method" if name in report["speedup"] else ""
        print(f"{name}: {row['frames_a_second']:.3g} fps{speedup}")
        print(f"  ms/frame: {stages}; {row['peak_gb']:.1f} GB; {row['operations_a_frame']:.0f} operations/frame")
        if "by_clip" in row:
            frame_rates = ", ".join(f"{clip} {rate:.3g}" for clip, rate in row["by_clip"].items())
            print(f"  {row['key_frames']} keyframes; fps per clip: {frame_rates}")
    print(f"{report['setting']}. Random weights; FlowFormer runs for its compute cost and DIS supplies the flow.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_clips_argument(parser)
    parser.add_argument("--quick", action="store_true", help=f"use only the first {SAMPLE_FRAME_COUNT} frames")
    parser.add_argument("--cuda-graphs", action="store_true")
    parser.add_argument("--half-flow", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    clip_paths, (device, dtype) = list_clips(options.clips), select_device()
    components = build_components(device, dtype) | build_safety_components(device, dtype)
    width, height = (960, 540) if device == "cuda" else (512, 288)
    with TemporaryDirectory() as directory:
        write_lcm_lora(components["unet"], Path(directory))
        video_path, max_frames = Path(directory, "input.mp4"), SAMPLE_FRAME_COUNT if options.quick else math.inf
        clip_lengths = concatenate_clips(clip_paths, video_path, (width, height), max_frames)
        network = FlowFormer(tolerance=0).to(device).eval()
        network.register_to_config(half_precision=options.half_flow)
        benchmark = SpeedBenchmark(device, network, video_path, clip_lengths)
        baselines, pipe = benchmark.measure_baselines(components), build_pipeline(components, lcm_lora=directory)
        pipe.set_progress_bar_config(disable=True)
        presets = {name: benchmark.measure_preset(pipe, name, options.cuda_graphs) for name in ("balanced", "fast")}
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    paper_frame_rate = baselines[PAPER_METHOD]["frames_a_second"]
    report = {
        "methods": baselines | presets,
        "speedup": {name: row["frames_a_second"] / paper_frame_rate for name, row in presets.items()},
        "setting": f"{sum(clip_lengths.values())} frames of {width}×{height}, {hardware}, {pipe.unet.dtype}",
    }
    if options.json:
        print(json.dumps(report))
    else:
        print_report(report)


if __name__ == "__main__":
    main()
