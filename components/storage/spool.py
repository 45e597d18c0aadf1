"""A list backed by a temporary file, for iterating backward over more frames than fit in memory."""

import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from .errors import wrap_write_errors


class Spool(Sequence[Any]):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: list[int] = []

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: Any) -> Any:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)

    def append(self, value: Any) -> None:
        self._offsets.append(self._file.seek(0, 2))
        pickle.dump(value, self._file)

    def clear(self) -> None:
        self._file.truncate(0)
        self._offsets.clear()


@contextmanager
def open_spool() -> Iterator[Spool]:
    """The file is anonymous, so only data pickled by this process is ever unpickled."""
    with wrap_write_errors(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
        yield Spool(file)
