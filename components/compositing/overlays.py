"""Warping user images at the source resolution: a keyframe's fine detail, a retouch or a layer.

The source may have many times the area of the processing resolution. So each image is warped once, directly from the
user's, as uint8 where possible, and only the low-resolution flow and weights are floats.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product

import cv2
import numpy as np
import torch

from ..flow.field import FLOW_DISCONTINUITY_THRESHOLD, FlowField
from ..footage.source_frames import KeyframeCorrespondence, SourceFrame
from ..ops.images import FULL_FRAME, Window, compute_bounding_window, resize_image
from ..propagation.fusion import estimate_style_difference
from .tracker import to_channels_last

DETAIL_SIGMA = 2.0  # pixels at the processing resolution; lower frequencies, such as a cross-fade, are the engine's
# The high-frequency difference of two images relative to their total energy, which is 1 for unrelated images.
SAME_TEXTURE_RATIO, DIFFERENT_TEXTURE_RATIO = 0.5, 0.8
TEXTURE_ENERGY_FLOOR = 6.0  # squared 8-bit levels; regularizes that ratio in flat regions
DETAIL_LANCZOS_LOBES = 16  # with 4, a half-pixel shift visibly blurs film grain and pencil texture
LAYER_KERNEL_RADIUS = 4  # pixels by which interpolation dilates a layer


class OverlayRenderer:
    """Warps `images`, uint8 [H,W,3] keyframes or [H,W,4] layers by frame index, onto other frames."""

    def __init__(self, images: Mapping[int, np.ndarray]) -> None:
        self._images, self._get_texture = images, lru_cache(maxsize=2)(self._prepare_texture)

    def _prepare_texture(self, index: int, shape: tuple[int, ...]) -> np.ndarray:
        image = self._images[index]
        if image.shape[2] == 4:  # premultiplied, or the color of transparent pixels would tint the edges
            image = image / np.float32(255)
            image[..., :3] *= image[..., 3:]
            return resize_image(image, shape)
        return _oversample_image(resize_image(image, shape))

    def _select_correspondences(self, frame: SourceFrame) -> list[KeyframeCorrespondence]:
        return [match for match in frame.correspondences if match.keyframe_index in self._images]

    def restore_detail(self, frame: SourceFrame, image: np.ndarray, *, has_generated_pixels: bool) -> np.ndarray:
        """Add the keyframes' full-resolution detail to the engine's `image`, wherever that was predicted from them."""
        matches, shape = self._select_correspondences(frame), frame.full_shape
        if not matches or frame.index in self._images:
            return image
        fields = [_resize_correspondence(match, frame) for match in matches]
        visibility = np.max([field[..., 2] for field in fields], axis=0)
        if not visibility.any():
            return image
        first, *others = (
            _apply_illumination(
                warp_image(self._get_texture(match.keyframe_index, shape), field[..., :2], density=2), match
            )
            for match, field in zip(matches, fields, strict=True)
        )
        detailed = _lerp_images(first, others[0], _compute_keyframe_weights(frame, matches)[1]) if others else first
        predicted, downsampled = image.astype(np.float32), frame.to_processing_size(detailed).astype(np.float32)
        weight = visibility * _compare_textures(predicted, downsampled) if has_generated_pixels else visibility
        correction = _resize_linear(_remove_detail(predicted - downsampled).round().astype(np.int16), shape)
        return _lerp_images(resize_image(image, shape), cv2.add(detailed, correction, dtype=cv2.CV_8U), weight)

    def render_layers(self, frame: SourceFrame) -> tuple[np.ndarray, Window] | None:
        """Return the layers warped onto `frame`, as premultiplied float32 [h,w,4] in [0, 1], and their window."""
        matches, shape = self._select_correspondences(frame), frame.full_shape
        if not matches:
            return None
        fields = [_resize_correspondence(match, frame) for match in matches]
        textures = [self._get_texture(match.keyframe_index, shape) for match in matches]
        footprints = [
            (warp_image(frame.to_processing_size(texture[..., 3]), field[..., :2]) > 0) * field[..., 2]
            for texture, field in zip(textures, fields, strict=True)
        ]
        footprint = _resize_linear(np.max(footprints, axis=0), shape) > 0
        if not footprint.any():
            return None
        window, total = compute_bounding_window(footprint, LAYER_KERNEL_RADIUS), np.float32(0)
        weights = _compute_keyframe_weights(frame, matches)
        for match, texture, field, weight in zip(matches, textures, fields, weights, strict=True):
            layer, (gain, offset) = warp_image(texture, field[..., :2], window), match.illumination
            alpha = layer[..., 3:].clip(0, 1)
            color = (layer[..., :3] * gain + alpha * offset).clip(0, alpha)
            total = total + np.dstack([color, alpha]) * _resize_linear(weight * field[..., 2], shape)[window][..., None]
        return np.asarray(total), window


def warp_retouch(frame: SourceFrame, difference: np.ndarray, correspondence: KeyframeCorrespondence) -> np.ndarray:
    """Warp a signed `difference` [H,W,3] onto `frame`, as float32. Occluded pixels get only its low frequencies."""
    field = _resize_correspondence(correspondence, frame)
    warped = warp_image(difference, field[..., :2]).astype(np.float32)
    downsampled, visibility = (
        torch.from_numpy(maps).permute(2, 0, 1)[None] for maps in (frame.to_processing_size(warped), field[..., 2:])
    )
    tint = estimate_style_difference(downsampled, visibility)
    return _lerp_images(_resize_linear(to_channels_last(tint), warped.shape), warped, field[..., 2])


def _resize_correspondence(correspondence: KeyframeCorrespondence, frame: SourceFrame) -> np.ndarray:
    """Float32 [H,W,3] at the processing resolution: the flow and the visibility."""
    field = FlowField(*torch.from_numpy(correspondence.field).split([2, 1], dim=1)).resize(frame.image.shape[:2])
    return to_channels_last(torch.cat(field, dim=1))


def warp_image(image: np.ndarray, flow: np.ndarray, window: Window = FULL_FRAME, density: int = 1) -> np.ndarray:
    """Warp `image` [H,W,C], oversampled by `density`, into `window`. The float32 `flow` [h,w,2] may be coarser."""
    (height, width), (rows, columns) = image.shape[:2], window
    shape = height // density, width // density
    x = _upsample_flow_channel(flow[..., 0], shape, window) * np.float32(width / flow.shape[1])
    y = _upsample_flow_channel(flow[..., 1], shape, window) * np.float32(height / flow.shape[0])
    x += np.arange(0, width, density, dtype=np.float32)[columns]
    y += np.arange(0, height, density, dtype=np.float32)[rows, None]
    interpolation = cv2.INTER_LANCZOS4 if density == 1 else cv2.INTER_CUBIC
    return cv2.remap(image, x, y, interpolation, borderMode=cv2.BORDER_REPLICATE)


def _upsample_flow_channel(flow: np.ndarray, shape: tuple[int, ...], window: Window) -> np.ndarray:
    """Bilinear, but nearest across a discontinuity, where interpolation would draw a seam along the moving object."""
    linear, nearest = (
        cv2.resize(flow, shape[::-1], interpolation=mode)[window]
        for mode in (cv2.INTER_LINEAR, cv2.INTER_NEAREST_EXACT)
    )
    np.copyto(linear, nearest, where=cv2.absdiff(linear, nearest) > FLOW_DISCONTINUITY_THRESHOLD)
    return linear


def _oversample_image(image: np.ndarray) -> np.ndarray:
    """[2H,2W,C], with the original pixels at the even coordinates."""
    distances = np.arange(2 * DETAIL_LANCZOS_LOBES) - DETAIL_LANCZOS_LOBES + 0.5
    taps = np.sinc(distances) * np.sinc(distances / DETAIL_LANCZOS_LOBES)
    phases = (np.ones(1), 0), (taps / taps.sum(), DETAIL_LANCZOS_LOBES - 1)
    result = np.empty((2 * image.shape[0], 2 * image.shape[1], image.shape[2]), image.dtype)
    for (top, (y_taps, y_anchor)), (left, (x_taps, x_anchor)) in product(enumerate(phases), repeat=2):
        result[top::2, left::2] = cv2.sepFilter2D(image, -1, x_taps, y_taps, anchor=(x_anchor, y_anchor))
    return result


def _compute_keyframe_weights(frame: SourceFrame, matches: Sequence[KeyframeCorrespondence]) -> list[np.ndarray]:
    """Normalized [H,W] weights at the processing resolution: visibility over temporal distance."""
    weights = [(match.visibility + 1e-4) / max(1, abs(int(match.keyframe_index) - frame.index)) for match in matches]
    return [_resize_linear(weight / sum(weights), frame.image.shape) for weight in weights]


def _compare_textures(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[H,W]: 1 where two float32 images have the same high frequencies, and 0 where those are unrelated."""
    first, second = first - _remove_detail(first), second - _remove_detail(second)
    difference, energy = (_remove_detail(maps.mean(axis=2)) for maps in ((first - second) ** 2, first**2 + second**2))
    ratio = difference / (energy + TEXTURE_ENERGY_FLOOR)
    return ((DIFFERENT_TEXTURE_RATIO - ratio) / (DIFFERENT_TEXTURE_RATIO - SAME_TEXTURE_RATIO)).clip(0, 1)


def _apply_illumination(image: np.ndarray, correspondence: KeyframeCorrespondence) -> np.ndarray:
    gain, offset = correspondence.illumination
    return cv2.transform(image, np.column_stack([np.diag(gain), 255 * offset]))


def _remove_detail(maps: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(maps, (0, 0), DETAIL_SIGMA)


def _resize_linear(maps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(maps, shape[1::-1], interpolation=cv2.INTER_LINEAR)


def _lerp_images(first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> np.ndarray:
    weight = _resize_linear(weight, first.shape)
    return cv2.blendLinear(first, second, 1 - weight, weight)
