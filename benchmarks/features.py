"""Time every feature through the Python API and through the CLI.

The demonstration model runs two denoising steps, so that overhead outside the model is measurable. Only the CLI
times include interpreter startup and model loading.
"""

import argparse
import inspect
import subprocess
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any

import numpy as np
import torch
from diffusers import StableDiffusionControlNetInpaintPipeline
from PIL import Image

from videocontrolnet import CachedFlow, DiffusersPainter, VideoControlNetPipeline, plan, propagate
from videocontrolnet.evaluation import evaluate
from videocontrolnet.pictures import read_keyframes
from videocontrolnet.reading import open_video
from videocontrolnet.segmenting import segment
from videocontrolnet.tracking import track_mask
from videocontrolnet.writing import write_video

STEP_COUNT = 2
measure_seconds = partial(timeit, setup="gc.enable()", number=1)
Feature = tuple[Callable[[], object], list[Any] | None]  # the Python call, and the equivalent CLI arguments


def build_features(source: Path, directory: Path, pipe: Any) -> dict[str, Feature]:
    """Write the input files to `directory`, and return the features by their names for --only and --skip."""
    video = open_video(source)
    last_index, x, y = len(video) - 1, video.width // 2, video.height // 2
    prompts = {0: "ink sketch", last_index: "blueprint"}
    mask = np.zeros((video.height, video.width), np.uint8)
    mask[video.height // 3 : -video.height // 3, video.width // 3 : -video.width // 3] = 255
    keyframes = {last_index: 255 - next(video.frames(last_index))}
    layers = {0: np.dstack([keyframes[last_index], mask])}
    images = {"mask.png": mask, f"keyframes/{last_index}.png": keyframes[last_index], "layers/0.png": layers[0]}
    for name, image in images.items():
        (directory / name).parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(directory / name)

    def save_video(frames: Iterable[Any], name: str = "python.mp4", **options: Any) -> None:
        write_video(directory / name, frames, like=open_video(source), **options)

    def stream_frames(prompt: Any = "ink sketch", **options: Any) -> Any:
        generator = torch.manual_seed(0)
        return pipe.stream(open_video(source), prompt, num_inference_steps=STEP_COUNT, generator=generator, **options)

    def run_translate(**options: Any) -> None:
        save_video(stream_frames(**options))

    def run_propagate(name: str = "python.mp4", **options: Any) -> None:
        save_video(propagate(open_video(source), **options), name)

    def run_with_flow_cache() -> None:
        run_translate(flow=CachedFlow(pipe.flow, directory / "python-flows"))

    def run_with_diffusers_pipeline() -> None:
        parameters = inspect.signature(StableDiffusionControlNetInpaintPipeline).parameters
        components = {name: component for name, component in pipe.components.items() if name in parameters}
        backend = StableDiffusionControlNetInpaintPipeline(**components)
        painter = DiffusersPainter(backend, "ink sketch", condition="canny", seed=0, num_inference_steps=STEP_COUNT)
        run_propagate(painter=painter)

    def export_keyframes() -> None:
        save_video(frames := list(stream_frames()))
        for frame in frames:
            if frame.role:
                Image.fromarray(frame.image).save(directory / f"{frame.index}.png", compress_level=1)

    def build_args(*options: Any, output: str = "command.mp4") -> list[Any]:
        settings = "--template", "demo", "--prompt", "ink sketch", "--steps", STEP_COUNT, "--seed", 0, "--overwrite"
        return ["translate", source, "-o", directory / output, *settings, *options]

    propagate_args, export_directory = ["propagate", source, "-o"], directory / "exported"
    mask_args, cache_args = ("--mask", directory / "mask.png"), ("--flow-cache", directory / "command-flows")
    key_args, layer_args = ("--keyframes", directory / "keyframes"), ("--keyframes", directory / "layers")
    return {
        "translate": (run_translate, build_args()),
        "fast": (partial(run_translate, preset="fast"), build_args("--preset", "fast")),
        "paper": (partial(run_translate, preset="paper"), build_args("--preset", "paper")),
        "preview": (lambda: next(stream_frames()), build_args("--preview", output="preview")),
        "two prompts": (partial(run_translate, prompt=prompts), build_args("--prompt-at", last_index, "blueprint")),
        "key frame": (partial(run_translate, keyframes=keyframes), build_args(*key_args)),
        "mask": (partial(run_translate, mask=mask), build_args(*mask_args)),
        "tracked mask": (lambda: run_translate(mask=track_mask(video, mask)), build_args(*mask_args, "--track-mask")),
        "click": (lambda: run_translate(mask=segment(video, points=[(x, y)])), build_args("--click", f"{x},{y}")),
        "filling the flow cache": (run_with_flow_cache, build_args(*cache_args)),
        "reading the flow cache": (run_with_flow_cache, build_args(*cache_args)),
        "WebM": (lambda: save_video(stream_frames(), "python.webm"), build_args(output="command.webm")),
        "GIF": (lambda: save_video(stream_frames(), "python.gif"), build_args(output="command.gif")),
        "folder": (lambda: save_video(stream_frames(), "python"), build_args(output="command")),
        "propagate": (partial(run_propagate, keyframes=keyframes), [*propagate_args, directory / "out.mp4", *key_args]),
        "plan": (lambda: plan(open_video(source)), ["plan", source]),
        "plan with key frames": (lambda: plan(open_video(source), keyframes=keyframes), ["plan", source, *key_args]),
        "exporting key frames": (export_keyframes, build_args("--export-keyframes", export_directory)),
        "feeding them back": (
            lambda: run_translate(keyframes=read_keyframes(export_directory, video)),
            build_args("--keyframes", export_directory),
        ),
        "layer": (partial(run_propagate, keyframes=layers), [*propagate_args, directory / "layered.mp4", *layer_args]),
        "layer alone": (
            partial(run_propagate, "python-layer.mov", keyframes=layers, layer_only=True),
            [*propagate_args, directory / "layer.mov", *layer_args, "--layer-only"],
        ),
        "ProRes": (
            lambda: save_video(stream_frames(), "python.mov", codec="prores"),
            build_args("--codec", "prores", output="command.mov"),
        ),
        "stock pipeline": (run_with_diffusers_pipeline, None),
        "evaluate": (lambda: evaluate(video, video), ["evaluate", source, source]),
    }


def run_command(arguments: list[Any]) -> None:
    subprocess.run([sys.executable, "-m", "videocontrolnet", *map(str, arguments)], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", metavar="FEATURE")
    parser.add_argument("--skip", nargs="+", default=[], metavar="FEATURE", help="skip 'click' to avoid fetching SAM 2")
    options = parser.parse_args()
    pipe: Any = VideoControlNetPipeline.from_template("demo").to("cuda" if torch.cuda.is_available() else "cpu")
    pipe.set_progress_bar_config(disable=True)
    print(f"--help\t{measure_seconds(partial(run_command, ['--help'])):.2f} s")
    for source in options.videos:
        print(f"{source.name}\tPython, s\tCLI, s")
        with TemporaryDirectory() as directory:
            for name, (function, arguments) in build_features(source, Path(directory), pipe).items():
                if name in (options.only or [name]) and name not in options.skip:
                    calls: Any = [function] if arguments is None else [function, partial(run_command, arguments)]
                    print(name, *(f"{measure_seconds(call):.1f}" for call in calls), sep="\t", flush=True)


if __name__ == "__main__":
    main()
