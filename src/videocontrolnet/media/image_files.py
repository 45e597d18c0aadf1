"""Listing, validating and decoding image files, with EXIF orientation and ICC profiles applied."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from ..components.ops.image_formats import IMAGE_SUFFIXES

MAX_FRAME_SIDE = 16384
MAX_FRAME_AREA = 8192 * 8192
SIZE_LIMIT_MESSAGE = f"the limit is {MAX_FRAME_SIDE} pixels per side and 8192×8192 pixels in area"


def check_frame_size(path: Path, width: int, height: int) -> None:
    if max(width, height) > MAX_FRAME_SIDE or width * height > MAX_FRAME_AREA:
        raise ValueError(f"{path}: {width}×{height} is too large; {SIZE_LIMIT_MESSAGE}")


def list_images(directory: Path) -> list[Path]:
    """Return the image paths in natural sort order (2 before 10)."""

    def get_sort_key(path: Path) -> tuple[list[int | str], str]:
        parts = re.split(r"(\d+)", path.stem.casefold())
        return [int(part) if part.isdecimal() else part for part in parts], path.name

    paths = [path for path in directory.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "."]
    if not paths:
        raise ValueError(f"{directory}: the directory contains no images (PNG, JPEG, WebP, BMP, TIFF, AVIF or TGA)")
    return sorted(paths, key=get_sort_key)


def is_single_image_file(path: Path) -> bool:
    if path.suffix.lower() not in IMAGE_SUFFIXES or path.is_dir():
        return False
    with open_image(path) as image:
        is_animated = getattr(image, "is_animated", False) and image.format != "MPO"  # JPEG with auxiliary images
    if is_animated and image.format != "PNG":
        raise ValueError(f"{path}: multi-frame {image.format} is not supported; convert it to MP4, GIF or PNG files")
    return not is_animated


def read_common_size(paths: list[Path]) -> tuple[int, int]:
    """Return the (width, height) of the images. Raise if their sizes differ or a file is truncated."""
    width, height = _read_verified_size(paths[0])
    for path in paths[1:]:
        if (size := _read_verified_size(path)) != (width, height):
            raise ValueError(f"{path}: size is {size[0]}×{size[1]}; expected {width}×{height} to match {paths[0].name}")
    return width, height


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path` lazily. Pillow errors, including those inside the block, become a ValueError naming it."""
    with path.open("rb") as file:
        if not file.peek(1):
            raise ValueError(f"{path}: empty file")
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file)  # MAX_FRAME_AREA is below Pillow's warning threshold
            check_frame_size(path, *image.size)
            yield image
        except Image.DecompressionBombError as error:
            raise ValueError(f"{path}: the image is too large; {SIZE_LIMIT_MESSAGE}") from error
        except UnidentifiedImageError as error:
            raise ValueError(f"{path}: unsupported image format; convert it to PNG or JPEG") from error
        except (OSError, SyntaxError) as error:
            raise ValueError(f"{path}: the image is corrupt or truncated ({error})") from error


def load_oriented_image(path: Path) -> Image.Image:
    with open_image(path) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Rescale 16-bit and float grayscale, which `Image.convert` would clip to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    max_value = 1 if image.mode == "F" else 65535
    return Image.fromarray((np.asarray(image) / max_value * 255).round().clip(0, 255).astype(np.uint8))


def read_srgb(path: Path) -> np.ndarray:
    """Return uint8 [H,W,3], or [H,W,4] if the image has transparency."""
    image = load_oriented_image(path)
    profile = image.info.get("icc_profile")
    image = _convert_to_8_bit(image)
    pixels = np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    if profile:
        source = image.convert("L") if image.mode in ("L", "LA") else image
        source = source if source.mode in ("L", "CMYK") else Image.fromarray(pixels[..., :3])
        with suppress(ImageCms.PyCMSError):  # image viewers also ignore an incompatible profile
            srgb = ImageCms.createProfile("sRGB")
            pixels[..., :3] = np.asarray(ImageCms.profileToProfile(source, io.BytesIO(profile), srgb, outputMode="RGB"))
    return pixels


def _read_verified_size(path: Path) -> tuple[int, int]:
    with open_image(path) as image:
        if image.format == "PNG":
            image.verify()  # checksums only
    with open_image(path) as image:
        width, height = image.size
        if image.format != "PNG":
            image.draft(None, (1, 1))  # decodes a JPEG at 1/8 scale
            image.load()
        if image.format == "TIFF":  # Pillow applies the TIFF orientation on load
            return image.size
        # PngImageFile.getexif would decode the entire image to search for trailing EXIF data.
        is_transposed = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (height, width) if is_transposed else (width, height)
