"""Suppresses the library warnings and progress bars that are not actionable for users."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import diffusers
import huggingface_hub
import transformers

IGNORED_WARNING_PATTERN = re.compile(
    r"should be kept in float32: \[\]"  # SDXL casts its VAE for every image
    r"|No LoRA keys associated to"  # a LoRA need not modify the text encoder
    r"|You have disabled the safety checker"  # replaced by NO_SAFETY_CHECKER_WARNING
    r"|The `local_dir_use_symlinks` argument"  # passed by diffusers itself
)


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    def is_relevant(record: logging.LogRecord) -> bool:
        return not IGNORED_WARNING_PATTERN.search(record.getMessage())

    warnings.filterwarnings("ignore", IGNORED_WARNING_PATTERN.pattern, module="huggingface_hub")
    with ExitStack() as stack:
        for handler in logging.getLogger("diffusers").handlers:
            handler.addFilter(is_relevant)
            stack.callback(handler.removeFilter, is_relevant)
        yield


@contextmanager
def suppress_loading_progress() -> Iterator[None]:
    with ExitStack() as stack:
        for library_logging in (diffusers.utils.logging, transformers.utils.logging):
            if library_logging.is_progress_bar_enabled():
                library_logging.disable_progress_bar()
                stack.callback(library_logging.enable_progress_bar)
        huggingface_hub.utils.enable_progress_bars()  # a multi-gigabyte download must not look like a hang
        yield
