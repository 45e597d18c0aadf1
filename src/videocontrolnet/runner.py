"""The public entry point for running a `Job`."""

from typing import Any

from .jobs.batch import run_batch
from .jobs.listener import Cancelled, Listener
from .jobs.process_group import ProcessGroup
from .jobs.settings import Job

__all__ = ["Cancelled", "run_job"]


def run_job(job: Job, pipe: Any = None, **callbacks: Any) -> Job:
    """Write `job.output`, resuming an interrupted run if there is one. Return the job with the seed that was used.

    `pipe` is a preloaded pipeline, and `callbacks` are the fields of `Listener`. Invalid files or settings raise
    ValueError or OSError with a one-line message.
    """
    return run_batch([job], pipe, Listener(**callbacks), ProcessGroup())[0]
