"""The source video and its masks as a stream of validated frames at the processing resolution."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image

from ..ops.images import as_rgb, match_size, resize_image, scale_to_area
from ..ops.masks import MAX_LABEL, as_mask, find_max_label

DEFAULT_MAX_AREA = 960 * 540
AREA_TOLERANCE = 1.15  # a frame within this ratio of `max_area` is not resampled, since that would blur it twice
MAX_FEATHER = 16  # pixels


@dataclass(frozen=True, eq=False)
class Shot:
    number: int
    start: int  # the index of its first frame
    first_frame: np.ndarray  # as SourceFrame.image
    kept: dict[str, np.ndarray] = field(default_factory=dict)  # the painter's per-shot state, saved in checkpoints


class BackwardReference(NamedTuple):
    """A later user keyframe, warped onto a frame."""

    keyframe_index: int
    channels: np.ndarray  # uint8 [H,W,7]: a WarpedFrame


class KeyframeCorrespondence(NamedTuple):
    """The mapping from a frame to a user keyframe or layer at any distance in its shot."""

    keyframe_index: int
    field: np.ndarray  # float32 [1,3,h,w]: a FlowField at the flow resolution
    visibility: np.ndarray  # float32 [h,w]; unlike the field's, also 1 where a layer is known to be transparent
    illumination: np.ndarray  # float32 [2,3]: the gain and the offset relative to the keyframe


@dataclass(frozen=True, eq=False)
class SourceFrame:
    index: int
    image: np.ndarray  # uint8 [H,W,3] at the processing resolution
    full_shape: tuple[int, ...]  # at the source resolution
    shot: Shot
    edit_mask: np.ndarray | None = None  # uint8 at the source resolution, 255 where edited; None edits every pixel
    original: np.ndarray | None = None  # the frame at the source resolution, retained only with an `edit_mask`
    ends_shot: bool = False
    is_flash: bool = False
    is_idle: bool = False  # no frame of its shot has been edited yet, so there is nothing to propagate
    backward_reference: BackwardReference | None = None
    layer_mask: np.ndarray | None = None  # the user's mask, retained only if there are layers for it to clip
    correspondences: tuple[KeyframeCorrespondence, ...] = ()

    @property
    def is_edited(self) -> bool:
        return self.edit_mask is None or bool(self.edit_mask.any())

    def to_processing_size(self, image: np.ndarray) -> np.ndarray:
        return resize_image(image, self.image.shape)

    def to_output_size(self, image: np.ndarray) -> np.ndarray:
        """Resize a uint8 `image` to the source resolution, and blend it over `original` through `edit_mask`."""
        image = resize_image(image, self.full_shape)
        if self.edit_mask is None or self.original is None:
            return image
        opacity = self.edit_mask / np.float32(255)
        return cv2.blendLinear(image, self.original, opacity, 1 - opacity)


def compute_processing_shape(shape: tuple[int, ...], max_area: int) -> tuple[int, ...]:
    """Return the (height, width) at which frames of `shape` are generated and propagated."""
    return scale_to_area(shape, max_area) if shape[0] * shape[1] > AREA_TOLERANCE * max_area else shape[:2]


def is_single_image(value: Any) -> bool:
    """Distinguish one mask or condition from a sequence of them, such as an [F,H,W] array."""
    dimensions = getattr(value, "ndim", None)
    return isinstance(value, PIL.Image.Image) or dimensions == 2 or (dimensions == 3 and value.shape[2] <= 4)


def align_to_frame_numbers(video: Any, images: Any, *, are_masks: bool = False) -> Any:
    """Index `images` that were read from numbered files by the frames of an open `video`. Others pass unchanged."""
    images = images.as_masks() if are_masks and hasattr(images, "as_masks") else images
    is_numbered = hasattr(images, "align_to_frame_numbers") and hasattr(video, "numbers")
    return images.align_to_frame_numbers(video) if is_numbered else images


def check_image_count(images: Any, video: Any, name: str) -> None:
    """Raise unless there is one image, or one per frame. Iterators have no length, and pass."""
    if isinstance(images, str | os.PathLike):
        raise ValueError(f"The {name} must be images, got the path {str(images)!r}.")
    are_sized = isinstance(images, Sized) and isinstance(video, Sized)
    if are_sized and not is_single_image(images) and len(images) not in (1, len(video)):
        raise ValueError(f"The video has {len(video)} frames but there are {len(images)} {name}.")


def iterate_per_frame(images: Any, name: str) -> Iterator[Any]:
    """Repeat a single image, or iterate over a sequence and raise if it is read past its end."""
    if is_single_image(images):
        yield from itertools.repeat(images)
    if isinstance(images, Sized) and len(images) == 1:
        yield from itertools.repeat(next(iter(images)))  # type: ignore[call-overload]
    count = 0
    for image in images:
        count += 1
        yield image
    raise ValueError(f"The video has more frames than the {count} {name} given.")


def check_video(video: Any) -> None:
    if isinstance(video, str | os.PathLike):
        raise ValueError(
            f"`video` takes frames, not a path. Read them with PyAV or videocontrolnet.open_video({str(video)!r})."
        )
    if not isinstance(video, Iterable) or getattr(video, "ndim", 4) != 4:
        raise ValueError("`video` must be an iterable of images, an [F,H,W,3] array or an [F,3,H,W] tensor.")


def read_frames(video: Iterable[Any], mask: Any, *, feather: int, max_area: int) -> Iterator[SourceFrame]:
    """Yield the frames as a single shot. `feather` is the radius of the blur of the mask's edge, in pixels."""
    masks, shot, shape, is_mask_empty = _iterate_masks(mask), None, None, mask is not None
    previous_mask, edit_mask = None, None
    for index, original in enumerate(map(as_rgb, video)):
        shape = shape or original.shape
        if original.shape != shape:
            height, width, _ = original.shape
            raise ValueError(f"Frame {index} is {width}×{height}, but the first frame is {shape[1]}×{shape[0]}.")
        image = resize_image(original, compute_processing_shape(shape, max_area))
        shot = shot or Shot(0, 0, image)
        if mask is not None:
            frame_mask = match_size(next(masks), shape, f"The mask of frame {index}")
            if previous_mask is None or not np.array_equal(frame_mask, previous_mask):  # equal masks use one array
                previous_mask = frame_mask.copy()
                edit_mask = cv2.GaussianBlur(frame_mask, (2 * feather + 1,) * 2, feather / 2.5)
                is_mask_empty = is_mask_empty and not frame_mask.any()
        yield SourceFrame(index, image, shape, shot, edit_mask, original)
    if shot is None:
        raise ValueError("The video has no frames.")
    check_image_count(mask, range(index + 1), "masks")
    if is_mask_empty:
        warnings.warn("The mask is empty, so nothing was edited; draw the region to edit in white.", stacklevel=1)


def _iterate_masks(mask: Any) -> Iterator[np.ndarray]:
    if is_single_image(mask):
        yield from itertools.repeat(as_mask(mask))
    max_label = find_max_label(mask) if isinstance(mask, Sequence) or hasattr(mask, "ndim") else None
    for index, image in enumerate(iterate_per_frame(mask, "masks")):
        # An iterator cannot be scanned. Its PIL images come from files, and its arrays may be binary or a fade.
        default = MAX_LABEL if isinstance(image, PIL.Image.Image) else 1
        yield as_mask(image, f"The mask of frame {index}", max_label=default if max_label is None else max_label)
