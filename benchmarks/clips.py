"""Reading real clips and writing contact sheets."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from videocontrolnet.components.ops.images import resize_image, scale_to_area
from videocontrolnet.components.storage.atomic_write import write_file
from videocontrolnet.reading import open_video


def add_clips_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clips", type=Path, default=Path("../shared/clips"), help="a directory of .mp4 files")


def list_clips(directory: Path) -> list[Path]:
    if not (paths := sorted(directory.glob("*.mp4"))):
        raise SystemExit(f"The --clips directory {directory} contains no .mp4 files.")
    return paths


def load_clips(directory: Path, *, area: int) -> dict[str, np.ndarray]:
    """Return uint8 [F,H,W,3] clips by name, scaled to about `area` pixels per frame at their aspect ratio."""
    return {
        path.stem: np.stack([resize_image(frame, scale_to_area(frame.shape, area)) for frame in open_video(path)])
        for path in list_clips(directory)
    }


def read_clip(path: Path, frame_count: int, width: int) -> np.ndarray:
    frames = list(itertools.islice(open_video(path), frame_count))
    size = width, round(frames[0].shape[0] * width / frames[0].shape[1] / 4) * 4
    return np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames])


def read_stylized_pair(directory: Path, name: str) -> list[np.ndarray]:
    """A clip, and the same clip stylized frame by frame with a style transfer network."""
    return [read_clip(parent / f"{name}.mp4", 31, 432) for parent in (directory, directory / "painted")]


def read_clip_masks(directory: Path, clip: np.ndarray) -> np.ndarray:
    """Return uint8 [F,H,W] masks with the length and resolution of `clip`."""
    paths = sorted(directory.glob("*.png"))[: len(clip)]
    return np.stack([cv2.resize(np.asarray(Image.open(path).convert("L")), clip.shape[2:0:-1]) for path in paths])


def write_contact_sheet(path: Path, videos: Sequence[Sequence[np.ndarray] | np.ndarray]) -> None:
    """Write a PNG with one row of five evenly spaced frames per video."""
    rows = [np.hstack([video[index] for index in np.linspace(0, len(video) - 1, 5).astype(int)]) for video in videos]
    max_width = max(row.shape[1] for row in rows)
    image = np.vstack([np.pad(row, ((0, 0), (0, max_width - row.shape[1]), (0, 0))) for row in rows])
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, cv2.imencode(".png", image[..., ::-1])[1].tobytes())
