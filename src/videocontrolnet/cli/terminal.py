"""Terminal output: log messages, warnings and the progress bar."""

import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from tqdm import tqdm

DEVELOPER_WARNINGS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ImportWarning, ResourceWarning)


def log_message(message: str) -> None:
    """Print one line above the progress bar. Control characters, which file names may contain, are escaped."""
    line = re.sub(r"\s*\n\s*", " ", message.strip())
    tqdm.write("".join(char if char.isprintable() else ascii(char)[1:-1] for char in line), file=sys.stderr)


@contextmanager
def redirect_warnings() -> Iterator[None]:
    """Print every distinct warning once, on one line. Other libraries' loggers use their existing handlers."""
    log_warning_once = cache(lambda text: log_message(f"warning: {text}"))

    class WarningHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            log_warning_once(record.getMessage())

    handler, logger = WarningHandler(logging.WARNING), logging.getLogger("videocontrolnet")
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            for category in DEVELOPER_WARNINGS:
                warnings.simplefilter("ignore", category)
            warnings.showwarning = lambda message, *_, **__: log_warning_once(str(message))
            yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def open_progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Yield a progress callback. The bar is created on the first call, so a validation error prints without it."""
    bars: list[tqdm] = []

    def update_progress(finished_count: int, total_count: int) -> None:
        if not bars:
            # Frames arrive one GoP at a time, so only the average rate gives a useful estimate.
            bars.append(tqdm(initial=finished_count, total=total_count, unit="frame", smoothing=0, miniters=1))
        bars[0].update(finished_count - bars[0].n)
        if finished_count == total_count:
            bars.pop().close()

    try:
        yield update_progress
    finally:
        for bar in bars:
            bar.close()
