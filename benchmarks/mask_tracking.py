"""Measure the intersection over union of tracked masks and ground truth, on DAVIS clips and synthetic scenes.

python -m benchmarks.mask_tracking CLIPS [--sheets DIRECTORY]
python -m benchmarks.mask_tracking CLIPS --sam click --only camel --frames 6

CLIPS is a directory that contains NAME.mp4 and masks/NAME/00000.png, 00001.png and so on.
"""

import argparse
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from videocontrolnet.media.synthetic_video import Layer, make_linear_path, render_layers
from videocontrolnet.pictures import read_masks
from videocontrolnet.reading import open_video
from videocontrolnet.segmenting import segment
from videocontrolnet.tracking import track_mask

from .clips import write_contact_sheet
from .paired_clips import make_texture

SYNTHETIC_CLIPS = ("generated-0", "generated-1", "generated-2")
CLIP_NAMES = ("blackswan", "camel", "car-roundabout", "bmx-trees", "dance-twirl", *SYNTHETIC_CLIPS)
OVERLAY_COLOR = np.array([127, 0, 127], np.uint8)
Images = Sequence[np.ndarray]


def make_moving_object(frame_count: int, *, size: tuple[int, int] = (320, 192), seed: int = 0) -> tuple[Images, Images]:
    """Return frames and ground truth masks of a cross that oscillates over a panning background of similar texture."""
    rng, (width, height) = np.random.default_rng(seed), size
    alpha = np.zeros((height, width), np.float32)
    for angle in rng.uniform(0, 180) + np.array([0, 70]):
        cv2.ellipse(alpha, (width // 2, height // 2), (height // 4, height // 9), angle, 0, 360, 1.0, -1)
    path = np.sin(np.arange(frame_count)[:, None] * np.array([0.05, 0.08])) * (0.25 * width, 0.15 * height)
    background = Layer(make_texture(rng, *size), np.ones_like(alpha), make_linear_path(frame_count, (-1.3, 0.4)))
    video = render_layers([background, Layer(make_texture(rng, *size), alpha, path)], *size)
    mattes = render_layers([Layer(np.ones((height, width, 3), np.float32), alpha, path)], *size)
    return list(video), [(matte[..., 0] > 127) * np.uint8(255) for matte in mattes]


def compute_iou(mask: np.ndarray, expected_mask: np.ndarray) -> float:
    union_area = np.count_nonzero(mask | expected_mask)
    return np.count_nonzero(mask & expected_mask) / union_area if union_area else 1.0


def compute_mean_iou(masks: Iterable[np.ndarray], expected_masks: Images, excluded_index: int | None) -> float:
    """`excluded_index` is the frame whose mask was an input of the tracker."""
    pairs = enumerate(zip(masks, expected_masks, strict=True))
    return float(np.mean([compute_iou(*pair) for index, pair in pairs if index != excluded_index]))


def _load_clip_and_masks(directory: Path, name: str, frame_count: int | None) -> tuple[Images, Images]:
    if name in SYNTHETIC_CLIPS:
        return make_moving_object(frame_count or 60, seed=SYNTHETIC_CLIPS.index(name))
    video, masks = open_video(directory / f"{name}.mp4"), read_masks(directory / "masks" / name)
    return list(itertools.islice(video, frame_count)), list(itertools.islice(masks, frame_count))


def _segment_from_mask(video: Images, mask: np.ndarray, prompt_type: str) -> Iterator[np.ndarray]:
    """Prompt SAM 2 with the bounding box of `mask`, or with the point that is farthest from its boundary."""
    if prompt_type == "box":
        left, top, width, height = cv2.boundingRect(mask)
        return segment(video, box=(left, top, left + width, top + height))
    return segment(video, points=[cv2.minMaxLoc(cv2.distanceTransform(mask, cv2.DIST_L2, 3))[3]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--only", nargs="+", choices=CLIP_NAMES, default=CLIP_NAMES)
    parser.add_argument("--frames", type=int, help="maximum number of frames per clip")
    parser.add_argument("--sam", choices=("click", "box"), help="measure SAM 2 instead of the flow tracker")
    parser.add_argument("--sheets", type=Path, help="output directory for contact sheets with mask overlays")
    options = parser.parse_args()
    for name in options.only:
        video, expected_masks = _load_clip_and_masks(options.clips, name, options.frames)
        for start_index in (0,) if options.sam else (0, len(video) // 2, len(video) - 1):
            start_mask = expected_masks[start_index]
            if options.sam:
                masks, excluded_index = list(_segment_from_mask(video, start_mask, options.sam)), None
            else:
                masks, excluded_index = list(track_mask(video, start_mask, frame=start_index)), start_index
            iou = compute_mean_iou(masks, expected_masks, excluded_index)
            static_iou = compute_mean_iou([start_mask] * len(video), expected_masks, excluded_index)
            print(f"{name:15} from frame {start_index:2}: {iou:.3f} (static mask: {static_iou:.3f})", flush=True)
            if options.sheets:
                overlays = np.where(np.stack(masks)[..., None], np.stack(video) // 2 + OVERLAY_COLOR, video)
                write_contact_sheet(options.sheets / f"{name}-{start_index}.png", [overlays])


if __name__ == "__main__":
    main()
