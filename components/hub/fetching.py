"""Fetches a model's metadata and weights from the Hub or a local directory."""

import json
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub import get_cached_repo_tree, snapshot_download

DEMO_TEMPLATE_HINT = 'To run without downloads, use `--template demo` (in Python, `from_template("demo")`).'
HUB_ACCESS_OPTIONS = ("cache_dir", "token", "local_files_only", "force_download")
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    return isinstance(source, str) and bool(HUB_ID_PATTERN.fullmatch(source)) and not Path(source).exists()


def select_hub_options(options: Mapping[str, Any], *extra_names: str) -> dict[str, Any]:
    """Return the `from_pretrained` options that configure Hub access, and those in `extra_names`."""
    return {name: options[name] for name in (*HUB_ACCESS_OPTIONS, *extra_names) if options.get(name) is not None}


@contextmanager
def wrap_download_errors(model_name: str | os.PathLike[str]) -> Iterator[None]:
    """Convert any exception to a single-line OSError that names the model."""
    try:
        yield
    except Exception as error:  # the Hub client, its HTTP library and its transfer library have no common base class
        reason = textwrap.shorten(str(error) or type(error).__name__, 500).rstrip(".")
        raise OSError(f"Could not fetch the model {model_name}: {reason}. {DEMO_TEMPLATE_HINT}") from error


def fetch_model_files(source: str | os.PathLike[str], patterns: list[str], **hub_options: Any) -> Path:
    """Return a directory that contains at least the model's files that match the glob `patterns`."""
    if is_hub_id(source):
        with wrap_download_errors(source):
            return Path(snapshot_download(str(source), allow_patterns=patterns, **hub_options))
    if not Path(source).is_dir():
        raise FileNotFoundError(f"{source} is neither a directory nor a Hub id of the form owner/name.")
    return Path(source)


def fetch_model_metadata(
    source: str | os.PathLike[str], config_name: str, **hub_options: Any
) -> tuple[dict[str, Any], list[str]]:
    """Return a model's config and all its filenames, without downloading weights."""
    directory = fetch_model_files(source, [config_name], **hub_options)
    if not (directory / config_name).is_file():
        raise ValueError(f"{source} is not a model of the expected type: it has no {config_name}.")
    config = json.loads((directory / config_name).read_bytes())
    if not is_hub_id(source):
        return config, list_model_files(directory)
    # Use the listing that the download above cached, so that the same files are selected offline.
    tree = get_cached_repo_tree(str(source), revision=directory.name, cache_dir=hub_options.get("cache_dir"))
    return config, [file.path for file in tree]


def list_model_files(directory: Path) -> list[str]:
    return [path.relative_to(directory).as_posix() for path in [*directory.glob("*"), *directory.glob("*/*")]]


def choose_variant(filenames: Iterable[str], subdirectories: Iterable[str], *, prefer_fp16: bool) -> str | None:
    """Return "fp16" if that variant exists and is preferred, or is the only safetensors in one of `subdirectories`."""
    fp16_directories: set[str] = set()
    default_directories: set[str] = set()
    for path in map(PurePosixPath, filenames):
        if match := re.fullmatch(r"\w+(\.fp16)?(-\d+-of-\d+)?\.safetensors", path.name):
            (fp16_directories if match[1] else default_directories).add(str(path.parent))
    fp16_directories &= set(subdirectories)
    return "fp16" if fp16_directories and (prefer_fp16 or fp16_directories - default_directories) else None


def get_component_dtype(dtype: torch.dtype | dict[str, torch.dtype] | None, name: str) -> torch.dtype:
    """As in diffusers, `dtype` applies to all components or is a dict keyed by component name."""
    return (dtype.get(name, dtype.get("default")) if isinstance(dtype, dict) else dtype) or torch.float32
