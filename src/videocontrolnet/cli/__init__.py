"""The `videocontrolnet` command."""

from .commands import main, run_program

__all__ = ["main", "run_program"]
