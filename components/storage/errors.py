"""Single-line write errors that name the directory."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

AnyPath = str | os.PathLike[str]

STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class WriteError(OSError):
    pass


@contextmanager
def wrap_write_errors(path: AnyPath, *, any_cause: bool = False) -> Iterator[None]:
    """Convert `STORAGE_ERRNOS`, or with `any_cause` any errno, to a WriteError for the file or directory `path`."""
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        match = re.search(r"\(os error (\d+)\)", str(error))  # safetensors reports errno only in its message
        code = int(match[1]) if match else getattr(error, "errno", None)
        if code is None or not (any_cause or code in STORAGE_ERRNOS):
            raise
        directory = Path(path).absolute() if os.path.isdir(path) else Path(path).absolute().parent  # noqa: PTH112
        write_error = WriteError(f"{path}: cannot write to the directory {directory} ({os.strerror(code)})")
        write_error.errno = code
        raise write_error from error
