"""Reading the images that control an edit: keyframes, masks and conditions."""

from pathlib import Path

import numpy as np

from .components.ops.lazy_images import LazyImages
from .media.color import composite_over_black
from .media.frame_sequence import FrameSequence, read_mask_file
from .media.image_files import is_single_image_file, read_srgb
from .media.input_registry import INPUT_REGISTRY
from .media.numbering import check_no_copy_suffix, list_numbered_images
from .media.video import Video
from .reading import open_video
from .roles import Roles, read_roles


class Keyframes(dict[int, np.ndarray]):
    """Images by frame index, with the `roles` of those that a previous run exported."""

    roles: Roles


class NumberedKeyframes(Keyframes):
    """Images by the frame number in their file names. `propagate` aligns them to the video's frame numbers."""

    def __init__(self, directory: Path) -> None:
        paths = _list_keyframe_paths(directory)
        super().__init__({number: _read_keyframe(path) for number, path in paths.items()})
        self._directory, self._paths, self.roles = directory, paths, read_roles(paths.values())
        INPUT_REGISTRY.register_loaded(self, directory)

    def align_to_frame_numbers(self, video: Video) -> Keyframes:
        aligned = Keyframes({_get_index(video, number, self._paths.get(number)): self[number] for number in self})
        aligned.roles = _align_roles(self.roles, video)
        return INPUT_REGISTRY.register_loaded(aligned, self._directory)


class KeyframeFiles(LazyImages):
    """The lazily loaded equivalent of `read_keyframes(directory, video)`."""

    def __init__(self, directory: Path, video: Video) -> None:
        paths = {_get_index(video, number, path): path for number, path in _list_keyframe_paths(directory).items()}
        super().__init__(paths, lambda index: _read_keyframe(paths[index]))
        self.roles = _align_roles(read_roles(paths.values()), video)


def read_picture(path: str | Path) -> np.ndarray:
    """Return uint8 sRGB [H,W,3], with the EXIF orientation applied and transparency composited over black."""
    return INPUT_REGISTRY.register_loaded(composite_over_black(read_srgb(Path(path))), Path(path))


def read_keyframes(folder: str | Path, video: Video | None = None) -> dict[int, np.ndarray]:
    """Return the images in the directory `folder` by frame number or, if `video` is given, by frame index.

    The images are uint8 [H,W,3], or [H,W,4] if any pixel is not opaque.
    """
    keyframes = NumberedKeyframes(Path(folder))
    return keyframes if video is None else keyframes.align_to_frame_numbers(video)


def read_mask(path: str | Path) -> np.ndarray:
    """Return uint8 [H,W]: 255 for edited pixels, 0 for preserved pixels, and intermediate values on soft edges."""
    return INPUT_REGISTRY.register_loaded(read_mask_file(Path(path)), Path(path))


def read_masks(path: str | Path, video: Video | None = None) -> np.ndarray | FrameSequence:
    """Read one mask for all frames from an image, or one mask per frame from a directory or a video.

    If `video` is given, the masks are aligned to its frames and must not all be empty.
    """
    masks = read_mask(path) if is_single_image_file(Path(path)) else open_video(path).as_masks()
    if video is None:
        return masks
    masks = masks.align_to_frame_numbers(video) if isinstance(masks, FrameSequence) else masks
    if not any(mask.any() for mask in (masks if isinstance(masks, FrameSequence) else [masks])):
        raise ValueError(f"{path}: the mask is empty; draw the region to edit in white")
    return masks


def read_conditions(path: str | Path, video: Video) -> FrameSequence:
    """Read one uint8 [H,W,3] image per frame of `video` from an image, a directory or another video."""
    return open_video(path).align_to_frame_numbers(video)


def _list_keyframe_paths(directory: Path) -> dict[int, Path]:
    if directory.is_file():
        raise NotADirectoryError(f"{directory}: not a directory; expected a directory of keyframes such as 0.png")
    paths = list_numbered_images(directory)
    for path in paths.values():
        check_no_copy_suffix(path)
    return paths


def _get_index(video: Video, number: int, path: Path | None) -> int:
    return video.get_index(number, f"{path}: this keyframe" if path else "A keyframe")


def _align_roles(roles: Roles, video: Video) -> Roles:
    return {video.numbers.index(number): role for number, role in roles.items() if number in video.numbers}


def _read_keyframe(path: Path) -> np.ndarray:
    image = read_srgb(path)
    return image if (image[..., 3:] < 255).any() else np.ascontiguousarray(image[..., :3])
