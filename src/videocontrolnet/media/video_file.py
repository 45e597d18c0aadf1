"""Indexing and decoding a video file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain, groupby, islice
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.filter import Graph

from .color import HDR_TRANSFERS, WIDE_GAMUT_TO_SRGB, convert_to_srgb, has_alpha_channel
from .containers import check_not_truncated, demux_stream, open_container, read_header_metadata, select_video_stream
from .image_files import check_frame_size
from .prefetch import map_in_threads
from .timestamps import MAX_FRAME_INTERVAL, clamp_gif_frame_delays, compute_frame_boundaries, normalize_timestamps

ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's native decoders discard WebM alpha


class VideoFile:
    """A frame index built from the file's packets. The file is closed between calls."""

    boundaries: list[Fraction]  # seconds from the first frame; see `timestamps`
    end: Fraction  # end time of the video and audio streams
    origin: Fraction  # the first frame's time on the container's timeline, which the audio also uses

    def __init__(self, path: Path) -> None:
        self.path, self._file_size = path, path.stat().st_size
        with open_container(path) as container:
            stream = select_video_stream(path, container)
            check_frame_size(path, stream.codec_context.width, stream.codec_context.height)
            metadata = read_header_metadata(container, stream)
            audio_starts = [
                audio.start_time * _convert_rational(audio.time_base)
                for index in metadata.audio_tracks
                if (audio := container.streams[index]).start_time is not None
            ]
            self._pixel_aspect = _convert_rational(stream.sample_aspect_ratio or 1)
            time_base, self.rate = _convert_rational(stream.time_base), _convert_rational(stream.guessed_rate or 25)
            is_avi, is_animation = container.format.name == "avi", container.format.name in ("gif", "apng")
            durations, has_valid_pts = self._index_packets(container, stream, is_avi)

        first_frame = next(self._decode_frames(), None)
        if first_frame is None:
            raise ValueError(f"{path}: the video has no decodable frame")
        self._read_geometry(first_frame)
        self.metadata = replace(
            metadata,
            has_alpha_channel=has_alpha_channel(first_frame),
            is_hdr=first_frame.color_trc in HDR_TRANSFERS,
            is_wide_gamut=first_frame.color_primaries in WIDE_GAMUT_TO_SRGB,
            is_interlaced=first_frame.interlaced_frame,
            bit_depth=max(component.bits for component in first_frame.format.components),
        )

        # Packets and frames do not correspond if a packet can hold a single interlaced field or a GIF comment.
        self._frame_pts: list[int] | None = None  # None if frames cannot be located by PTS
        if has_valid_pts and not (self.metadata.is_interlaced or is_animation) and first_frame.pts in durations:
            self._frame_pts = sorted(pts for pts in durations if pts >= cast(int, first_frame.pts))
            times = [pts * time_base for pts in self._frame_pts]
            last_duration = durations[self._frame_pts[-1]] * time_base
        else:
            times, last_duration = self._decode_timestamps(time_base, sorted(durations) if is_avi else None)
        boundaries = compute_frame_boundaries(times, last_duration or 1 / self.rate, self.rate)
        boundaries = clamp_gif_frame_delays(boundaries) if is_animation else boundaries
        # If the audio starts more than MAX_FRAME_INTERVAL early, the first frame is extended back to its start.
        audio_lead = times[0] - min(audio_starts, default=times[0])
        audio_lead = audio_lead if audio_lead > MAX_FRAME_INTERVAL else Fraction(0)
        self.origin = times[0] - audio_lead
        self.boundaries = [boundaries[0], *(time + audio_lead for time in boundaries[1:])]
        self.end = max(self.boundaries[-1], self._packet_end - self.origin if metadata.audio_tracks else Fraction(0))

    def read_range(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield indices [`start`, `stop`) as uint8 [H,W,3], or [H,W,4] if the file has an alpha channel."""
        if start >= stop:
            return
        if self._frame_pts:
            frames = self._decode_at_pts(self._frame_pts[start:stop])
        else:
            frames = self._decode_frames()
            frames = islice(_deinterlace_frames(frames) if self.metadata.is_interlaced else frames, start, stop)
        yield from map_in_threads(self._convert_frame, self._require_frames(frames, range(start, stop)))

    def _require_frames(self, frames: Iterator[av.VideoFrame], indices: range) -> Iterator[av.VideoFrame]:
        for index in indices:
            if (frame := next(frames, None)) is None:
                raise ValueError(f"{self.path}: frame {index} is missing; the file is corrupt or has changed")
            yield frame

    def _index_packets(
        self, container: InputContainer, stream: av.VideoStream, is_avi: bool
    ) -> tuple[dict[int, int], bool]:
        """Record the keyframes. Return the displayed packets' durations by PTS, and whether the PTS are reliable."""
        durations: dict[int, int] = {}
        self._keyframes: list[tuple[int, int]] = []  # (packet index, PTS)
        has_valid_pts, packet_index, previous_dts, self._packet_end = not is_avi, 0, None, Fraction(0)
        for packet in container.demux():
            if packet.size and packet.pts is not None:
                self._packet_end = max(self._packet_end, (packet.pts + (packet.duration or 0)) * packet.time_base)
            if packet.stream_index != stream.index or not packet.size:
                continue
            if is_avi:  # AVI stores only DTS, and the PTS that FFmpeg infers is one frame late
                packet.pts = packet.dts
            is_dts_reset = packet.dts is not None and previous_dts is not None and packet.dts < previous_dts
            if packet.pts is None or is_dts_reset or (packet.pts in durations and not packet.is_discard):
                has_valid_pts = False
            else:
                if packet.is_keyframe:
                    self._keyframes.append((packet_index, packet.pts))
                if not packet.is_discard:  # an edit list retains hidden frames as references
                    durations[packet.pts] = packet.duration or 0
            packet_index, previous_dts = packet_index + 1, packet.dts
        check_not_truncated(self.path, container, self._packet_end)
        return durations, has_valid_pts

    def _decode_timestamps(self, time_base: Fraction, avi_pts: list[int] | None) -> tuple[list[Fraction], Fraction]:
        """Decode the entire stream. Return the frame times and the last frame's duration."""
        frame_pts: Sequence[int | None]
        frame_pts, durations = zip(*((frame.pts, frame.duration) for frame in self._decode_frames()), strict=True)
        if avi_pts is not None:
            frame_pts = avi_pts if len(avi_pts) == len(frame_pts) else sorted(pts or 0 for pts in frame_pts)
        times = normalize_timestamps([None if pts is None else pts * time_base for pts in frame_pts], 1 / self.rate)
        return times, Fraction(0) if self.metadata.is_interlaced or avi_pts else durations[-1] * time_base

    def _read_geometry(self, frame: av.VideoFrame) -> None:
        self._unrotated_size = max(round(frame.width * self._pixel_aspect), 1), frame.height
        check_frame_size(self.path, *self._unrotated_size)
        matrix = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        # The display matrix maps the stored (x, y) to (a x + c y, b x + d y), which includes flips and rotations.
        self._is_transposed = abs(b) > abs(a)
        self._axis_steps = [-1 if sign < 0 else 1 for sign in ((b, c) if self._is_transposed else (d, a))]
        self.width, self.height = self._unrotated_size[::-1] if self._is_transposed else self._unrotated_size

    def _decode_frames(self, first_packet: int = 0) -> Iterator[av.VideoFrame]:
        """Decode from packet index `first_packet`. Counting packets is exact in every container; seeking is not."""
        with open_container(self.path) as container:
            stream = select_video_stream(self.path, container)
            decoder = stream.codec_context
            has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
            if has_alpha and decoder.name in ALPHA_DECODERS:
                decoder = cast(av.VideoCodecContext, av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r"))
            for packet in islice(demux_stream(container, stream), first_packet, None):
                yield from decoder.decode(packet)
            yield from decoder.decode(None)

    def _decode_at_pts(self, target_pts: list[int]) -> Iterator[av.VideoFrame]:
        """Yield the frame displayed at every PTS. A packet that decodes to no frame repeats the previous frame."""
        # Start one keyframe early: with periodic intra refresh, the frame at a keyframe is still incomplete.
        keyframes = [packet_index for packet_index, pts in self._keyframes if pts <= target_pts[0]]
        position, previous = 0, None
        for frame in self._decode_frames(keyframes[-2] if len(keyframes) > 1 else 0):
            while position < len(target_pts) and frame.pts is not None and target_pts[position] <= frame.pts:
                yield frame if previous is None or target_pts[position] == frame.pts else previous
                position += 1
            previous = frame
        if previous is not None and self.path.stat().st_size == self._file_size:
            yield from [previous] * (len(target_pts) - position)

    def _convert_frame(self, frame: av.VideoFrame) -> np.ndarray:
        """Convert to sRGB and apply the display matrix. Letterbox if the aspect ratio differs from frame 0's."""
        width, height = self._unrotated_size
        relative_aspect = float(frame.width * self._pixel_aspect / frame.height * height / width)
        if abs(relative_aspect - 1) < 0.02:
            image = convert_to_srgb(frame, width, height)
        else:
            size = max(round(width * min(relative_aspect, 1)), 1), max(round(height / max(relative_aspect, 1)), 1)
            padding = [(total // 2, total - total // 2) for total in (height - size[1], width - size[0], 0)]
            image = np.pad(convert_to_srgb(frame, *size), padding)
        return (image.swapaxes(0, 1) if self._is_transposed else image)[:: self._axis_steps[0], :: self._axis_steps[1]]


def _convert_rational(ratio: av.AVRational | int) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)


def _deinterlace_frames(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Deinterlace the frames that are flagged as interlaced, preserving the frame count."""
    for (width, height, name), run in groupby(frames, lambda frame: (frame.width, frame.height, frame.format.name)):
        graph = Graph()
        source = graph.add_buffer(width=width, height=height, format=name, time_base=Fraction(1))
        graph.link_nodes(source, graph.add("bwdif", "mode=send_frame:deint=interlaced"), graph.add("buffersink"))
        graph.configure()
        for index, frame in enumerate(chain(run, [None])):
            graph.vpush(frame)
            if index:  # the filter has a one-frame delay
                yield graph.vpull()
