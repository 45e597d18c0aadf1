"""The cumulative exposure change over a shot, measured on the overlap of consecutive frames."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..ops.filters import downsample_map
from .scene_detection import THUMBNAIL_NOISE, align_thumbnail, make_thumbnail
from .source_frames import SourceFrame

EXPOSURE_BLOCK_SIZE = 6  # thumbnail pixels; their mean resolves a fraction of an 8-bit level


def measure_exposures(frames: Iterable[SourceFrame]) -> Iterator[tuple[SourceFrame, Tensor]]:
    """Yield each frame with its gain [1,3,1,1] since the start of its shot. A flash is never the reference."""
    reference: tuple[np.ndarray, Tensor] | None = None
    for frame in frames:
        thumbnail, exposure = make_thumbnail(frame.image), torch.ones(1, 3, 1, 1)
        if reference is not None and frame.index != frame.shot.start:
            exposure = reference[1] * _estimate_exposure_gain(thumbnail, reference[0])
        reference = reference if frame.is_flash else (thumbnail, exposure)
        yield frame, exposure


def _estimate_exposure_gain(thumbnail: np.ndarray, reference: np.ndarray) -> Tensor:
    maps = torch.from_numpy(np.dstack([thumbnail, *align_thumbnail(thumbnail, reference)])).permute(2, 0, 1)[None]
    current, previous, overlap = downsample_map(maps, EXPOSURE_BLOCK_SIZE).flatten(2).split(3, dim=1)
    is_valid = (overlap == 1) & (current.maximum(previous) > THUMBNAIL_NOISE)
    ratios = ((current + THUMBNAIL_NOISE) / (previous + THUMBNAIL_NOISE)).masked_fill(~is_valid, torch.nan)
    return ratios.nanquantile(0.5, dim=2).nan_to_num(1)[..., None, None]
