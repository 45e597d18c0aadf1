"""Features of an input video that an output does not preserve."""

from pathlib import Path

from .audio import get_lossy_layout
from .formats import Encoding, choose_encoding, get_output_format
from .muxing import GIF_TIME_BASE
from .video import Video


def describe_dropped_features(path: str | Path, *, like: Video, encoding: Encoding | None = None) -> str | None:
    """Return a single-line warning that lists the features of `like` that the output lacks, or None."""
    output_format, encoding = get_output_format(Path(path)), encoding or choose_encoding(path, like=like)
    metadata, has_audio = like.source.metadata, bool(output_format.audio_codec)
    tracks, bit_depth = metadata.audio_tracks.values(), metadata.bit_depth
    lossy_tracks = [track for track in tracks if has_audio and not (track.is_lossless and output_format.supports_pcm)]
    multichannel_counts = [track.channel_count for track in lossy_tracks if track.channel_count > 2]
    dropped_track_count = metadata.unreadable_audio_track_count + (0 if has_audio else len(tracks))
    features = {
        "HDR (tone mapped to SDR)": metadata.is_hdr,
        f"{bit_depth}-bit precision (processed in 8 bits)": bit_depth > 8 and not metadata.is_hdr,
        "wide-gamut color": metadata.is_wide_gamut and not metadata.is_hdr,
        "interlacing (deinterlaced to one frame per field pair)": metadata.is_interlaced,
        "transparency (composited over black)": not encoding.alpha and like.has_alpha,
        _format_count(dropped_track_count, "audio track"): dropped_track_count,
        "audio channels (downmixed to stereo)": "stereo" in map(get_lossy_layout, multichannel_counts),
        "lossless audio (compressed with a lossy codec)": any(track.is_lossless for track in lossy_tracks),
        _format_count(metadata.extra_video_track_count, "additional video track"): metadata.extra_video_track_count,
        "subtitles": metadata.has_subtitles,
        "chapters": metadata.has_chapters,
        "timecode": like.timecode and not output_format.supports_timecode,
        "variable frame rate": encoding.codec == "png" and len(like.frame_durations) > 1,
        "frame rate above 50 fps": encoding.codec == "gif" and min(like.frame_durations) < 2 * GIF_TIME_BASE,
    }
    dropped = ", ".join(name for name, is_dropped in features.items() if is_dropped)
    return f"{path} will not have the input's {dropped}." if dropped else None


def _format_count(count: int, noun: str) -> str:
    return noun if count == 1 else f"{count} {noun}s"
