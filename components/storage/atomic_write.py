"""Atomic writes: output goes to a temporary directory, gets a checksum trailer, and is renamed to its destination."""

import glob
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .checksum_trailer import Purpose, append_trailer_and_sync, read_trailer_purpose
from .errors import AnyPath, wrap_write_errors
from .overwrite_policy import InputPaths, check_not_input, check_replaceable


def write_file(path: AnyPath, content: bytes | str, *, overwrite: bool = False) -> None:
    """Write a small file atomically. Threads or processes may write the same `path` concurrently."""
    with open_atomic_file(path, overwrite=overwrite, clean_up=False) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def open_atomic_file(
    path: AnyPath,
    *,
    inputs: InputPaths = (),
    overwrite: bool = False,
    purpose: Purpose = "result",
    clean_up: bool = True,
) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` on success, if `check_replaceable` allows it."""
    inputs, target = list(inputs), Path(path).resolve()  # preserves a symlink at `path`
    check_replaceable(path, inputs=inputs, overwrite=overwrite, purpose=purpose)
    with open_temporary_directory(path, clean_up=clean_up) as temporary_directory:
        temporary_path = temporary_directory / Path(path).name
        yield temporary_path
        append_trailer_and_sync(temporary_path, purpose)
        check_replaceable(path, inputs=inputs, overwrite=overwrite, purpose=purpose)  # `path` may have changed
        with wrap_write_errors(path, any_cause=True):
            temporary_path.replace(target)


@contextmanager
def open_atomic_directory(
    directory: AnyPath,
    *,
    inputs: InputPaths = (),
    is_outdated: Callable[[Path], object] = lambda path: False,
    is_owned: Callable[[Path], bool] = lambda path: False,
    purpose: Purpose = "result",
) -> Iterator[Path]:
    """Yield an empty staging directory. On success, either all of its files move into `directory`, or none does.

    Existing files are preserved, except direct children that have this `purpose` and satisfy `is_outdated`.
    `is_owned` marks files as replaceable whose format cannot hold a trailer, such as weights.
    """
    inputs, directory = list(inputs), Path(directory)
    check_not_input(directory, inputs)
    if directory.exists() and not directory.is_dir():
        raise FileExistsError(f"{directory}: the output path exists and is not a directory")
    with open_temporary_directory(directory, clean_up=True) as temporary_directory:
        staging = temporary_directory / "new"
        staging.mkdir()
        yield staging
        # On non-native file systems, macOS stores extended attributes in "._NAME" and moves that file automatically.
        files = (path for path in staging.rglob("*") if path.is_file() and not path.name.startswith("._"))
        names = sorted(path.relative_to(staging) for path in files)
        for name in names:
            append_trailer_and_sync(staging / name, purpose)
        check_not_input(directory, inputs)
        if not directory.exists():
            staging.rename(directory.resolve())
            return
        obsolete = {directory / name for name in names if os.path.lexists(directory / name)}
        for path in sorted(obsolete):
            check_replaceable(path, overwrite=is_owned(path), purpose=purpose)
        obsolete |= {path for path in filter(is_outdated, directory.iterdir()) if read_trailer_purpose(path) == purpose}
        # Obsolete files move out first, so that even a killed process cannot leave a mixture of two outputs.
        removals = [(path, temporary_directory / str(index)) for index, path in enumerate(obsolete)]
        with wrap_write_errors(directory, any_cause=True):
            _rename_with_rollback([*removals, *((staging / name, directory / name) for name in names)])


@contextmanager
def open_temporary_directory(path: AnyPath, *, clean_up: bool = False) -> Iterator[Path]:
    """Yield a hidden directory on the file system of `path`, as an atomic rename requires.

    `clean_up` first deletes the temporary directories that killed processes left for `path`.
    """
    target = Path(path).resolve()
    prefix, parent = f".{target.name}.", target if target.is_dir() else target.parent
    for stale_directory in parent.glob(f"{glob.escape(prefix)}????????.partial") if clean_up else ():
        shutil.rmtree(stale_directory, ignore_errors=True)
    directory = parent / f"{prefix}{os.urandom(4).hex()}.partial"
    with wrap_write_errors(path, any_cause=True):
        directory.mkdir()  # on Windows, files from tempfile.mkdtemp would remain inaccessible to other users
    try:
        with wrap_write_errors(path):
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _rename_with_rollback(renames: list[tuple[Path, Path]]) -> None:
    completed = []
    try:
        for source, target in renames:
            target.parent.mkdir(parents=True, exist_ok=True)
            completed.append((source.rename(target), source))
    except BaseException:
        for target, source in reversed(completed):
            target.rename(source)
        raise
