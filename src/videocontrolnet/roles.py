"""Exported frames, whose PNG metadata stores their roles so that a later run can replay them.

Image editors discard PNG text chunks, so every file also lists its neighbors' roles: one unmodified file suffices.
"""

import io
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from .components.storage.atomic_write import open_atomic_directory
from .media.image_files import open_image
from .media.numbering import format_frame_name, is_frame_name

Roles = Mapping[int, tuple[str, int]]  # frame -> the engine's `Role`: (origin, pixel checksum)
ROLES_KEYWORD = "VideoControlNet roles"
ORIGINS = ("key", "repair", "given", "retouch")  # stored values
ROLES_RADIUS = 500  # neighbors listed on either side; bounds the metadata size for long videos


def encode_png_with_roles(image: np.ndarray, roles: Roles) -> bytes:
    metadata, buffer = PngInfo(), io.BytesIO()
    metadata.add_text(ROLES_KEYWORD, json.dumps([[number, *role] for number, role in roles.items()]), zip=True)
    Image.fromarray(image).save(buffer, "PNG", pnginfo=metadata, compress_level=1)
    return buffer.getvalue()


def write_exports(
    directory: Path, roles: Roles, load_image: Callable[[int], np.ndarray], *, inputs: Iterable[Path]
) -> None:
    """Write `load_image(number)` for every frame number in `roles`. Only previous exports are removed."""
    entries = sorted(roles.items())
    with open_atomic_directory(directory, inputs=inputs, is_outdated=is_frame_name, purpose="key frame") as staging:
        for index, (number, _) in enumerate(entries):
            neighbors = dict(entries[max(0, index - ROLES_RADIUS) : index + ROLES_RADIUS])
            (staging / format_frame_name(number)).write_bytes(encode_png_with_roles(load_image(number), neighbors))


def read_roles(paths: Iterable[Path]) -> Roles:
    """Return the role of every listed frame, by majority vote among the files."""
    votes: Counter[tuple[int, str, int]] = Counter()
    for path in paths:
        with open_image(path) as image:
            text = image.info.get(ROLES_KEYWORD, "[]")
        try:
            for number, origin, checksum in json.loads(text):
                votes[int(number), ORIGINS[ORIGINS.index(origin)], int(checksum)] += 1
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{path}: the '{ROLES_KEYWORD}' metadata is corrupt; save the image again") from error
    return {number: (origin, checksum) for (number, origin, checksum), _ in reversed(votes.most_common())}
