"""Copying or transcoding a video's audio into an output, synchronized with its frames."""

import math
from collections.abc import Generator, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby
from typing import cast

import av
import numpy as np
from av.audio.frame import format_dtypes
from av.container import OutputContainer

from .containers import demux_stream, open_container
from .formats import OutputFormat
from .video import Video

LOSSY_SAMPLE_RATE = 48000
BIT_RATE_PER_CHANNEL = 128_000
LOSSY_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}  # supported by both AAC and Opus
PCM_32_BIT_CODECS = {"pcm_s32le", "pcm_s32be"}
GAP_TOLERANCE = Fraction(1, 50)  # seconds; a smaller discontinuity is timestamp rounding
DECODER_PREROLL = Fraction(1, 5)  # seconds of input that a decoder needs before its output is valid


def get_lossy_layout(channel_count: int) -> str:
    return LOSSY_LAYOUTS.get(channel_count, "stereo")


def add_audio_stream(
    output: OutputContainer, output_format: OutputFormat, video: Video, stream_index: int
) -> Generator[av.Packet]:
    """Add an audio stream of `video` to `output`, and return its packets lazily. The first video frame is at time 0."""
    with open_container(video.path) as container:
        source = cast(av.AudioStream, container.streams[stream_index])
        decoder = source.codec_context
        # Only MP4 and MOV can hide the part of a copied packet that precedes the first frame.
        supports_copy = decoder.name == "aac" and decoder.extradata and output_format.muxer in ("mp4", "mov")
        is_copied = supports_copy and not video.start and video.audio_end is None
        if is_copied:
            stream = output.add_stream_from_template(source)
        elif output_format.supports_pcm and video.source.metadata.audio_tracks[stream_index].is_lossless:
            codec = _select_pcm_codec(decoder)
            stream = cast(av.AudioStream, output.add_stream(codec, decoder.sample_rate, layout=decoder.layout))
        else:
            codec, layout = cast(str, output_format.audio_codec), av.AudioLayout(get_lossy_layout(decoder.channels))
            stream = cast(av.AudioStream, output.add_stream(codec, LOSSY_SAMPLE_RATE, layout=layout))
            stream.codec_context.bit_rate = BIT_RATE_PER_CHANNEL * layout.nb_channels
        stream.disposition = source.disposition
        stream.metadata.clear()
        if source.language:
            stream.metadata["language"] = source.language
    return (_copy_packets if is_copied else _transcode_packets)(_read_packets(video, stream_index), video, stream)


def _get_packed_format(codec: av.AudioCodecContext) -> str:
    return cast(av.AudioFormat, codec.format).packed.name


def _select_pcm_codec(decoder: av.AudioCodecContext) -> str:
    """Return the PCM codec with the lowest bit depth that represents the decoded samples."""
    sample_format = _get_packed_format(decoder)
    if sample_format in ("flt", "dbl"):
        return "pcm_f32le"
    return "pcm_s32le" if decoder.name in PCM_32_BIT_CODECS else "pcm_s24le" if sample_format == "s32" else "pcm_s16le"


def _read_packets(video: Video, stream_index: int) -> Generator[av.Packet]:
    """Yield the packets of the trimmed range, including the decoder's preroll."""
    pts_offset, expected_pts = 0, None
    with open_container(video.path) as container:
        for packet in demux_stream(container, container.streams[stream_index]):
            if packet.pts is not None:
                backward_jump = 0 if expected_pts is None else expected_pts - packet.pts - pts_offset
                if backward_jump * packet.time_base > DECODER_PREROLL:  # concatenated recordings reset timestamps
                    pts_offset += backward_jump
                packet.pts += pts_offset
                expected_pts = packet.pts + (packet.duration or 0)
                time = packet.pts * packet.time_base - video.origin
                if video.audio_end is not None and time >= video.audio_end:
                    return
                if time + (packet.duration or 0) * packet.time_base < -DECODER_PREROLL:
                    continue
            yield packet


def _copy_packets(packets: Iterator[av.Packet], video: Video, stream: av.AudioStream) -> Generator[av.Packet]:
    for packet in packets:
        packet.pts = packet.dts = cast(int, packet.pts) - round(video.origin / packet.time_base)
        packet.stream = stream
        yield packet


def _transcode_packets(packets: Iterator[av.Packet], video: Video, stream: av.AudioStream) -> Generator[av.Packet]:
    encoder, position = stream.codec_context, 0
    sample_format = _get_packed_format(encoder)
    for samples in _align_audio(_resample_frames(_decode_packets(packets), encoder), video, encoder):
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format=sample_format, layout=encoder.layout)
        frame.sample_rate, frame.time_base, frame.pts = encoder.sample_rate, Fraction(1, encoder.sample_rate), position
        position += len(samples)
        yield from stream.encode(frame)
    yield from stream.encode(None)


def _decode_packets(packets: Iterator[av.Packet]) -> Iterator[av.AudioFrame]:
    for packet in packets:
        with suppress(av.InvalidDataError):  # a corrupt packet becomes silence, as in a media player
            yield from packet.decode()


def _resample_frames(frames: Iterator[av.AudioFrame], encoder: av.AudioCodecContext) -> Iterator[av.AudioFrame]:
    """Use one resampler per input format: broadcasts and concatenated recordings change format mid-stream."""
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler(_get_packed_format(encoder), encoder.layout, encoder.sample_rate)
        for frame in chain(run, [None]):
            yield from resampler.resample(frame)


def _align_audio(frames: Iterator[av.AudioFrame], video: Video, encoder: av.AudioCodecContext) -> Iterator[np.ndarray]:
    """Yield contiguous [samples, channels] chunks from the first video frame on, filling gaps with silence."""
    rate, channel_count = encoder.sample_rate, encoder.channels
    position, limit = 0, math.inf if video.audio_end is None else round(video.audio_end * rate)

    def generate_silence(stop: int) -> Iterator[np.ndarray]:
        for offset in range(position, stop, rate):
            yield np.zeros((min(stop - offset, rate), channel_count), format_dtypes[_get_packed_format(encoder)])

    for frame in frames:
        start = position if frame.time is None else round((frame.time - video.origin) * rate)
        if position and abs(start - position) < GAP_TOLERANCE * rate:
            start = position
        yield from generate_silence(int(min(start, limit)))
        position = max(position, int(min(start, limit)))
        samples = frame.to_ndarray().reshape(-1, channel_count)[max(position - start, 0) :]
        samples = samples[: int(min(limit - position, len(samples)))]
        if len(samples):
            yield samples
            position += len(samples)
    yield from generate_silence(round(video.duration * rate))
