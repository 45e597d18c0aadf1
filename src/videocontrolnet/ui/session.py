"""Server-side session state. The browser only displays it."""

import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..jobs.provenance import compute_fingerprint
from ..runner import Cancelled
from .clip import Clip, save_sample
from .form import Form, make_default_form, parse_form
from .messages import format_count, format_error
from .task import Task, create_task
from .upload import Upload

CANCELLED_MESSAGE = "Cancelled. Render with the same settings to resume."
UNCHANGED_MESSAGE = "These keyframes are identical to the generated ones. Retouch one and upload it again."


class AppContext(NamedTuple):
    """State common to all sessions."""

    pipe: Any
    model_settings: dict[str, Any]  # the Job settings that `pipe` was loaded with
    executor: Executor  # single-threaded, so that `pipe` runs one task at a time
    root_directory: Path


class Status(NamedTuple):
    message: str
    is_error: bool = False
    notes: Sequence[str] = ()


class BusyError(ValueError):
    """The requested change could invalidate the files of an active task."""


class Session:
    def __init__(self, context: AppContext) -> None:
        self.context, self.directory = context, context.root_directory / f"session-{secrets.token_hex(16)}"
        self.last_access_time = time.monotonic()
        self._lock = threading.Lock()  # several browser tabs may send requests
        self.task: Task | None = None  # queued or running
        self._future: Future[None] | None = None
        self._cancel_event = threading.Event()
        self._load_progress: str | None = None  # status message while a clip is loading
        self.form: Form = {}
        self.field_versions: dict[str, str] = {}  # changed when the server, not the client, sets the field
        self._reset_state("Upload a clip, or use the sample.")

    def _reset_state(self, message: str) -> None:
        self.clip: Clip | None = None
        self.preview: Task | None = None
        self.result: Task | None = None
        self.tasks: dict[str, Task] = {}  # by the fingerprint of their inputs
        self.pending_uploads: dict[str, Upload] = {}  # by client-generated id
        self._set_fields(make_default_form(self.context.pipe))
        self._status = Status(message)

    @property
    def is_busy(self) -> bool:
        return self.task is not None or self._load_progress is not None

    @property
    def status(self) -> Status:
        task, load_progress = self.task, self._load_progress
        if message := task.format_progress() if task else load_progress:
            return Status("Cancelling…" if self._cancel_event.is_set() else message, notes=task.notes if task else ())
        return self._status

    @property
    def renders(self) -> list[Task]:
        """All render tasks, including those of previous clips."""
        return [task for task in list(self.tasks.values()) if not task.job.preview]

    def create_subdirectory(self) -> Path:
        self.directory.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self.directory))

    def load_clip(self, upload: Upload) -> None:
        self._load_video(upload.directory.parent, upload.get_video_path)

    def load_sample(self) -> None:
        directory = self.create_subdirectory()
        self._load_video(directory, lambda: save_sample(directory))

    def load_keyframes(self, upload: Upload) -> None:
        with self._lock_for_update():
            clip = self._require_clip()
            directory = upload.get_image_directory("Keyframes must be images (PNG, JPEG, …). Extract a zip file first.")
            clip.add_user_keyframes(directory, self.result.generated_keyframes if self.result else {})
            count = format_count(len(clip.user_keyframes), "keyframe")
            self._status = Status(f"Render again to use your {count}." if clip.user_keyframes else UNCHANGED_MESSAGE)

    def remove_keyframes(self) -> None:
        with self._lock_for_update():
            self._require_clip().user_keyframes = {}
            self._status = Status("Your keyframes were removed. Render again to use the generated ones.")

    def start_task(self, form: Form, preview: bool, seed: str | None = None) -> None:
        """Queue a task, or display its cached result. `seed` overrides the form's, and is stored on success."""
        if self.is_busy:  # a second click arrived before the buttons were disabled
            return
        with self._lock_for_update():
            self.form |= form
            clip, settings = self._require_clip(), parse_form(form | ({"seed": seed} if seed else {}))
            task = self._get_or_create_task(clip, settings | self.context.model_settings, preview)
            if task.is_finished:
                self._publish_result(task, seed)
            else:
                self.task = task
                self._future = self.context.executor.submit(self._run_task, task, seed)

    def cancel_task(self) -> None:
        self._cancel_event.set()
        if self.task and self._future and not self._future.done() and self._future.cancel():  # it was still queued
            self._status, self.task = Status(CANCELLED_MESSAGE), None

    def delete_data(self) -> None:
        self.cancel_task()  # `_load_video` holds the lock until it is cancelled
        with self._lock:
            self.cancel_task()
            if self._future and not self._future.cancelled():
                wait([self._future])  # the task must close its files first
            self._reset_state("Your data was deleted. Upload a clip, or use the sample.")
            shutil.rmtree(self.directory, ignore_errors=True)

    @contextmanager
    def _lock_for_update(self) -> Iterator[None]:
        with self._lock:
            if self.task:
                raise BusyError("A render is in progress. Wait for it to finish, or cancel it.")
            self._cancel_event.clear()
            with self._report_errors():
                yield

    @contextmanager
    def _report_errors(self, cancelled_message: str = CANCELLED_MESSAGE) -> Iterator[None]:
        try:
            yield
        except Cancelled:
            self._status = Status(cancelled_message)
        except Exception as error:
            self._status = Status(f"Error: {format_error(error, self.directory)}", is_error=True)

    def _load_video(self, directory: Path, get_path: Callable[[], Path]) -> None:
        """On failure, delete `directory` and leave the current clip unchanged."""
        with self._lock_for_update():
            self._load_progress = "Reading the clip…"
            with self._report_errors("Cancelled."):
                self._set_clip(Clip(directory, get_path(), self._record_load_progress))
            if self.clip is None or self.clip.directory != directory:
                shutil.rmtree(directory, ignore_errors=True)
            self._load_progress = None

    def _record_load_progress(self, completed_count: int, frame_count: int) -> None:
        if self._cancel_event.is_set():
            raise Cancelled
        self._load_progress = f"Reading the clip: {completed_count} of {frame_count} frames"

    def _set_clip(self, clip: Clip) -> None:
        previous_clip, self.clip, self.preview, self.result = self.clip, clip, None, None
        self._set_fields({"mask": []})
        if previous_clip is not None:
            defaults = make_default_form(self.context.pipe)
            self._set_fields({name: value for name, value in defaults.items() if name != "prompt"})
            shutil.rmtree(previous_clip.directory, ignore_errors=True)
        summary = f"{format_count(len(clip.video), 'frame')} of {clip.video.width}×{clip.video.height}"
        self._status = Status(f"{clip.path.name}: {summary}. Type a prompt, then preview or render.")

    def _require_clip(self) -> Clip:
        if self.clip is None:
            raise ValueError("Upload a clip first, or use the sample.")
        return self.clip

    def _get_or_create_task(self, clip: Clip, settings: dict[str, Any], preview: bool) -> Task:
        """Equal inputs return the same task, so a cancelled render resumes and a finished one is not repeated."""
        user_keyframes = {} if preview else clip.select_user_keyframes(settings.get("end"))
        prefix = compute_fingerprint([clip.directory, preview, settings])
        task_id = f"{prefix}-{compute_fingerprint(user_keyframes)}"
        if task_id not in self.tasks:
            task = create_task(clip, settings, self.directory / task_id, None if preview else len(self.renders) + 1)
            if user_keyframes:
                matches = (match for key, match in self.tasks.items() if key.startswith(prefix) and match.is_finished)
                task.set_keyframes(user_keyframes, next(matches, None))
            self.tasks[task_id] = task
        return self.tasks[task_id]

    def _run_task(self, task: Task, seed: str | None) -> None:
        with self._report_errors():
            task.run(self.context.pipe, self._cancel_event)
            self._publish_result(task, seed)
        self.task = None

    def _publish_result(self, task: Task, seed: str | None) -> None:
        notes = task.notes
        if seed:
            self._set_fields({"seed": seed})
        if task.job.preview:
            self.preview = task
            if task.clip.user_keyframes:
                notes = [*notes, "The preview ignores your keyframes. Render uses them."]
        else:
            self.result = task
        self._status = Status(task.format_summary(), notes=notes)

    def _set_fields(self, values: Form) -> None:
        self.form |= values
        self.field_versions |= dict.fromkeys(values, secrets.token_hex(8))
