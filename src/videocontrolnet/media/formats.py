"""Output formats and codec selection. Does not import PyAV, so that the CLI starts quickly."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .video import Video

QUALITY_NAMES = ("low", "medium", "high", "best")


class OutputFormat(NamedTuple):
    muxer: str
    codecs: tuple[str, ...]  # the first is the default
    audio_codec: str | None = None  # for audio that is not stored as PCM
    supports_pcm: bool = False
    supports_timecode: bool = False


class Codec(NamedTuple):
    encoder: str
    pixel_format: str
    alpha_pixel_format: str | None
    options: dict[str, str]
    quality_option: str | None = None
    quality_values: tuple[int, ...] = ()  # values of `quality_option`, in the order of QUALITY_NAMES
    has_b_frames: bool = False  # these codecs also require even dimensions


FORMATS = {
    **dict.fromkeys((".mp4", ".m4v"), OutputFormat("mp4", ("h264", "hevc"), "aac", supports_timecode=True)),
    ".mov": OutputFormat(
        "mov", ("h264", "hevc", "prores", "prores-4444"), "aac", supports_pcm=True, supports_timecode=True
    ),
    ".mkv": OutputFormat("matroska", ("h264", "hevc", "vp9", "ffv1"), "aac", supports_pcm=True, supports_timecode=True),
    ".webm": OutputFormat("webm", ("vp9",), "libopus"),
    ".gif": OutputFormat("gif", ("gif",)),
}
PNG_DIRECTORY = OutputFormat("", ("png",))
# `cpu-independent` makes the output deterministic with AVX-512. `stitchable` gives all segments the same header.
X264_OPTIONS = {"x264-params": "cpu-independent=1:stitchable=1"}
X265_OPTIONS = {"x265-params": "log-level=none:info=0:open-gop=0"}
PRORES_OPTIONS = {"vendor": "apl0"}  # some video editors reject any other vendor
CODECS = {
    "h264": Codec("libx264", "yuv420p", None, X264_OPTIONS, "crf", (24, 19, 14, 8), has_b_frames=True),
    "hevc": Codec("libx265", "yuv420p", None, X265_OPTIONS, "crf", (26, 20, 14, 8), has_b_frames=True),
    "vp9": Codec("libvpx-vp9", "yuv420p", None, {"b": "0", "cpu-used": "4", "row-mt": "1"}, "crf", (36, 26, 14, 6)),
    "prores": Codec("prores_aw", "yuv422p10le", None, PRORES_OPTIONS, "profile", (0, 1, 2, 3)),
    "prores-4444": Codec("prores_aw", "yuv444p10le", "yuva444p10le", PRORES_OPTIONS, "profile", (4, 4, 4, 5)),
    "ffv1": Codec("ffv1", "bgr0", "bgra", {"g": "1"}),
    "gif": Codec("gif", "pal8", None, {"global_palette": "0", "gifflags": "0"}),  # full frames, local palettes
    "png": Codec("png", "rgb24", "rgba", {"compression_level": "3", "pred": "up"}),
}
PRORES_PROFILES = {
    "Proxy": ("prores", "low"),
    "LT": ("prores", "medium"),
    "Standard": ("prores", "high"),
    "HQ": ("prores", "best"),
    "4444": ("prores-4444", "high"),
    "XQ": ("prores-4444", "best"),
}


@dataclass(frozen=True)
class Encoding:
    codec: str
    quality: str
    alpha: bool


def get_output_format(path: Path) -> OutputFormat:
    if path.is_dir() or not path.suffix:
        return PNG_DIRECTORY
    if path.suffix.lower() not in FORMATS:
        supported = ", ".join(FORMATS)
        raise ValueError(f"{path}: unknown extension {path.suffix}; use {supported}, or none for a PNG directory")
    return FORMATS[path.suffix.lower()]


def choose_encoding(
    path: str | Path,
    *,
    like: "Video | None" = None,
    codec: str | None = None,
    quality: str | None = None,
    alpha: bool = False,
) -> Encoding:
    """Infer an unspecified `codec` or `quality` from `path` and `like`. Set `alpha` if the frames have transparency."""
    choices = get_output_format(Path(path)).codecs
    if codec not in (None, *choices):
        raise ValueError(f"{path}: `codec` must be {' or '.join(choices)} for this format, got {codec}")
    if quality not in (None, *QUALITY_NAMES):
        raise ValueError(f"{path}: `quality` must be one of {', '.join(QUALITY_NAMES)}, got {quality}")
    source_codec, source_quality = PRORES_PROFILES.get((like and like.prores_profile) or "", (None, None))
    candidates = [codec] if codec else [name for name in (source_codec, *choices) if name in choices]
    codec = next((name for name in candidates if CODECS[name].alpha_pixel_format or not alpha), None)
    if codec is None:
        raise ValueError(
            f"{path}: the frames have transparency, which {candidates[0]} does not support; "
            "write a .mov (prores-4444), a .mkv (ffv1) or a PNG directory"
        )
    quality = quality or (source_quality if codec == source_codec else None) or "high"
    return Encoding(codec, quality, alpha or bool(CODECS[codec].alpha_pixel_format and like and like.has_alpha))
