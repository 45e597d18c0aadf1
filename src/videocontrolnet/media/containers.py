"""Opening media containers, reading their metadata, and detecting corrupt or truncated files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"


class AudioTrack(NamedTuple):
    channel_count: int
    is_lossless: bool


@dataclass(frozen=True)
class MediaMetadata:
    audio_tracks: dict[int, AudioTrack] = field(default_factory=dict)  # by stream index
    unreadable_audio_track_count: int = 0
    extra_video_track_count: int = 0
    has_subtitles: bool = False
    has_chapters: bool = False
    timecode: str = ""
    prores_profile: str | None = None
    has_alpha_channel: bool = False
    is_hdr: bool = False
    is_wide_gamut: bool = False
    is_interlaced: bool = False
    bit_depth: int = 8


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """Open `path` for reading. FFmpeg errors, including those inside the block, become a ValueError naming it."""
    with path.open("rb") as file:
        header = file.read(12)
    if not header:
        raise ValueError(f"{path}: empty file")
    try:
        container = av.open(str(path.absolute()))  # FFmpeg parses a relative path with a colon as a URL
    except av.FFmpegError as error:
        if header[4:8] == b"ftyp":
            raise ValueError(f"{path}: incomplete recording or download; the file has no index") from error
        raise ValueError(f"{path}: not a video, or its header is corrupt") from error
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise ValueError(f"{path}: the file is corrupt ({error.strerror})") from error


def select_video_stream(path: Path, container: InputContainer) -> av.VideoStream:
    if container.format.name == "tty":  # FFmpeg renders text files as video
        raise ValueError(f"{path}: not a video")
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        detail = ", only cover art" if container.streams.video else ", only audio" if container.streams.audio else ""
        raise ValueError(f"{path}: no video stream{detail}")
    stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
    if stream.codec_context is None:
        raise ValueError(f"{path}: unsupported video codec; transcode the file to H.264")
    return stream


def demux_stream(container: InputContainer, stream: Stream) -> Iterator[av.Packet]:
    """Return the packets of `stream`. Other streams are not read, if the container format allows that."""
    for other_stream in container.streams:
        if other_stream.index != stream.index:
            other_stream.discard = Discard.all
    return (packet for packet in container.demux(stream) if packet.size)


def read_header_metadata(container: InputContainer, video_stream: av.VideoStream) -> MediaMetadata:
    streams, decoder = container.streams, video_stream.codec_context
    audio_tracks = {
        stream.index: AudioTrack(context.channels, context.codec.lossless and not context.codec.lossy)
        for stream in streams.audio
        if (context := stream.codec_context) and context.sample_rate
    }
    tag_sets = [video_stream.metadata, container.metadata, *(stream.metadata for stream in streams)]
    return MediaMetadata(
        audio_tracks=audio_tracks,
        unreadable_audio_track_count=len(streams.audio) - len(audio_tracks),
        extra_video_track_count=sum(not stream.disposition & Disposition.attached_pic for stream in streams.video) - 1,
        has_subtitles=bool(streams.subtitles),
        has_chapters=bool(container.chapters()),
        timecode=next((value for tags in tag_sets for key, value in tags.items() if key.lower() == "timecode"), ""),
        prores_profile=(decoder.profile or "Standard") if decoder.name == "prores" else None,
    )


def check_not_truncated(path: Path, container: InputContainer, packet_end_time: Fraction) -> None:
    """Raise if the file is smaller, or `packet_end_time` (seconds) is earlier, than its header declares."""
    format_name, size = container.format.name.split(",")[0], path.stat().st_size
    with path.open("rb") as file:
        head = file.read(256)
        file.seek(max(size - 256, 0))
        tail = file.read()

    is_truncated = False
    if format_name == "mov":
        entries = (entry for stream in container.streams for entry in stream.index_entries)
        is_truncated = any(entry.pos + entry.size > size for entry in entries)
    elif format_name == "matroska":
        is_truncated = _parse_matroska_size(head) > size
    elif format_name == "avi":
        is_truncated = size < int.from_bytes(head[4:8], "little") < 0xFFFFFFFF
    elif format_name == "gif":
        is_truncated = b"\0;" not in tail  # block terminator, then the GIF trailer
    if format_name in ("matroska", "flv", "asf") and container.duration:
        is_truncated |= packet_end_time < container.duration / av.time_base - 1
    if is_truncated:
        raise ValueError(f"{path}: the file is truncated; copy or download it again")


def _parse_matroska_size(header: bytes) -> int:
    """Return the file size that `header` declares, or 0 if it is unknown, as in a live recording."""
    if MATROSKA_SEGMENT_ID not in header[:-8]:
        return 0
    offset = header.index(MATROSKA_SEGMENT_ID) + 4
    length = 9 - header[offset].bit_length()  # leading zeros encode the length of an EBML integer
    unknown_size = (1 << 7 * length) - 1
    segment_size = int.from_bytes(header[offset : offset + length]) & unknown_size
    return 0 if segment_size == unknown_size else offset + length + segment_size
