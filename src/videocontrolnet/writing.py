"""Writing videos and image directories atomically, subject to the overwrite policy."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .components.ops.image_formats import as_channels
from .components.storage.atomic_write import open_atomic_directory, open_temporary_directory
from .components.storage.checksum_trailer import Purpose
from .components.storage.overwrite_policy import InputPaths, check_not_input, check_replaceable
from .media.dropped_features import describe_dropped_features
from .media.encoding import EncoderConfig, encode_frames, validate_frames
from .media.formats import PNG_DIRECTORY, Encoding, choose_encoding, get_output_format
from .media.input_registry import INPUT_REGISTRY
from .media.muxing import wrap_encoder_errors, write_encoded_frames
from .media.numbering import format_frame_name, is_frame_name
from .media.segments import concatenate_segments
from .media.timestamps import parse_frame_rate
from .media.video import Video


def check_output(path: str | Path, *, inputs: InputPaths, overwrite: bool, like: Video | None = None) -> None:
    """Raise if `path` cannot be written, or if it contains an output and `overwrite` is false."""
    path = Path(path)
    _check_output_path(path, inputs, like, overwrite=True)
    has_output = any(child.name[0] != "." for child in path.iterdir()) if path.is_dir() else path.exists()
    if has_output and not overwrite:
        raise FileExistsError(f"{path}: the output already exists; pass --overwrite to replace it")
    with open_temporary_directory(path):  # permission bits alone do not show whether a write succeeds
        pass


def write_video(
    path: str | Path,
    frames: Iterable[Any],
    *,
    like: Video | None = None,
    rate: float | Fraction = 24,
    codec: str | None = None,
    quality: str | None = None,
    comment: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write `frames` in the format of the extension of `path`, or as a PNG directory if it has none.

    Args:
        path: The output path. A previous output is replaced; an input that is in use never is.
        frames: Images of any type that `propagate` accepts, or the frames that it and `pipe.stream` yield. The alpha
            of RGBA frames is preserved.
        like: A video with the same frame count, which supplies timestamps, frame numbers, audio, timecode and alpha.
        rate: Frames per second, if `like` is None.
        codec, quality: See docs/files.md. The defaults depend on the extension and on `like`.
        comment: Text to store in the output's metadata.
        overwrite: Also replace a video file that this program did not create.
    """
    path, rate = Path(path), parse_frame_rate(rate)
    explicit_inputs = [] if like is None else [like.path]
    _check_output_path(path, explicit_inputs, like, overwrite=overwrite)
    choose_encoding(path, codec=codec, quality=quality)  # validate before the first frame, which can take minutes
    with INPUT_REGISTRY.collect_paths() as inputs:
        inputs.update(explicit_inputs)
        images = validate_frames(path, frames, like)
        first_image = next(images)
        check_not_input(path, list(inputs))
        height, width, channel_count = first_image.shape
        encoding = choose_encoding(path, like=like, codec=codec, quality=quality, alpha=channel_count in (2, 4))
        if channel_count == 1:  # masks
            encoding = replace(encoding, alpha=False)
        elif like is not None and (message := describe_dropped_features(path, like=like, encoding=encoding)):
            warnings.warn(message, stacklevel=2)
        if like is None:
            config = EncoderConfig(encoding, width, height, rate)
        else:
            config = EncoderConfig.from_video(like, encoding, width, height)
        with wrap_encoder_errors(path, encoding):
            encoded_frames = encode_frames(config.open_encoder(), chain([first_image], images), like=like)
            write_encoded_frames(path, config, encoded_frames, like, comment, inputs, overwrite)


def join_segments(
    path: str | Path,
    segments: Iterable[Path],
    *,
    like: Video,
    encoding: Encoding,
    comment: str | None = None,
    inputs: InputPaths = (),
    overwrite: bool = False,
) -> None:
    """Write a video, as `write_video` does, from `write_segment` files that contain every frame exactly once."""
    path, inputs = Path(path), [like.path, *inputs]
    _check_output_path(path, inputs, like, overwrite=overwrite)
    with wrap_encoder_errors(path, encoding):
        write_encoded_frames(path, *concatenate_segments(segments, like, encoding), like, comment, inputs, overwrite)


def write_images(
    directory: str | Path, images: Iterable[tuple[int, Any]], *, inputs: InputPaths = (), purpose: Purpose = "result"
) -> None:
    """Write (frame number, image) pairs as PNGs. Only previous frames with the same `purpose` are removed."""
    with open_atomic_directory(directory, inputs=inputs, is_outdated=is_frame_name, purpose=purpose) as staging:
        for number, image in images:
            pixels = as_channels(image)
            pixels = np.squeeze(pixels, 2) if pixels.shape[2] == 1 else pixels
            Image.fromarray(pixels).save(staging / format_frame_name(number), compress_level=3)


def _check_output_path(path: Path, inputs: InputPaths, like: Video | None, *, overwrite: bool) -> None:
    check_not_input(path, inputs)
    output_format, parent = get_output_format(path), path.resolve().parent
    if not parent.is_dir():
        raise FileNotFoundError(f"{path}: the parent directory {parent} does not exist")
    if output_format is not PNG_DIRECTORY:
        check_replaceable(path, overwrite=overwrite)
    elif path.is_dir():
        for number in like.numbers if like else ():
            check_replaceable(path / format_frame_name(number))
    elif path.exists():
        raise FileExistsError(f"{path}: the output path exists and is not a video or a directory")
