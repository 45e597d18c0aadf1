"""The overwrite policy: a write replaces neither an input nor a file that this program did not create."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..ops.image_formats import IMAGE_SUFFIXES
from .checksum_trailer import Purpose, read_trailer_purpose
from .errors import AnyPath

InputPaths = Iterable[AnyPath | None]


def check_not_input(path: AnyPath, inputs: InputPaths) -> None:
    """Raise if `path` is an input (by any name or link), an image in an input directory, or an ancestor of either."""
    check_no_inputs([path], inputs)


def check_no_inputs(paths: Iterable[AnyPath], inputs: InputPaths) -> None:
    """Apply `check_not_input` to many paths, listing every input directory only once."""
    existing_paths = {_get_file_identity(path): path for path in paths if Path(path).exists()}
    for input_path in (Path(path) for path in inputs if existing_paths and path is not None):
        files = [input_path, *(file for file in input_path.glob("*") if file.suffix.lower() in IMAGE_SUFFIXES)]
        protected = {path for file in map(Path.resolve, files) if file.exists() for path in (file, *file.parents)}
        if conflict := next(filter(None, map(existing_paths.get, map(_get_file_identity, protected))), None):
            raise ValueError(f"{conflict}: this output path would overwrite the input {input_path}; use another path")


def check_replaceable(
    path: AnyPath, *, inputs: InputPaths = (), overwrite: bool = False, purpose: Purpose = "result"
) -> None:
    """Raise unless a file may be written at `path`.

    The `purpose` "result" replaces any file with a valid trailer; the others replace only files of the same purpose.
    `overwrite` allows replacing any file except `inputs`. It is for paths that the user explicitly asked to replace,
    and for paths that only this program uses, such as cache entries.
    """
    path = Path(path)
    check_not_input(path, inputs)
    if not path.exists():
        return
    if not path.is_file():
        raise FileExistsError(f"{path}: the output path exists and is not a regular file")
    if not os.access(path, os.W_OK):
        raise PermissionError(f"{path}: cannot write to a read-only file")
    if overwrite or not path.stat().st_size:
        return
    if (existing_purpose := read_trailer_purpose(path)) is None:
        raise FileExistsError(
            f"{path}: videocontrolnet did not create this file, or it has changed since it was written; "
            "move it or use another output path"
        )
    if purpose not in ("result", existing_purpose):
        raise FileExistsError(
            f"{path}: cannot replace an output of type '{existing_purpose}' with one of type '{purpose}'; "
            "use another directory"
        )


def _get_file_identity(path: AnyPath) -> tuple[int, int]:
    status = Path(path).stat()
    return status.st_dev, status.st_ino
