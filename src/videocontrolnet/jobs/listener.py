"""Progress callbacks and cancellation for a run."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..components.propagation.output import OutputFrame


class Cancelled(Exception):
    """The run's `cancel` event was set. Its resume state is preserved, as after any other interruption."""


@dataclass(frozen=True)
class Listener:
    on_frame: Callable[[OutputFrame], None] = lambda *_: None  # called once per new frame
    on_progress: Callable[[int, int], None] = lambda *_: None  # finished and total frames of the current input
    on_note: Callable[[str], None] = lambda *_: None  # a one-line log message
    cancel: threading.Event | None = None

    def raise_if_cancelled(self) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise Cancelled
