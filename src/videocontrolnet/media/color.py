"""Conversion between video color spaces and 8-bit sRGB, including HDR tone mapping and alpha."""

import math
import threading
from functools import cache, partial

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter

# FFmpeg's default flags darken the image by 1 or 2 levels and make chroma edges blocky.
SCALER_FLAGS = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
UNSPECIFIED_COLORSPACE = 2
STRIP_HEIGHT = 16
HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
REFERENCE_WHITE_NITS = 203  # BT.2408
TONE_MAP_KNEE = 0.6  # linear values above this fraction of reference white are compressed
WIDE_GAMUT_TO_SRGB: dict[int, list[list[float]]] = {
    ColorPrimaries.BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    ColorPrimaries.SMPTE432: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.scaler = VideoReformatter()  # slow to initialize, and not thread-safe


_thread_state = _ThreadState()


def convert_to_srgb(frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
    """Return uint8 [height,width,3], or [height,width,4] if the pixel format has an alpha channel."""
    has_alpha = has_alpha_channel(frame)
    is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) >= 720
    is_untagged_yuv = frame.colorspace == UNSPECIFIED_COLORSPACE and not frame.format.is_rgb
    colorspace = Colorspace.ITU709 if is_untagged_yuv and is_hd else None

    def convert_frame(pixel_format: str) -> np.ndarray:
        return _thread_state.scaler.reformat(
            frame, width, height, pixel_format, src_colorspace=colorspace, interpolation=SCALER_FLAGS
        ).to_ndarray()

    if frame.color_trc not in HDR_TRANSFERS and frame.color_primaries not in WIDE_GAMUT_TO_SRGB:
        return convert_frame("rgba" if has_alpha else "rgb24")

    # Strips fit in the CPU cache, which is several times faster on a 4K frame.
    strips = np.array_split(convert_frame("rgb48le"), math.ceil(height / STRIP_HEIGHT))
    rgb = np.concatenate([_apply_tone_mapping(strip, frame.color_trc, frame.color_primaries) for strip in strips])
    return np.dstack([rgb, convert_frame("rgba")[..., 3]]) if has_alpha else rgb


def convert_from_srgb(frame: av.VideoFrame, pixel_format: str) -> av.VideoFrame:
    """Convert an RGB frame to `pixel_format`. YUV is limited-range BT.709, which all players support."""
    reformat_frame = partial(_thread_state.scaler.reformat, frame, format=pixel_format)
    if not pixel_format.startswith("yuv"):
        return reformat_frame()
    frame = reformat_frame(
        dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG, interpolation=SCALER_FLAGS
    )
    frame.color_primaries, frame.color_trc = ColorPrimaries.BT709, ColorTrc.BT709  # ProRes tags every frame
    return frame


def has_alpha_channel(frame: av.VideoFrame) -> bool:
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def restore_alpha(image: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Invert `composite_over_black`: unpremultiply the uint8 [H,W,3] `image` and append the alpha of `source`."""
    if image.shape[2] != 3 or source.shape[2] != 4:
        return image
    alpha = cv2.resize(np.ascontiguousarray(source[..., 3]), image.shape[1::-1])
    return np.dstack([cv2.divide(image, cv2.merge([alpha] * 3), scale=255), alpha])


def composite_over_black(image: np.ndarray) -> np.ndarray:
    """Convert uint8 [H,W,3 or 4] to contiguous [H,W,3] without revealing the colors of transparent pixels."""
    if image.shape[2] == 4:
        image = (image[..., :3].astype(np.uint16) * image[..., 3:] + 127) // 255
    return np.ascontiguousarray(image, np.uint8)


def _apply_tone_mapping(codes: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert uint16 [H,W,3] `codes` with the given `transfer` function and `primaries` to uint8 sRGB."""
    linear, gain = _build_linearization_lut(transfer).take(codes), np.ones(codes.shape[:2], np.float32)
    if transfer == ColorTrc.ARIB_STD_B67:  # HLG is scene-referred; apply the OOTF of a 1000-nit display
        gain = cv2.transform(linear, np.array([[0.2627, 0.6780, 0.0593]])) ** 0.2 * (1000 / REFERENCE_WHITE_NITS)
    if primaries in WIDE_GAMUT_TO_SRGB:
        linear = cv2.transform(linear, np.array(WIDE_GAMUT_TO_SRGB[primaries]))
    if transfer in HDR_TRANSFERS:
        gain *= _compute_rolloff_gain(gain * np.maximum(np.maximum(linear[..., 0], linear[..., 1]), linear[..., 2]))
    levels: np.ndarray = cv2.multiply(linear, cv2.merge([gain] * 3), scale=65535, dtype=cv2.CV_16U)  # saturates
    return _build_srgb_lut().take(levels)


@cache
def _build_linearization_lut(transfer: int) -> np.ndarray:
    """Map 16-bit code values to linear values (BT.2100 tables 4 and 5, or sRGB)."""
    code = np.linspace(0, 1, 65536)
    if transfer == ColorTrc.SMPTE2084:
        power = code ** (32 / 2523)
        nits = 10000 * (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
        linear = nits / REFERENCE_WHITE_NITS
    elif transfer == ColorTrc.ARIB_STD_B67:
        linear = np.where(code <= 0.5, code**2 / 3, (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        linear = np.where(code <= 0.04045, code / 12.92, ((code + 0.055) / 1.055) ** 2.4)
    return linear.astype(np.float32)


def _compute_rolloff_gain(max_channel: np.ndarray) -> np.ndarray:
    """Return the gain that compresses `max_channel` smoothly toward 1. One gain for all channels preserves hue."""
    max_channel = np.maximum(max_channel, TONE_MAP_KNEE)
    excess = (max_channel - TONE_MAP_KNEE) / (1 - TONE_MAP_KNEE)
    return (TONE_MAP_KNEE + (1 - TONE_MAP_KNEE) * excess / (1 + excess)) / max_channel


@cache
def _build_srgb_lut() -> np.ndarray:
    """Map 16-bit linear values to 8-bit sRGB."""
    linear = np.linspace(0, 1, 65536)
    code = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return (code * 255 + 0.5).astype(np.uint8)
