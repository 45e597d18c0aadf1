"""Encoding frames to packets. Packets store a frame index; the muxer assigns timestamps."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import av
import numpy as np
from av.codec.context import Flags
from av.filter import Graph

from ..components.ops.image_formats import as_channels
from .color import convert_from_srgb, restore_alpha
from .formats import CODECS, QUALITY_NAMES, Encoding
from .prefetch import map_in_threads
from .video import Video

PALETTE_SAMPLE_COUNT = 256 * 256  # pixels; computing a palette from an entire large frame takes seconds
MIN_HEVC_SIDE = 64  # one x265 coding tree unit; x265 can crash on smaller frames


class EncodedFrame(NamedTuple):
    frame_index: int
    is_keyframe: bool
    data: bytes

    def to_packet(self) -> av.Packet:
        packet = av.Packet(self.data)
        packet.is_keyframe = self.is_keyframe
        return packet


@dataclass(frozen=True)
class EncoderConfig:
    """All encoder parameters. Packets from encoders with equal configurations can be concatenated."""

    encoding: Encoding
    width: int
    height: int
    rate: Fraction
    is_constant_rate: bool = True

    def __post_init__(self) -> None:
        if self.encoding.codec == "hevc" and min(self.width, self.height) < MIN_HEVC_SIDE:
            raise ValueError(f"hevc requires at least {MIN_HEVC_SIDE} pixels per side, got {self.width}×{self.height}")

    @classmethod
    def from_video(cls, video: Video, encoding: Encoding, width: int, height: int) -> Self:
        return cls(encoding, width, height, video.rate, is_constant_rate=len(video.frame_durations) == 1)

    @property
    def nominal_rate(self) -> Fraction:
        return max(self.rate.limit_denominator(1001), Fraction(1, 1001))

    @property
    def has_b_frames(self) -> bool:
        """With B-frames and a variable frame rate, MP4 would store an incorrect duration."""
        return CODECS[self.encoding.codec].has_b_frames and self.is_constant_rate

    def configure_encoder(self, encoder: av.VideoCodecContext) -> av.VideoCodecContext:
        name, codec = self.encoding.codec, CODECS[self.encoding.codec]
        options: dict[str, Any] = dict(codec.options)
        if codec.quality_option:
            options[codec.quality_option] = str(codec.quality_values[QUALITY_NAMES.index(self.encoding.quality)])
        if codec.has_b_frames and not self.has_b_frames:
            options["bf"] = "0"
        encoder.options = options
        encoder.pix_fmt = (self.encoding.alpha and codec.alpha_pixel_format) or codec.pixel_format
        # H.264 allows odd dimensions only in 4:4:4, which many browsers and phones cannot decode.
        encoder.width = self.width + self.width % 2 * (codec.has_b_frames or name.startswith("prores"))
        encoder.height = self.height + self.height % 2 * codec.has_b_frames
        encoder.framerate, encoder.time_base = self.nominal_rate, 1 / self.nominal_rate
        encoder.sample_aspect_ratio = Fraction(1)
        encoder.thread_type = "AUTO"  # prefers frame threading; PyAV's default, slice threading, compresses worse
        if codec.pixel_format.startswith("yuv"):
            encoder.colorspace = encoder.color_primaries = encoder.color_trc = encoder.color_range = 1  # BT.709
        return encoder

    def open_encoder(self) -> av.VideoCodecContext:
        encoder = cast(av.VideoCodecContext, av.CodecContext.create(CODECS[self.encoding.codec].encoder, "w"))
        self.configure_encoder(encoder).flags |= Flags.global_header
        encoder.open()
        return encoder


def validate_frames(path: Path, frames: Iterable[Any], like: Video | None = None) -> Iterator[np.ndarray]:
    """Yield images or `OutputFrame`s as uint8 [H,W,1 to 4], checking their shapes and their count against `like`."""
    count, shape = 0, None
    for frame in frames:
        try:
            image = as_channels(getattr(frame, "image", frame))
        except ValueError as error:
            raise ValueError(f"{path}: frame {count}: {error}") from error
        shape = shape or image.shape
        if image.shape != shape:
            raise ValueError(f"{path}: frame {count} has shape {list(image.shape)}; expected {list(shape)}, as frame 0")
        if like is not None and count == len(like):
            raise ValueError(f"{path}: expected {count} frames to match the input, got more")
        count += 1
        yield image
    if not count:
        raise ValueError(f"{path}: no frames to write")
    if like is not None and count < len(like):
        raise ValueError(f"{path}: expected {len(like)} frames to match the input, got {count}")


def encode_frames(
    encoder: av.VideoCodecContext, images: Iterable[np.ndarray], first_index: int = 0, like: Video | None = None
) -> Iterator[EncodedFrame]:
    """Encode uint8 [H,W,1 to 4] `images`, indexed from `first_index`, and yield them in decoding order.

    If the encoder has an alpha channel, RGB images get the alpha of `like`.
    """
    supports_alpha = any(component.is_alpha for component in cast(av.VideoFormat, encoder.format).components)
    if like is not None and supports_alpha and like.has_alpha:
        images = map(restore_alpha, images, like.read_with_alpha(first_index, len(like)))
    pixel_format = cast(str, encoder.pix_fmt)
    convert_frame = _quantize_frame if pixel_format == "pal8" else partial(convert_from_srgb, pixel_format=pixel_format)
    frames = map_in_threads(convert_frame, (_pad_image(image, encoder.width, encoder.height) for image in images))
    for index, frame in enumerate(chain(frames, [None])):  # None flushes the encoder
        if frame is not None:
            frame.pts, frame.time_base = index, encoder.time_base
        for packet in encoder.encode(frame):
            yield EncodedFrame(first_index + cast(int, packet.pts), packet.is_keyframe, bytes(packet))


def _pad_image(image: np.ndarray, width: int, height: int) -> av.VideoFrame:
    """Return a padded copy, even if the size already matches: the caller may reuse the buffer of `image`."""
    image = image[..., [0, 0, 0, 1][: image.shape[2] + 2]] if image.shape[2] < 3 else image
    image = np.pad(image, [(0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)], mode="edge")
    return av.VideoFrame.from_ndarray(image, format="rgba" if image.shape[2] == 4 else "rgb24")


def _quantize_frame(frame: av.VideoFrame) -> av.VideoFrame:
    """Quantize to a per-frame 256-color palette. A global palette would require all frames in memory."""
    graph, stride = Graph(), math.ceil(math.sqrt(frame.width * frame.height / PALETTE_SAMPLE_COUNT))
    source = graph.add_buffer(width=frame.width, height=frame.height, format="rgb24", time_base=Fraction(1))
    split, subsample = graph.add("split"), graph.add("scale", f"ceil(iw/{stride}):ceil(ih/{stride}):flags=neighbor")
    palettegen = graph.add("palettegen", "stats_mode=single:reserve_transparent=0")
    paletteuse = graph.add("paletteuse", "new=1:dither=bayer:bayer_scale=4")  # ordered dithering does not flicker
    graph.link_nodes(source, split, paletteuse, graph.add("buffersink"))
    split.link_to(subsample, output_idx=1)
    subsample.link_to(palettegen)
    palettegen.link_to(paletteuse, input_idx=1)
    graph.configure()
    frame.pts = 0
    graph.vpush(frame)
    return graph.vpull()
