"""Fingerprints of what an output depends on, and the JSON record that is written next to the output."""

import hashlib
import inspect
import json
import os
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..components.storage.atomic_write import write_file
from ..media.image_files import list_images
from .settings import Job, is_option_set

# These affect the frames only through rounding, except the seed, which is part of the resume store's name instead.
UNHASHED_FIELDS = (
    *("output", "overwrite", "debug", "export_keyframes", "embed_settings"),
    *("offload", "compile", "cuda_graphs", "flow_cache", "seed"),
)
# Models are identified by their loaded weights: moving one preserves the fingerprint, and a Hub update changes it.
LOADING_FIELDS = ("template", "model", "vae", "flow", "controlnet", "device", "dtype", "no_safety_checker")
WEIGHT_FILE_FIELDS = ("lora", "textual_inversion", "ip_adapter")
SAMPLES_PER_TENSOR = 1024  # training changes every weight, and hashing gigabytes would delay every start
RECORDED_LIBRARIES = ("videocontrolnet", "torch", "diffusers", "transformers")


def describe_job(job: Job) -> dict[str, Any]:
    """Return the settings that affect the frames, except the seed and models, with paths replaced by digests."""
    settings = {
        name: _replace_paths_with_digests(value, is_weight_field=name in WEIGHT_FILE_FIELDS)
        for name, value in asdict(job).items()
        if is_option_set(value) and name not in (*UNHASHED_FIELDS, *LOADING_FIELDS)
    }
    return settings | ({"export_keyframes": True} if job.export_keyframes else {})  # the store then has exports too


def _replace_paths_with_digests(value: Any, *, is_weight_field: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_replace_paths_with_digests(element, is_weight_field=is_weight_field) for element in value]
    is_local_path = isinstance(value, Path) or (is_weight_field and Path(value).is_file())
    return compute_content_digest(Path(value)) if is_local_path else value


def compute_fingerprint(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode()).hexdigest()[:16]


def compute_content_digest(path: Path) -> str:
    """Return the SHA-256 of a file, or a fingerprint of the names and contents of a directory's images."""
    if path.is_dir():
        return compute_fingerprint([(image.name, compute_content_digest(image)) for image in list_images(path)])
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_model_digest(model: Any) -> str:
    """Hash a loaded component's class name, its non-default configuration and a sample of its weights."""
    from ..components.flow.dis import get_stored_class_name

    digest = hashlib.sha256()
    for tensor in model.state_dict().values() if hasattr(model, "state_dict") else ():
        sample = tensor.flatten()[:: tensor.numel() // SAMPLES_PER_TENSOR | 1]
        digest.update(sample.float().cpu().numpy().tobytes())
    config = getattr(model, "config", {})
    if hasattr(config, "to_dict"):
        config, defaults = config.to_dict(), type(config)().to_dict()
    else:
        defaults = {name: parameter.default for name, parameter in inspect.signature(type(model)).parameters.items()}
    return compute_fingerprint([get_stored_class_name(model), _remove_defaults(config, defaults), digest.hexdigest()])


def _remove_defaults(config: Any, defaults: Any) -> dict[str, Any]:
    """Omit default values, so that a key added by a library update does not change the digest."""
    return {
        key: _remove_defaults(value, default) if isinstance(value, dict) and isinstance(default, dict) else value
        for key, value in config.items()
        # Private keys contain paths, versions and unordered lists.
        if not str(key).startswith("_") and key != "transformers_version"
        if compute_fingerprint(value) != compute_fingerprint(default := defaults.get(key))
    }


def get_record_path(output: Path) -> Path:
    target = output.resolve()
    return target.with_name(f"{target.name}.videocontrolnet.json")


def write_record(job: Job, description: dict[str, Any]) -> None:
    """The record's `settings` are the fields of a `Job` that reproduces the output."""
    settings = {name: value for name, value in asdict(job).items() if is_option_set(value) or name == "template"}
    settings.pop("overwrite", None)
    libraries = {name: version(name) for name in RECORDED_LIBRARIES}
    write_json(get_record_path(job.output), {"settings": settings, "depends_on": description, "libraries": libraries})


def format_embedded_settings(job: Job, description: dict[str, Any]) -> str:
    """Return the comment tag for --embed-settings. It is published with the video, so it has no local file names."""
    names = {"template": job.template, "model": job.model, "vae": job.vae, "flow": job.flow}
    public_names = {key: name for key, name in names.items() if name and _is_builtin_or_hub_name(name)}
    settings = {**public_names, "seed": job.seed, **description, "version": version("videocontrolnet")}
    return json.dumps({"videocontrolnet": {key: value for key, value in settings.items() if value is not None}})


def _is_builtin_or_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"[\w-]+(/[\w.-]+)?", name)) and not Path(name).exists()


def write_json(path: Path, value: Any) -> None:
    """Overwrite `path`, which must be internal to this program or already validated."""
    write_file(path, json.dumps(value, indent=2, default=os.fspath).encode() + b"\n", overwrite=True)


def read_json(path: Path) -> dict[str, Any]:
    """Return an empty dict if the file is missing or corrupt."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
