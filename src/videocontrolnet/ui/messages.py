"""Formatting of errors and log messages for the web page."""

import re
import traceback
from pathlib import Path

from ..components.diffusion.painter import PaintingError
from ..jobs.errors import is_out_of_memory
from .form import replace_options_with_labels


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_error(error: Exception, directory: Path) -> str:
    if is_out_of_memory(error):
        return "Out of memory. Reduce the processing resolution under Advanced settings."
    if not isinstance(error, ValueError | OSError | PaintingError):
        traceback.print_exception(error)
        return f"Unexpected {type(error).__name__}. See the server log for the traceback."
    return format_message(str(error), directory)


def format_message(message: str, directory: Path) -> str:
    """Return one line, with field labels for command-line options and base names for paths under `directory`."""
    message = re.sub(rf"{re.escape(str(directory))}[\w/\\-]*[/\\]", "", message)
    return replace_options_with_labels(" ".join(message.split()))
