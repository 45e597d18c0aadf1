"""Frame numbers in image sequences. A file's frame number is the last integer in its name."""

import re
from itertools import pairwise
from pathlib import Path

from .image_files import list_images

MAX_REPORTED_GAPS = 3
COPY_SUFFIX_PATTERN = re.compile(r"(?<![a-z\d])(\d+)( \(\d+\)| copy \d+|[-_ .]?v\d+)$", re.IGNORECASE)


def format_frame_name(number: int) -> str:
    return f"{number:05}.png"


def format_frame_range(numbers: range) -> str:
    if len(numbers) == 1:
        return f"frame {numbers[0]}"
    return f"frames {numbers[0]} to {numbers[-1]}" + f" in steps of {numbers.step}" * (numbers.step > 1)


def is_frame_name(path: Path) -> bool:
    return bool(re.fullmatch(r"\d{5,}\.png", path.name))


def parse_frame_number(path: Path) -> int | None:
    numbers = re.findall(r"\d+", path.stem)
    return int(numbers[-1]) if numbers else None


def list_numbered_images(directory: Path) -> dict[int, Path]:
    """Return the image paths by frame number, in ascending order."""
    paths: dict[int, Path] = {}
    for path in list_images(directory):
        number = parse_frame_number(path)
        if number is None:
            raise ValueError(f"{path}: the file name has no frame number; move the file, or rename it (e.g. 12.png)")
        if number in paths:
            raise ValueError(
                f"{directory}: {paths[number].name} and {path.name} both have frame number {number} "
                "(the last number in the file name); move or rename one"
            )
        paths[number] = path
    return dict(sorted(paths.items()))


def check_no_copy_suffix(path: Path) -> None:
    """Reject names such as "12 (1).png" and "12_v2.png", whose last number is not the frame number."""
    if (match := COPY_SUFFIX_PATTERN.search(path.stem)) and int(match[1]) != parse_frame_number(path):
        raise ValueError(
            f"{path}: ambiguous frame number, {int(match[1])} or {parse_frame_number(path)}; "
            "rename the file so that it ends with its frame number"
        )


def list_sequence(directory: Path) -> tuple[list[Path], range]:
    """Return the sorted image paths and their frame numbers, which must have a constant step."""
    images = list_images(directory)
    if all(parse_frame_number(path) is None for path in images):
        return images, range(len(images))
    paths = list_numbered_images(directory)
    step = min((later - earlier for earlier, later in pairwise(paths)), default=1)
    gaps = [range(earlier + 1, later) for earlier, later in pairwise(paths) if later - earlier > step]
    if gaps:
        missing = ", ".join(map(format_frame_range, gaps[:MAX_REPORTED_GAPS]))
        missing += " and more" * (len(gaps) > MAX_REPORTED_GAPS)
        raise ValueError(f"{directory}: the sequence is missing {missing}; add the images, or renumber the files")
    return list(paths.values()), range(min(paths), max(paths) + 1, step)
