"""Error classification shared by the command line and the web UI."""

import re

# Torch, CUDA, Metal and OpenCV use different messages, and most have no dedicated exception class.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"(out of|can(no|')t allocate|insufficient|not enough) memory|bad_alloc|ALLOC_FAILED|invalid buffer size", re.I
)


def is_out_of_memory(error: Exception) -> bool:
    has_matching_message = not isinstance(error, ValueError) and bool(OUT_OF_MEMORY_PATTERN.search(str(error)))
    return has_matching_message or isinstance(error, MemoryError)
