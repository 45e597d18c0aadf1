"""Classifying the images passed as `keyframes`: each has exactly one usage."""

import numbers
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from ..ops.filters import fill_push_pull
from ..ops.images import as_rgba, check_aspect_ratio, to_image, to_tensor
from ..ops.lazy_images import LazyImages

OPAQUE_ALPHA = 250  # of 255; overlapping brush strokes stop slightly short of full opacity
KEYFRAME_CACHE_SIZE = 8  # images
MAX_ALPHA_GAP = 4  # pixels; narrower transparency is a gap between strokes, or the border of a resized image

# A generated keyframe, a repaired B-frame, a user keyframe, and a B-frame that the user changed. Stored in exports.
Origin = Literal["key", "repair", "given", "retouch"]


class Role(NamedTuple):
    """An exported frame's origin in the run that produced it."""

    kind: Origin
    checksum: int  # of its pixels, to detect a retouch


class KeyframeUsage(Enum):
    LAYER = auto()  # composited over the output
    KEYFRAME = auto()  # resets the reference buffer, and is propagated in both directions
    REPLAYED_KEYFRAME = auto()  # replaces the painter's result for a keyframe of the earlier run
    REPLAYED_REPAIR = auto()  # an unchanged B-frame between unchanged keyframes, output as it is
    REPAIR_PATCH = auto()  # an unchanged B-frame beside a retouched keyframe; only its inpainted region is used
    RETOUCH = auto()  # a changed B-frame, output as it is; its change fades out toward the adjacent images


def compute_pixel_checksum(image: np.ndarray) -> int:
    return zlib.crc32(image.tobytes())


class UserKeyframes:
    """uint8 images at their original resolution, by frame index.

    With the `roles` of an earlier run, the engine repeats that run's decisions, which depend only on the source, and
    takes these images wherever it called the painter.
    """

    def __init__(self, keyframes: Mapping[int, Any], roles: Mapping[int, Role]) -> None:
        _check_keyframe_indices(keyframes, None)
        self._roles = roles = {index: Role(*role) for index, role in roles.items()}
        self._earlier_keyframes = sorted(index for index in roles if roles[index].kind in ("key", "given"))
        # Any mapping but a dict may load lazily from files, because all images of a long video would not fit in memory.
        cache_size = None if isinstance(keyframes, dict) else KEYFRAME_CACHE_SIZE
        load = lru_cache(cache_size)(lambda index: _normalize_keyframe(keyframes[index]))
        self.shapes, unchanged = {}, set()
        for index in sorted(keyframes):
            self.shapes[index] = load(index).shape
            if index in roles and roles[index].checksum == compute_pixel_checksum(load(index)):
                unchanged.add(index)
        self.opaque = LazyImages((index for index, shape in self.shapes.items() if shape[2] == 3), load)
        self.usages = {index: self._classify(index, unchanged) for index in self.shapes}
        self.layers = LazyImages(self.select_indices(KeyframeUsage.LAYER), load)
        self.references = LazyImages(self.select_indices(KeyframeUsage.KEYFRAME), load)

    def _classify(self, index: int, unchanged: set[int]) -> KeyframeUsage:
        if index not in self.opaque:
            return KeyframeUsage.LAYER
        before, after = self._find_adjacent_keyframes(index)
        kind = self._roles[index].kind if index in self._roles else None
        # If the previous keyframe is missing, this one must be propagated backward, so it cannot be replayed.
        if kind == "key" and (before is None or before in self.opaque):
            return KeyframeUsage.REPLAYED_KEYFRAME
        if kind in ("key", "given") or before not in self.opaque or after not in self.opaque:
            return KeyframeUsage.KEYFRAME
        if kind != "repair" or index not in unchanged:
            return KeyframeUsage.RETOUCH
        return KeyframeUsage.REPLAYED_REPAIR if {before, after} <= unchanged else KeyframeUsage.REPAIR_PATCH

    def _find_adjacent_keyframes(self, index: int) -> tuple[int | None, int | None]:
        """The earlier run's keyframes strictly before and after `index`."""
        indices = self._earlier_keyframes
        before, after = bisect_left(indices, index), bisect_right(indices, index)
        return indices[before - 1] if before else None, indices[after] if after < len(indices) else None

    def select_indices(self, *usages: KeyframeUsage) -> set[int]:
        return {index for index, usage in self.usages.items() if usage in usages}

    def is_keyframe(self, index: int) -> bool:
        return self.usages.get(index) in (KeyframeUsage.KEYFRAME, KeyframeUsage.REPLAYED_KEYFRAME)

    def starts_replayed_gop(self, index: int) -> bool:
        """Whether `index` was a keyframe of the earlier run, and the next one is replayed."""
        after = self._find_adjacent_keyframes(index)[1]
        is_replayed = after is not None and self.usages.get(after) is KeyframeUsage.REPLAYED_KEYFRAME
        return is_replayed and index in self._earlier_keyframes

    def has_next_keyframe(self, index: int) -> bool:
        """Whether the earlier run's next keyframe after `index` is among the images."""
        return self._find_adjacent_keyframes(index)[1] in self.opaque

    def predates_reference(self, index: int, reference_index: int) -> bool:
        """Whether frame `index` is replayed from a run in which `reference_index` was not a user keyframe."""
        was_reference = reference_index in self._roles and self._roles[reference_index].kind == "given"
        return self.usages.get(index) is KeyframeUsage.REPLAYED_KEYFRAME and not was_reference

    def overrides_output(self, index: int) -> bool:
        """Whether the image replaces the engine's result for this frame."""
        usage = self.usages.get(index)
        return usage in (KeyframeUsage.REPLAYED_KEYFRAME, KeyframeUsage.REPLAYED_REPAIR, KeyframeUsage.RETOUCH)

    def get_origin(self, index: int, *, is_keyframe: bool, is_repaired: bool = False) -> Origin | None:
        """The frame's origin in this run; None if it is only predicted."""
        usage = self.usages.get(index)
        if is_keyframe:
            return "given" if usage is KeyframeUsage.KEYFRAME else "key"
        if usage is KeyframeUsage.RETOUCH:
            return "retouch"
        return "repair" if is_repaired or usage in (KeyframeUsage.REPLAYED_REPAIR, KeyframeUsage.REPAIR_PATCH) else None

    def check_frame_count(self, frame_count: int) -> None:
        _check_keyframe_indices(self.shapes, frame_count)

    def check_frame_shape(self, frame_shape: tuple[int, ...]) -> None:
        for index, shape in self.shapes.items():
            check_aspect_ratio(np.broadcast_to(0, shape), frame_shape, f"Keyframe {index}")


def _check_keyframe_indices(indices: Iterable[int], frame_count: int | None) -> None:
    for index in indices:
        if not isinstance(index, numbers.Integral) or index < 0:
            raise ValueError(f"Keyframe indices must be non-negative integers, got {index!r}.")
        if frame_count is not None and index >= frame_count:
            raise ValueError(f"Keyframe index {index} is out of range: the video's frames are 0 to {frame_count - 1}.")


def is_layer(image: np.ndarray) -> bool:
    """Whether a uint8 [H,W,3 or 4] image has a transparent region wider than MAX_ALPHA_GAP."""
    if image.shape[2] == 3:
        return False
    is_transparent, kernel = image[..., 3] < OPAQUE_ALPHA, np.ones((MAX_ALPHA_GAP + 1,) * 2, np.uint8)
    eroded = cv2.erode(is_transparent.astype(np.uint8), kernel, borderType=cv2.BORDER_CONSTANT, borderValue=[0])
    return bool(eroded.any())


def _normalize_keyframe(image: Any) -> np.ndarray:
    """Return a layer as uint8 [H,W,4], and any other image as [H,W,3] with its transparent gaps filled."""
    rgba = as_rgba(image)
    if rgba[..., 3].min() == 255:
        return cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    return rgba if is_layer(rgba) else to_image(fill_push_pull(*to_tensor(rgba, "cpu").split([3, 1], dim=1)))
