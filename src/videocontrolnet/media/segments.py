"""Segments: ranges of encoded frames that are concatenated into an output without re-encoding.

A segment is a ZIP file, which provides checksums. Its members are `track.json`, the codec `header`, and the packets
in decoding order, named by frame index with the suffix "k" for a codec keyframe.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast
from zipfile import BadZipFile, ZipFile, ZipInfo

import av
import numpy as np

from ..components.storage.atomic_write import open_atomic_file
from .color import convert_to_srgb
from .encoding import EncodedFrame, EncoderConfig, encode_frames, validate_frames
from .formats import Encoding
from .video import Video

MIN_SEGMENT_FRAMES = 24  # a segment starts with an intra frame, so shorter segments enlarge the output considerably
METADATA_MEMBER_COUNT = 2


def write_segment(path: Path, frames: Iterable[Any], *, first: int, like: Video, encoding: Encoding) -> None:
    """Encode `frames`, which correspond to the frames of `like` from index `first`."""
    images = validate_frames(path, frames)
    first_image = next(images)
    config = EncoderConfig.from_video(like, encoding, first_image.shape[1], first_image.shape[0])
    encoder = config.open_encoder()
    size, coded_size = [config.width, config.height], [encoder.width, encoder.height]
    metadata = {"encoding": asdict(encoding), "size": size, "coded": coded_size}
    with open_atomic_file(path, overwrite=True) as temporary_path, ZipFile(temporary_path, "w") as archive:
        # A default ZipInfo has a constant date, which makes the file reproducible.
        archive.writestr(ZipInfo("track.json"), json.dumps(metadata))
        archive.writestr(ZipInfo("header"), encoder.extradata or b"")
        for frame in encode_frames(encoder, chain([first_image], images), first, like):
            archive.writestr(ZipInfo(str(frame.frame_index) + "k" * frame.is_keyframe), frame.data)


def read_segment_range(path: Path) -> range | None:
    """Return the segment's frame indices, or None if it is missing, corrupt or incomplete."""
    try:
        indices = [frame.frame_index for frame in _read_encoded_frames(path)]
        _read_metadata(path)
    except (OSError, ValueError):
        return None
    index_range = range(min(indices, default=0), max(indices, default=0) + 1)
    return index_range if sorted(indices) == list(index_range) else None


def read_segment(path: Path) -> Iterator[np.ndarray]:
    """Yield uint8 [H,W,3] frames, or [H,W,4] if the encoding has alpha."""
    metadata, header = _read_metadata(path)
    (width, height), encoding = metadata["size"], Encoding(**metadata["encoding"])
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(encoding.codec.partition("-")[0], "r"))
    decoder.extradata, (decoder.width, decoder.height) = header or None, metadata["coded"]
    if encoding.codec == "prores-4444":
        decoder.codec_tag = "ap4h"
    for packet in chain(map(EncodedFrame.to_packet, _read_encoded_frames(path)), [None]):
        for frame in decoder.decode(packet):
            yield convert_to_srgb(frame, *metadata["coded"])[:height, :width, : 3 + encoding.alpha]


def concatenate_segments(
    paths: Iterable[Path], like: Video, encoding: Encoding
) -> tuple[EncoderConfig, Iterator[EncodedFrame]]:
    """Concatenate segments that together contain every frame of `like` exactly once."""
    segments = _sort_segments(paths, like)
    config = EncoderConfig.from_video(like, encoding, *_read_metadata(segments[0][1])[0]["size"])
    expected_header = config.open_encoder().extradata or b""

    def iterate_frames() -> Iterator[EncodedFrame]:
        for first_index, path in segments:
            metadata, header = _read_metadata(path)
            if (metadata["encoding"], header) == (asdict(encoding), expected_header):
                yield from _read_encoded_frames(path)
            else:  # for example, after an encoder upgrade
                yield from encode_frames(config.open_encoder(), read_segment(path), first_index, like)

    return config, iterate_frames()


def _sort_segments(paths: Iterable[Path], like: Video) -> list[tuple[int, Path]]:
    """Return (first frame index, path) pairs in ascending order."""
    segments = []
    for path in paths:
        with _open_segment(path) as archive:
            names = archive.namelist()[METADATA_MEMBER_COUNT:]
            segments.append((sorted(int(name.removesuffix("k")) for name in names), path))
    segments.sort()
    if [index for indices, _ in segments for index in indices] != list(range(len(like))):
        raise ValueError(f"{like.path}: the saved segments must contain all {len(like)} frames exactly once")
    return [(indices[0], path) for indices, path in segments]


def _read_metadata(path: Path) -> tuple[dict[str, Any], bytes]:
    with _open_segment(path) as archive:
        return json.loads(archive.read("track.json")), archive.read("header")


def _read_encoded_frames(path: Path) -> Iterator[EncodedFrame]:
    with _open_segment(path) as archive:
        for name in islice(archive.namelist(), METADATA_MEMBER_COUNT, None):
            yield EncodedFrame(int(name.removesuffix("k")), name.endswith("k"), archive.read(name))


@contextmanager
def _open_segment(path: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            yield archive
    except (BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path}: the segment file is corrupt") from error
