"""Checks, made before rendering, that a job's output paths are writable and overwrite no user file."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..components.storage.checksum_trailer import Purpose
from ..components.storage.overwrite_policy import check_no_inputs, check_not_input, check_replaceable
from ..media.numbering import format_frame_name
from ..writing import check_output
from .inputs import Inputs
from .provenance import get_record_path
from .resume_directory import ResumeDirectory
from .settings import format_option

IMAGE_DIRECTORY_PURPOSES: dict[str, Purpose] = {"debug": "debug sheet", "export_keyframes": "key frame"}


def check_output_paths(inputs: Inputs, input_paths: list[Path], *, overwrite: bool) -> None:
    """Validate every path that the job writes. None may overwrite one of `input_paths`."""
    job = inputs.job
    if job.preview and job.output.suffix and not job.output.is_dir():
        raise ValueError(f"{job.output}: --preview requires an output directory without an extension")
    # The files that a preview replaces are known only after scene detection.
    check_output(job.output, inputs=input_paths, overwrite=overwrite, like=None if job.preview else inputs.video)
    if not job.preview:
        _ = inputs.encoding  # raises if the container does not support the codec
    resume_path, record_path = ResumeDirectory(job.output).path, get_record_path(job.output)
    check_not_input(resume_path, input_paths)
    check_replaceable(record_path, inputs=input_paths)
    outputs = job.output.resolve(), record_path, resume_path
    for name in ("flow_cache", *IMAGE_DIRECTORY_PURPOSES):
        if (directory := getattr(job, name)) is not None and any(map(directory.resolve().is_relative_to, outputs)):
            raise ValueError(f"{directory}: {format_option(name)} requires a separate directory, outside the output")
    used_paths = list(input_paths)
    for name, purpose in IMAGE_DIRECTORY_PURPOSES.items():
        if (directory := getattr(job, name)) is None:
            continue
        resolved, option = directory.resolve(), format_option(name)
        ancestor = next(path for path in (resolved, *resolved.parents) if path.exists())
        if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
            raise PermissionError(f"{directory}: cannot write {option} images; {ancestor} is not a writable directory")
        if any(_is_same_path(resolved, path) for path in used_paths):
            raise ValueError(f"{directory}: {option} requires a separate directory, not another input or output")
        check_frame_paths(directory, inputs.video.numbers, input_paths, purpose)  # any frame may become a keyframe
        used_paths.append(directory)
    if job.export_keyframes is not None:
        check_not_input(job.export_keyframes, input_paths)


def check_frame_paths(directory: Path, numbers: Iterable[int], input_paths: list[Path], purpose: Purpose) -> None:
    """Raise unless the images with these frame numbers may be written to `directory`."""
    paths = [directory / format_frame_name(number) for number in numbers]
    check_no_inputs(paths, input_paths)
    for path in paths:
        check_replaceable(path, purpose=purpose)


def _is_same_path(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()
