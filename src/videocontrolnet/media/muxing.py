"""Writing encoded frames to a container, with timestamps, audio and timecode, or to a PNG directory."""

import heapq
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import NamedTuple, cast

import av

from ..components.storage.atomic_write import open_atomic_directory, open_atomic_file
from ..components.storage.checksum_trailer import encode_png_chunk
from ..components.storage.overwrite_policy import InputPaths, check_not_input
from .audio import add_audio_stream
from .encoding import EncodedFrame, EncoderConfig
from .formats import CODECS, PNG_DIRECTORY, Encoding, get_output_format
from .numbering import format_frame_name, is_frame_name
from .video import Video

MAX_REORDER_DELAY = 2  # frames by which decoding precedes presentation in H.264 and HEVC
GIF_TIME_BASE = Fraction(1, 100)
GIF_HEADER_LENGTH = 13
PNG_HEADER_LENGTH = 33


class TimedFrame(NamedTuple):
    encoded: EncodedFrame
    start: Fraction  # seconds
    end: Fraction
    decode_time: Fraction


def write_encoded_frames(
    path: Path,
    config: EncoderConfig,
    frames: Iterable[EncodedFrame],
    like: Video | None,
    comment: str | None,
    inputs: InputPaths,
    overwrite: bool,
) -> None:
    """Write the output atomically. `inputs` is checked last, because consuming `frames` may add paths to it."""
    if get_output_format(path) is PNG_DIRECTORY:
        chunk = encode_png_chunk(b"iTXt", b"Comment\0\0\0\0\0" + comment.encode()) if comment else b""
        with open_atomic_directory(path, is_outdated=is_frame_name) as staging:
            for index, _, png in frames:
                name = format_frame_name(index if like is None else like.numbers[index])
                (staging / name).write_bytes(png[:PNG_HEADER_LENGTH] + chunk + png[PNG_HEADER_LENGTH:])
            check_not_input(path, list(inputs))
    else:
        with open_atomic_file(path, overwrite=overwrite) as temporary_path:
            _mux_streams(temporary_path, config, frames, like, comment)
            check_not_input(path, list(inputs))


@contextmanager
def wrap_encoder_errors(path: Path, encoding: Encoding) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise ValueError(f"{path}: cannot write the frames as {encoding.codec} ({error.strerror})") from error


def _mux_streams(
    path: Path, config: EncoderConfig, frames: Iterable[EncodedFrame], like: Video | None, comment: str | None
) -> None:
    output_format = get_output_format(path)
    muxer = output_format.muxer
    options = {"movflags": "+faststart"} if muxer in ("mp4", "mov") else {}  # allows progressive download
    boundaries = [Fraction(0), 1 / config.rate] if like is None else [*like.times, like.duration]
    timescale = math.lcm(*(time.denominator for time in boundaries))  # the smallest that represents every timestamp
    time_base = GIF_TIME_BASE if muxer == "gif" else Fraction(1, timescale if timescale <= 1_000_000 else 90_000)
    timed_frames = _assign_timestamps(frames, config, None if like is None else boundaries)
    with ExitStack() as stack:
        output = stack.enter_context(av.open(str(path), "w", muxer, container_options=options))
        # This stream's encoder only supplies the codec header; it receives no frames.
        stream = cast(av.VideoStream, output.add_stream(CODECS[config.encoding.codec].encoder, config.nominal_rate))
        config.configure_encoder(stream.codec_context)
        stream.time_base = time_base
        if config.encoding.codec == "hevc" and muxer != "matroska":
            stream.codec_context.codec_tag = "hvc1"  # Apple's players accept no other tag
        if comment:
            output.metadata["comment"] = comment
        if like is not None and output_format.supports_timecode and like.timecode:
            stream.metadata["timecode"] = like.timecode
        tracks = [_make_packets(stream, time_base, _adapt_gif_frames(timed_frames) if muxer == "gif" else timed_frames)]
        if like is not None and output_format.audio_codec:
            for index in like.source.metadata.audio_tracks:
                tracks.append(stack.enter_context(closing(add_audio_stream(output, output_format, like, index))))
        # Interleave by DTS, so that the muxer never buffers one track while it waits for another.
        for packet in heapq.merge(*tracks, key=lambda packet: cast(int, packet.dts) * packet.time_base):
            output.mux(packet)


def _assign_timestamps(
    frames: Iterable[EncodedFrame], config: EncoderConfig, boundaries: list[Fraction] | None
) -> Iterator[TimedFrame]:
    def get_time(index: int) -> Fraction:
        return index / config.rate if boundaries is None or index < 0 else boundaries[index]

    for frame, decode_index in zip(frames, count(-MAX_REORDER_DELAY * config.has_b_frames)):
        yield TimedFrame(frame, get_time(frame.frame_index), get_time(frame.frame_index + 1), get_time(decode_index))


def _make_packets(stream: av.VideoStream, time_base: Fraction, frames: Iterable[TimedFrame]) -> Iterator[av.Packet]:
    for encoded, start, end, decode_time in frames:
        packet = encoded.to_packet()
        packet.stream, packet.time_base = stream, time_base
        packet.pts, packet.dts = round(start / time_base), round(decode_time / time_base)
        packet.duration = round(end / time_base) - packet.pts
        yield packet


def _adapt_gif_frames(frames: Iterator[TimedFrame]) -> Iterator[TimedFrame]:
    """Strip repeated GIF headers, and drop frames above 50 fps: browsers extend delays below 20 ms to 100 ms."""
    pending = next(frames)
    for frame in frames:
        if round(frame.start / GIF_TIME_BASE) - round(pending.start / GIF_TIME_BASE) >= 2:
            yield pending
            data = frame.encoded.data[GIF_HEADER_LENGTH * frame.encoded.data.startswith(b"GIF") :]
            pending = frame._replace(encoded=frame.encoded._replace(data=data))
        else:
            pending = pending._replace(end=frame.end)
    yield pending._replace(end=max(pending.end, (round(pending.start / GIF_TIME_BASE) + 2) * GIF_TIME_BASE))
