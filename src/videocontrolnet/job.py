"""The public settings of a run."""

from .jobs.settings import Job

__all__ = ["Job"]
