"""The directory next to an output that contains the resume state of interrupted runs.

OUT.unfinished/
    lock                  held by the run that is writing OUT
    delivered.json        completion marker: OUT is written, but its batch is not finished
    FINGERPRINT-SEED/     one `ResumeStore` per set of settings, so that runs never mix or delete other runs' frames
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from ..components.storage.errors import wrap_write_errors
from .provenance import compute_fingerprint, read_json, write_json
from .resume_store import ResumeStore

FORMAT_VERSION = 2
SUPPORTED_FORMAT_VERSIONS = (1, 2)
STORE_NAME_PATTERN = re.compile(r"([0-9a-f]{16})-([0-9]+|None)")


class RunIdentity(NamedTuple):
    """Everything that the frames depend on, except the seed."""

    description: dict[str, Any]
    description_without_checker: dict[str, Any]  # a run without the safety checker may reuse this run's frames

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint([FORMAT_VERSION, self.description])

    def to_dict(self) -> dict[str, Any]:
        compatible_fingerprint = compute_fingerprint([FORMAT_VERSION, self.description_without_checker])
        return {"format": FORMAT_VERSION, "depends_on": self.description, "also_serves": compatible_fingerprint}


class ResumeDirectory:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.path = output.resolve().with_name(f"{output.resolve().name}.unfinished")
        self._marker_path = self.path / "delivered.json"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other runs from the output. The operating system releases the lock if this process is killed."""
        try:
            with wrap_write_errors(self.path, any_cause=True):
                self.path.mkdir(exist_ok=True)
                lock = FileLock(self.path / "lock").acquire(blocking=False)
        except Timeout:
            raise BlockingIOError(f"{self.output}: another run is writing this output") from None
        try:
            with lock:
                yield
        finally:
            self._delete_empty_stores()

    def get_store(self, identity: RunIdentity, seed: int | None) -> ResumeStore:
        return ResumeStore(self.path / f"{identity.fingerprint}-{seed}")

    def migrate_stores(self, identity: RunIdentity, seed: int | None) -> None:
        """Rename format 1 stores, and stores written with a safety checker, to `identity`. None matches any seed."""

        def get_migrated_name(name: str, metadata: dict[str, Any]) -> str:
            fingerprint, _, saved_seed = name.partition("-")
            is_format_1 = fingerprint == compute_fingerprint([1, identity.description])
            is_compatible = is_format_1 or metadata.get("also_serves") == identity.fingerprint
            has_same_seed = seed is None or saved_seed == str(seed)
            return f"{identity.fingerprint}-{saved_seed}" if is_compatible and has_same_seed else name

        for store in self._list_stores():
            target = self.path / get_migrated_name(store.path.name, read_json(store.settings_path))
            if not target.exists():
                store.path.rename(target)
        if (marker := self._read_marker()) and (name := get_migrated_name(marker["work"], marker)) != marker["work"]:
            write_json(self._marker_path, marker | {"work": name})

    def find_latest_seed(self, identity: RunIdentity) -> int | None:
        """Return the seed of the most recently modified store that matches `identity`."""
        stores = [
            store for store in self._list_stores() if store.list_finished_indices() or store.settings_path.exists()
        ]
        stores.sort(key=lambda store: max(path.stat().st_mtime for path in (store.path, *store.path.glob("*/"))))
        names = [*(store.path.name for store in stores), self._read_marker().get("work", "")]
        seeds = [name.removeprefix(f"{identity.fingerprint}-") for name in names]
        return next((int(seed) for seed in reversed(seeds) if seed.isdecimal()), None)

    def list_differing_settings(self, identity: RunIdentity, seed: int | None) -> list[str]:
        """Return the names of the settings in which the other stores differ from this run."""
        names: set[str] = set()
        for store in self._list_stores():
            metadata = read_json(store.settings_path)
            if metadata and store.path != self.get_store(identity, seed).path:
                current, saved = identity.description, metadata.get("depends_on", {})
                changed = {name for name in {*saved, *current} if saved.get(name) != current.get(name)}
                names |= (changed or {"seed"}) if metadata.get("format") in SUPPORTED_FORMAT_VERSIONS else {"format"}
        return sorted(names)

    def is_complete(self, store: ResumeStore | None = None) -> bool:
        """Whether an interrupted batch wrote the output (from `store`, if given) and it is unmodified since."""
        marker = self._read_marker()
        return bool(marker) and (store is None or marker["work"] == store.path.name)

    def write_marker(self, store: ResumeStore, identity: RunIdentity) -> None:
        write_json(self._marker_path, {"work": store.path.name, "output": self._stat_output(), **identity.to_dict()})

    def delete_state(self, store: ResumeStore) -> None:
        store.delete_files()
        self._marker_path.unlink(missing_ok=True)

    def _delete_empty_stores(self) -> None:
        """Also remove this directory if that leaves it empty. Skipped while another run holds the lock."""
        lock_path = self.path / "lock"
        with suppress(OSError), FileLock(lock_path).acquire(blocking=False):
            for store in self._list_stores():
                is_supported = read_json(store.settings_path).get("format", 1) in SUPPORTED_FORMAT_VERSIONS
                if is_supported and not store.list_finished_indices():
                    store.delete_files()
            if list(self.path.iterdir()) == [lock_path]:
                lock_path.unlink()  # fails on Windows, where releasing the lock deletes the file instead
        with suppress(OSError):
            self.path.rmdir()

    def _list_stores(self) -> list[ResumeStore]:
        return [ResumeStore(path) for path in self.path.glob("*/") if STORE_NAME_PATTERN.fullmatch(path.name)]

    def _read_marker(self) -> dict[str, Any]:
        marker = read_json(self._marker_path)
        is_valid = "work" in marker and self.output.exists() and marker.get("output") == self._stat_output()
        return marker if is_valid else {}

    def _stat_output(self) -> list[int]:
        status = self.output.stat()
        return [status.st_size, status.st_mtime_ns]


def initialize_store(store: ResumeStore, identity: RunIdentity) -> bool:
    """Create or repair `store`. Return whether it contained corrupt files."""
    store.create_directories()
    write_json(store.settings_path, identity.to_dict())
    return _migrate_format_1_checkpoints(store) | store.delete_corrupt_files()


def _migrate_format_1_checkpoints(store: ResumeStore) -> bool:
    """Convert shots/N.safetensors, which have no checksum. Return whether any was corrupt.

    A complete shot's checkpoint is empty. It is converted too, so that a shot that now ends later resumes from it.
    """
    has_corrupt_file = False
    for path in [path for path in store.path.glob("shots/*.safetensors") if path.stem.isdecimal()]:
        try:
            with safe_open(path, framework="numpy") as file:
                last_index = int((file.metadata() or {})["last"])
                arrays = {name: np.array(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
            # Channels of a reference: 0-2 source frame, 3-5 stylized frame, 9 visibility.
            references = [array for name, array in arrays.items() if name != "exposure"]
            if not all(array[:, :3].any() and array[:, 3:6].any() and array[:, 9].any() for array in references):
                raise ValueError(f"{path}: a reference is all zeros")
        except (SafetensorError, LookupError, ValueError):
            has_corrupt_file = True
        else:
            store.save_checkpoint(last_index, arrays)
        path.unlink()
    return has_corrupt_file
