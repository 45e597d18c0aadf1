"""The weights manifest. Weight files cannot hold a checksum trailer, so a saved config lists their SHA-256 digests."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from .atomic_write import open_atomic_directory
from .checksum_trailer import TRAILER_FORMATS
from .errors import AnyPath, wrap_write_errors

DIGESTS_KEY = "_digests"


@contextmanager
def open_model_directory(
    config_path: Path, class_name: object, *, is_owned: Callable[[Path], bool] = lambda path: False
) -> Iterator[Path]:
    """Apply `open_atomic_directory` to the parent of `config_path`, and add the manifest to the staged config.

    Files that match the previous manifest are replaceable. Its other entries, such as weight variants, are retained.
    """
    directory, digests = config_path.parent, _read_manifest(config_path, class_name)

    def is_replaceable(path: Path) -> bool:
        digest = digests.get(path.relative_to(directory).as_posix())
        return path.is_file() and (is_owned(path) or (digest is not None and digest == _hash_entire_file(path)))

    with wrap_write_errors(directory, any_cause=True):
        directory.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic_directory(directory, is_owned=is_replaceable) as staging:
        yield staging
        paths = [path for path in staging.rglob("*") if path.is_file() and path.suffix not in TRAILER_FORMATS]
        new_digests = {path.relative_to(staging).as_posix(): _hash_entire_file(path) for path in paths}
        config = json.loads((staging / config_path.name).read_bytes()) | {DIGESTS_KEY: digests | new_digests}
        (staging / config_path.name).write_bytes(json.dumps(config, indent=2, sort_keys=True).encode() + b"\n")


def wrap_with_overwrite_check(save: Callable[..., None]) -> Callable[..., None]:
    """Apply the overwrite policy to `save_pretrained` or `save_config`, which in diffusers overwrite any file."""

    @wraps(save)  # DiffusionPipeline.save_pretrained inspects the signature
    def save_atomically(self: Any, save_directory: AnyPath, *args: Any, **options: Any) -> None:
        directory = Path(save_directory)
        if options.get("push_to_hub"):
            options.setdefault("repo_id", directory.resolve().name)
        with open_model_directory(directory / self.config_name, type(self).__name__) as staging:
            save(self, str(staging), *args, **options)
            for weights_path in staging.glob("*.safetensors"):
                stem, dot, variant = weights_path.stem.partition(".")
                if (shard_index := directory / f"{stem}.safetensors.index{dot}{variant}.json").exists():
                    raise FileExistsError(
                        f"{shard_index} would be loaded instead of {weights_path.name}. "
                        "Remove it, or change `save_directory`."
                    )

    return save_atomically


def _read_manifest(config_path: Path, class_name: object) -> dict[str, str]:
    """Return {} if the config is unreadable or its `_class_name` is not `class_name`."""
    try:
        config = json.loads(config_path.read_bytes())
    except (OSError, ValueError):
        return {}
    return config.get(DIGESTS_KEY, {}) if isinstance(config, dict) and config.get("_class_name") == class_name else {}


def _hash_entire_file(path: Path) -> str:
    """Hash every byte, unlike the trailer: training may change only the middle of a weights file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
