"""Loading of flow network checkpoints from a file or URL, without executing pickled code."""

import hashlib
import re
import zipfile
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch

from ..storage.atomic_write import open_atomic_file

LEGACY_CHECKPOINT_HINT = (
    " This version of torch cannot safely load the format used before PyTorch 1.6. If the file has that format and you"
    " trust it, convert it: torch.save(torch.load(OLD, weights_only=False), NEW)."
)


def read_flow_checkpoint(source: str | Path, *, download_hint: str = "") -> Any:
    """Load a `torch.save` file onto the CPU. `download_hint` is appended to the error message of a failed download."""
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        return _fetch_flow_checkpoint(source, download_hint)
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    return _load_flow_checkpoint(path)


def _fetch_flow_checkpoint(url: str, download_hint: str) -> Any:
    name = Path(urlparse(url).path).name
    hash_match = re.search(r"-([0-9a-f]{8,64})\.\w+$", name)  # torch.hub's file name convention
    if not hash_match:  # different URLs may have the same file name
        name = f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{name}"
    path = Path(torch.hub.get_dir(), "checkpoints", name)
    with suppress(FileNotFoundError, ValueError):
        return _load_flow_checkpoint(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Other programs use this cache, so an existing file is replaced only after the download is validated.
        with open_atomic_file(path, overwrite=True, clean_up=False) as temporary_path:
            torch.hub.download_url_to_file(url, str(temporary_path), hash_match[1] if hash_match else None)
            return _load_flow_checkpoint(temporary_path, name)
    except (OSError, HTTPException, RuntimeError, ValueError) as error:  # a hash mismatch raises RuntimeError
        raise OSError(f"Could not download {url}: {str(error).rstrip('.')}. {download_hint}") from error


def _load_flow_checkpoint(path: Path, name: str | None = None) -> Any:
    with path.open("rb") as file:
        try:
            if zipfile.is_zipfile(file):
                # torch.load ignores the optional CRCs, so it would not detect corrupt tensor data.
                archive = zipfile.ZipFile(file)
                if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                    raise zipfile.BadZipFile("CRC mismatch")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the unpickler raises almost any exception type on invalid input
            raise ValueError(
                f"{name or path} is corrupt, or is not a PyTorch checkpoint that loads with weights_only=True."
                + (LEGACY_CHECKPOINT_HINT if "not in the zipfile format" in str(error) else "")
            ) from error
