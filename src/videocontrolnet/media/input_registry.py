"""Tracks which files are in use, so that `write_video` cannot overwrite the files that its frames come from.

Every other writer takes explicit `inputs`. `write_video(path, (255 - frame for frame in video))` receives only a
generator, from which the paths of the video, masks and keyframes cannot be recovered. The registry is process-wide
because such a generator may read on any thread.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class InputRegistry:
    def __init__(self) -> None:
        self._loaded_paths: dict[int, Path] = {}  # by id of the loaded object
        self._collectors: dict[int, set[Path]] = {}  # one per write in progress, by id

    def register_loaded[T](self, data: T, path: Path) -> T:
        """Treat `path` as an input until `data`, which was loaded from it, is garbage collected."""
        self._loaded_paths[id(data)] = path.absolute()
        weakref.finalize(data, self._loaded_paths.pop, id(data))
        return data

    def track_reads[T](self, frames: Iterable[T], path: Path) -> Iterator[T]:
        """Yield `frames`, and report `path` to the writes that are in progress at that time."""
        for frame in frames:
            for paths in list(self._collectors.values()):
                paths.add(path)
            yield frame

    @contextmanager
    def collect_paths(self) -> Iterator[set[Path]]:
        """Yield the set of currently loaded paths. Paths that are read inside the block are added to it."""
        paths = set(self._loaded_paths.copy().values())
        self._collectors[id(paths)] = paths
        try:
            yield paths
        finally:
            del self._collectors[id(paths)]


INPUT_REGISTRY = InputRegistry()
