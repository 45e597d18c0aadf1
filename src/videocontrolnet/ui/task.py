"""A preview or render task: its Job, progress and output files."""

import shutil
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from tqdm import tqdm

from ..components.propagation.output import OutputFrame
from ..components.storage.atomic_write import open_atomic_file
from ..job import Job
from ..jobs.settings import OPTION_RANGES
from ..media.numbering import list_numbered_images
from ..runner import run_job
from .clip import Clip, save_thumbnail
from .messages import format_count
from .widgets import rasterize_strokes


@dataclass(eq=False)
class Task:
    """Calling `run` again after an interruption resumes the job."""

    job: Job
    clip: Clip
    keyframes: dict[int, Path] = field(default_factory=dict)  # the inputs; after a render, also the generated ones
    user_keyframe_numbers: Collection[int] = ()
    frame_types: dict[int, str] = field(default_factory=dict)  # by frame index
    repaired_numbers: set[int] = field(default_factory=set)  # B-frames that are exported with the keyframes
    notes: list[str] = field(default_factory=list)
    latest_keyframe: tuple[Path, int] | None = None  # thumbnail and frame number
    completed_count: int = 0
    frame_count: int = 0
    remaining_seconds: float = 0  # 0 while unknown
    start_time: float | None = None  # None while queued
    is_finished: bool = False

    @property
    def archive_path(self) -> Path:
        return self.job.output.with_name(f"{self.job.output.stem}-keyframes.zip")

    @property
    def generated_keyframes(self) -> dict[int, Path]:
        return {number: path for number, path in self.keyframes.items() if number not in self.user_keyframe_numbers}

    def set_keyframes(self, user_keyframes: Mapping[int, Path], previous_task: "Task | None") -> None:
        """Reuse the generated keyframes of `previous_task`, so that only `user_keyframes` change the result."""
        paths = {**(previous_task.generated_keyframes if previous_task else {}), **user_keyframes}
        directory = self.job.output.with_name("keyframes")
        directory.mkdir(exist_ok=True)
        for path in paths.values():
            shutil.copy(path, directory)  # adds no checksum trailer, so a downloaded copy stays overwrite-protected
        self.keyframes = {number: directory / path.name for number, path in paths.items()}
        self.job, self.user_keyframe_numbers = replace(self.job, keyframes=directory), set(user_keyframes)

    def run(self, pipe: Any, cancel: threading.Event) -> None:
        self.start_time, self.notes, self.completed_count, self.frame_count = time.monotonic(), [], 0, 0
        callbacks = {"on_frame": self._record_frame, "on_progress": self._record_progress, "on_note": self._record_note}
        try:
            run_job(self.job, pipe, cancel=cancel, **callbacks)
        finally:
            self.start_time = None
        if self.job.export_keyframes:
            self.keyframes = list_numbered_images(self.job.export_keyframes) | self.keyframes
            with open_atomic_file(self.archive_path) as temporary_path, ZipFile(temporary_path, "w") as archive:
                for _, path in sorted(self.keyframes.items()):
                    archive.write(path, path.name)
        self.is_finished = True

    def format_progress(self) -> str:
        if (start_time := self.start_time) is None:
            return "Waiting for another user's render…"
        elapsed_seconds = time.monotonic() - start_time
        if self.job.preview or not self.completed_count:
            return f"Generating the first frame… {elapsed_seconds:.0f} s"
        remaining, elapsed = tqdm.format_interval(self.remaining_seconds), tqdm.format_interval(elapsed_seconds)
        timing = f"about {remaining} remaining" if self.remaining_seconds else f"{elapsed} elapsed"
        mask = " with your mask" if self.job.mask else ""
        return f"Rendering{mask}: {self.completed_count} of {self.frame_count} frames, {timing}"

    def format_summary(self) -> str:
        """Include the settings that change the edit but may be hidden in a collapsed section."""
        job, count, user_count = self.job, self.frame_count, len(self.user_keyframe_numbers)
        mask = " and your inverted mask" if job.invert_mask else " and your mask" if job.mask else ""
        if job.preview:
            return f"Preview with seed {job.seed}{mask}. A render with the same settings starts with this frame."
        frames = f"{count} of {len(self.clip.video)} frames" if job.end else format_count(count, "frame")
        keyframes = f", using {format_count(user_count, 'retouched keyframe')}" if user_count else ""
        return f"Done: {frames} with seed {job.seed}{mask}{keyframes}."

    def _record_note(self, message: str) -> None:
        if not message.startswith("Wrote "):  # the page displays the output itself
            self.notes.append(message)

    def _record_frame(self, frame: OutputFrame) -> None:
        self.frame_types[frame.index], number = frame.kind, self.clip.video.numbers[frame.index]
        if frame.origin == "repair":
            self.repaired_numbers.add(number)
        if frame.kind != "B" and not self.job.preview:
            save_thumbnail(path := self.job.output.with_name(f"frame-{number}.jpg"), frame.image)
            self.latest_keyframe = path, number

    def _record_progress(self, completed_count: int, frame_count: int) -> None:
        if not self.frame_count:  # the first callback precedes all processing
            self._initial_time, self._initial_count = time.monotonic(), completed_count
        elif (new_count := completed_count - self._initial_count) > 1:  # one I-frame does not predict the frame rate
            seconds_per_frame = (time.monotonic() - self._initial_time) / new_count
            self.remaining_seconds = seconds_per_frame * (frame_count - completed_count)
        self.completed_count, self.frame_count = completed_count, frame_count


def create_task(clip: Clip, settings: dict[str, Any], directory: Path, render_number: int | None) -> Task:
    """Create a preview if `render_number` is None. The brush strokes in `settings` are saved as a mask file."""
    if strokes := settings.get("mask"):
        settings = settings | {"mask": directory / "mask.png", "track_mask": 0}
    job = Job(clip.path, directory / "preview", overwrite=True, **settings)
    directory.mkdir(exist_ok=True)
    if strokes:
        with open_atomic_file(settings["mask"]) as temporary_path:
            rasterize_strokes(strokes, clip.video.width, clip.video.height).save(temporary_path)
    if render_number is None:  # the minimum `end` limits a preview to the first shot
        return Task(replace(job, preview=True, end=OPTION_RANGES["end"][0]), clip)
    name = f"{clip.path.stem[:50]}-restyled{f'-{render_number}' if render_number > 1 else ''}.mp4"
    return Task(replace(job, output=directory / name, export_keyframes=directory / "generated"), clip)
