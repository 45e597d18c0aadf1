"""Measure peak memory, disk usage and run time by video length, and the frames recomputed after a kill. Linux only.

python -m benchmarks.endurance memory [--frames 100 1000 10000]
python -m benchmarks.endurance disk [--frames 800] [--video VIDEO --keyframe IMAGE]
python -m benchmarks.endurance kills [--count 10]
"""

import argparse
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import cli
from videocontrolnet.jobs.journal import Journal
from videocontrolnet.reading import open_video
from videocontrolnet.writing import write_video

FRAME_SIZE = 96, 64
GOP_SIZE = 4
PRELOADED_MODULES = ["videocontrolnet.jobs.models", "videocontrolnet.jobs.renderer", "videocontrolnet.runner"]
KILLED_STATUS = 137  # the exit status that a shell reports for SIGKILL


def prepare_command(frame_count: int, directory: Path, video: Path | None, keyframe: Path | None) -> list[str]:
    """Write a single shot of `frame_count` frames as a ping-pong loop. Return the `propagate` command for it."""
    source, target = make_paired_clips(40, size=FRAME_SIZE, pan=(0.5, 0), object_count=1)
    frames = list(source if video is None else open_video(video))
    input_path, keyframe_directory = directory / "in.mp4", directory / "keyframes"
    keyframe_directory.mkdir(parents=True)
    write_video(input_path, itertools.islice(itertools.cycle([*frames, *frames[-2:0:-1]]), frame_count))
    (Image.fromarray(target[0]) if keyframe is None else Image.open(keyframe)).save(keyframe_directory / "0.png")
    arguments = ["propagate", input_path, "-o", directory / "out.mp4", "--keyframes", keyframe_directory]
    return [sys.executable, "-m", "videocontrolnet", *map(str, arguments)]


def measure_memory(command: list[str], directory: Path) -> str:
    if sys.platform == "win32":
        raise SystemExit("Measuring peak memory requires os.wait4, which is unavailable on Windows.")
    start_time = time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    assert status == 0 and len(open_video(directory / "out.mp4")) == len(open_video(directory / "in.mp4"))
    return f"{usage.ru_maxrss / 1024:.0f} MiB\t{time.monotonic() - start_time:.1f} s"


def measure_disk_usage(command: list[str], directory: Path) -> str:
    """Report the peak size of all files that `command` writes, including temporary files."""

    def get_directory_size() -> int:
        return sum((parent / name).stat().st_size for parent, _, names in directory.walk() for name in names)

    initial_size = peak_size = get_directory_size()
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            with suppress(FileNotFoundError):
                peak_size = max(peak_size, get_directory_size())
            time.sleep(0.02)
    assert process.returncode == 0
    output_size = (directory / "out.mp4").stat().st_size
    return f"peak {(peak_size - initial_size) / 1e6:.1f} MB\toutput {output_size / 1e6:.1f} MB"


def start_command(arguments: Sequence[object], log_path: Path, exit_index: int | None = None) -> BaseProcess:
    """Start the CLI in a process that appends finished frame indices to `log_path` and aborts at frame `exit_index`.

    On Linux it forks from a server that has imported torch, so that a kill interrupts the job and not the imports.
    """
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    if context.get_start_method() == "forkserver":
        context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=_run_logged_command, args=(list(map(str, arguments)), log_path, exit_index))
    process.start()
    return process


def _run_logged_command(arguments: list[str], log_path: Path, exit_index: int | None) -> None:
    original_add = Journal.add_gop

    def log_and_add(self: Journal, gop: Sequence[Any], exports: Sequence[Any]) -> None:
        with log_path.open("a") as file:
            print(*(frame.index for frame in gop), file=file)
        if any(frame.index == exit_index for frame in gop):
            self._save_future.result()  # makes the saved state independent of disk speed
            os._exit(KILLED_STATUS)  # skips cleanup like SIGKILL, on every platform
        original_add(self, gop, exports)

    Journal.add_gop = log_and_add  # type: ignore[method-assign]
    sys.exit(cli.main(arguments))


def measure_kills(kill_count: int, directory: Path) -> None:
    shots = [
        make_paired_clips(length, size=FRAME_SIZE, pan=(1.5, 0), object_count=1, seed=length)[0] for length in (11, 9)
    ]
    frames = np.concatenate(shots)
    write_video(directory / "in.mp4", frames)
    settings = ["--template", "demo", "--prompt", "ink sketch", "--seed", 1, "--steps", 1, "--gop-size", GOP_SIZE]

    def start_run(name: str) -> BaseProcess:
        arguments = ["translate", directory / "in.mp4", "-o", directory / name, *settings]
        return start_command(arguments, directory / f"{name}.log")

    baseline, start_time = start_run("baseline"), time.monotonic()
    baseline.join()
    duration, expected = time.monotonic() - start_time, np.stack(list(open_video(directory / "baseline")))
    rng, run_names = random.Random(0), map("run{}".format, itertools.count())
    print("killed at\tframes finished\tframes recomputed\tequal to the uninterrupted run")
    while kill_count > 0:
        name, time_fraction = next(run_names), rng.random()
        process, log_path = start_run(name), directory / f"{name}.log"
        log_path.touch()
        process.join(time_fraction * duration)
        process.kill()
        process.join()
        if process.exitcode == 0:
            continue  # finished before the kill
        kill_count -= 1
        finished_count = len(log_path.read_text().split())
        start_run(name).join()
        recomputed_count = len(log_path.read_text().split()) - len(frames)
        is_equal = np.array_equal(list(open_video(directory / name)), expected)
        print(f"{time_fraction:.0%}\t{finished_count}\t{recomputed_count}\t{is_equal}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=["memory", "disk", "kills"])
    parser.add_argument("--frames", type=int, nargs="+", default=[100, 1000, 10000], help="video lengths")
    parser.add_argument("--count", type=int, default=10, help="number of kills")
    parser.add_argument("--video", type=Path, help="video to loop (default: a synthetic clip)")
    parser.add_argument("--keyframe", type=Path, help="user keyframe for frame 0 of --video")
    options = parser.parse_args()
    with TemporaryDirectory() as root:
        if options.measurement == "kills":
            measure_kills(options.count, Path(root))
            return
        measure_command = measure_memory if options.measurement == "memory" else measure_disk_usage
        for frame_count in options.frames:
            directory = Path(root, str(frame_count))
            command = prepare_command(frame_count, directory, options.video, options.keyframe)
            print(f"{frame_count} frames\t{measure_command(command, directory)}", flush=True)


if __name__ == "__main__":
    main()
