"""Planning the engine passes that render missing frames, and saving their output on a background thread."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from ..components.propagation.output import OutputFrame
from ..media.formats import Encoding
from ..media.segments import MIN_SEGMENT_FRAMES
from ..media.video import Video
from .resume_store import ResumeStore, group_consecutive_indices

SAVE_INTERVAL_FACTOR = 20  # the interval after a save, in multiples of its CPU time: at most 5% overhead
NEGLIGIBLE_SAVE_SECONDS = 0.05  # a save at most this slow is made at every keyframe
SEGMENT_TO_CHECKPOINT_RATIO = 2  # segment bytes per byte of retained old checkpoints, which speed up recovery


class RenderPass(NamedTuple):
    """One call of the engine."""

    shot_indices: Sequence[int]
    start_index: int  # the first frame of the first shot
    checkpoint_index: int | None  # the keyframe of that shot to resume from
    last_index: int  # the last frame that is required
    ends_shot: bool


def plan_passes(
    shots: Mapping[int, range], finished: Collection[int], checkpoints: Collection[int]
) -> list[RenderPass]:
    """Render every gap from the preceding checkpoint. Passes are merged, because every pass rereads the input."""
    passes: list[RenderPass] = []
    for shot_index, shot in shots.items():
        for gap in group_consecutive_indices(index for index in shot if index not in finished):
            checkpoint = max((index for index in checkpoints if shot.start <= index < gap.start), default=None)
            current = RenderPass([shot_index], shot.start, checkpoint, gap[-1], gap[-1] == shot[-1])
            if passes and _can_merge(passes[-1], current):
                previous = passes.pop()
                shot_indices = sorted({*previous.shot_indices, shot_index})
                current = previous._replace(shot_indices=shot_indices, last_index=gap[-1], ends_shot=current.ends_shot)
            passes.append(current)
    return passes


def _can_merge(first: RenderPass, second: RenderPass) -> bool:
    if first.last_index < second.start_index:
        return first.ends_shot and second.checkpoint_index is None
    return second.checkpoint_index is None or second.checkpoint_index <= first.last_index


class Journal:
    """Saves one pass. Segment boundaries depend only on the keyframes, so a resumed run writes an identical video.

    A checkpoint and the pending frames (those not yet in a segment) are saved periodically and on interruption.
    """

    def __init__(self, store: ResumeStore, render_pass: RenderPass, source: Video, encoding: Encoding) -> None:
        self._store, self._pass, self._source, self._encoding = store, render_pass, source, encoding
        self._encoded_indices, self._saved_indices = store.list_indices("segments"), store.list_indices("frames")
        self._pending_range = range(0)
        self._unsaved_images: dict[int, np.ndarray] = {}
        self._keyframe: OutputFrame | None = None
        self._checkpoint_index = resume_index = render_pass.checkpoint_index
        self._tasks: list[Callable[[], object]] = []
        self._executor = ThreadPoolExecutor(1)
        self._save_future = self._executor.submit(_run_tasks, [])
        # Only the executor's thread modifies these three.
        self._next_save_time, self._segment_bytes = 0.0, 0
        self._checkpoint_path = None if resume_index is None else store.get_checkpoint_path(resume_index)
        if resume_index is not None:
            candidates = range(render_pass.start_index, resume_index + 1)
            spans = group_consecutive_indices(index for index in candidates if index in self._saved_indices)
            self._pending_range = next((span for span in spans if span[-1] == resume_index), range(0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        # Finished frames are saved on any exit. An error while saving must not replace the original error.
        with self._executor, suppress(Exception) if error else nullcontext():
            self._save_future.result()
            if error is None and self._pass.ends_shot:
                self._end_shot()
            else:
                self._queue_checkpoint()
            _run_tasks(self._tasks)

    def add_gop(self, gop: Sequence[OutputFrame], exports: Sequence[OutputFrame]) -> None:
        """Queue a GoP, whose last frame is a keyframe. Frames that are already in the store are not rewritten."""
        self._save_future.result()  # re-raises a write error, so that nothing is saved after it
        self._tasks += [partial(self._store.save_export, frame.index, frame.image, frame.role) for frame in exports]
        if self._keyframe is not None and self._keyframe.shot != gop[0].shot:
            self._end_shot()
        for frame in gop:
            if frame.index in self._encoded_indices:
                self._end_segment()
                continue
            if frame.index not in self._saved_indices:
                self._unsaved_images[frame.index] = frame.image
            start = self._pending_range.start if self._pending_range else frame.index
            self._pending_range = range(start, frame.index + 1)
        self._keyframe = gop[-1]
        if len(self._pending_range) >= MIN_SEGMENT_FRAMES:
            self._end_segment()
        if time.monotonic() >= self._next_save_time and self._keyframe.index < self._pass.last_index:
            self._queue_checkpoint()
        tasks, self._tasks = self._tasks, []
        self._save_future = self._executor.submit(_run_tasks, tasks)

    def _end_segment(self) -> None:
        if self._pending_range:
            self._tasks.append(partial(self._write_segment, self._pending_range, self._unsaved_images))
        self._pending_range, self._unsaved_images = range(0), {}

    def _end_shot(self) -> None:
        self._end_segment()
        self._tasks.append(self._prune_checkpoint)

    def _queue_checkpoint(self) -> None:
        if self._keyframe is not None and self._keyframe.index != self._checkpoint_index:
            # Copied on the calling thread: no other thread may use the GPU during CUDA graph capture.
            arrays = {name: tensor.cpu().numpy() for name, tensor in self._keyframe.checkpoint().tensors.items()}
            self._tasks.append(partial(self._write_checkpoint, self._keyframe.index, self._unsaved_images, arrays))
            self._unsaved_images, self._checkpoint_index = {}, self._keyframe.index

    def _write_segment(self, span: range, images: Mapping[int, np.ndarray]) -> None:
        self._segment_bytes += self._store.save_segment(span, images, self._source, self._encoding)

    def _write_checkpoint(self, index: int, images: Mapping[int, np.ndarray], arrays: Mapping[str, np.ndarray]) -> None:
        start_time = time.thread_time()
        for frame_index, image in images.items():
            self._store.save_frame(frame_index, image)
        path = self._store.save_checkpoint(index, arrays)
        if path != self._checkpoint_path:
            self._prune_checkpoint()
        self._checkpoint_path = path
        cpu_seconds = time.thread_time() - start_time
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_FACTOR * (cpu_seconds - NEGLIGIBLE_SAVE_SECONDS)

    def _prune_checkpoint(self) -> None:
        """Delete the superseded checkpoint, unless enough segment bytes were written since the last retained one."""
        path, self._checkpoint_path = self._checkpoint_path, None
        if path is not None and self._segment_bytes < SEGMENT_TO_CHECKPOINT_RATIO * path.stat().st_size:
            path.unlink()
        elif path is not None:
            self._segment_bytes = 0


def _run_tasks(tasks: list[Callable[[], object]]) -> None:
    while tasks:
        tasks.pop(0)()  # popping releases the task's frames
