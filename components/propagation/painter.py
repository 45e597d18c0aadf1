"""The interface of a painter: the callback that generates or inpaints a frame."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..flow.registration import align_image
from ..footage.source_frames import Shot, SourceFrame
from ..ops.filters import dilate_mask
from ..ops.illumination import ColorTransform
from ..ops.images import as_rgb, match_size, to_image, to_tensor

EDIT_MARGIN = 8  # pixels generated outside the edit mask, so that a flow error at its edge samples generated pixels


@dataclass(frozen=True)
class PaintRequest:
    """A painter's argument. The painter returns a full frame, of which only the feathered `mask` is used."""

    index: int
    source: np.ndarray  # uint8 [H,W,3], at the processing resolution
    canvas: np.ndarray  # uint8 [H,W,3]: the motion-compensated prediction; `source` outside `edit`; invalid in `holes`
    mask: np.ndarray  # bool [H,W]: the pixels to generate
    holes: np.ndarray  # the part of `mask` with no valid prediction; in the rest, `canvas` is only degraded
    edit: np.ndarray  # bool [H,W]: the edited region with its margin; all True without a mask
    shot: Shot
    is_repair: bool = False  # for a B-frame; repairs follow the request for the next keyframe, in any order
    gop_start: int = 0  # no later request has a smaller index
    notes: dict[str, np.ndarray] = field(default_factory=dict)  # images that the painter sets, for debugging
    reference: np.ndarray | None = None  # uint8 [H,W,3]: the frame that defines the style, if `takes_reference`


Painter = Callable[[Any], Any]  # from a request to an image; with `accepts_batches`, from a list to a list


class PainterTraits(NamedTuple):
    """A painter's optional attribute `traits`. A plain function has these defaults."""

    is_aligned: bool = False  # if False, its result is registered to the source to undo any shift and scale
    is_illumination_invariant: bool = False  # if True, illumination changes are applied to the output frames
    takes_reference: bool = False
    min_repair_cost: float = 0.0  # as a fraction of a full frame's cost; 1 if it generates only full frames
    repaint_at: Collection[int] = ()  # the indices at which its style changes
    accepts_batches: bool = False  # if True, it is always called with a list of requests, and returns a list of frames


def get_painter_traits(painter: Painter | None) -> PainterTraits:
    return getattr(painter, "traits", PainterTraits())


def compute_edit_mask(frame: SourceFrame, like: Tensor) -> Tensor:
    """[1,1,H,W] at the processing resolution: 1 where generated pixels contribute to the output, else 0."""
    if frame.edit_mask is None:
        return like.new_ones(1, 1, *like.shape[-2:])
    return to_tensor(frame.to_processing_size(frame.edit_mask), like.device).ceil()


def compute_generation_mask(frame: SourceFrame, like: Tensor) -> Tensor:
    """Bool [1,1,H,W]: the edit mask, dilated by EDIT_MARGIN."""
    mask = compute_edit_mask(frame, like) > 0
    return mask if frame.edit_mask is None else dilate_mask(mask, EDIT_MARGIN)


def build_request(
    frame: SourceFrame,
    canvas: Tensor,
    mask: Tensor,
    holes: Tensor,
    illumination: ColorTransform,
    gop_start: int,
    style_reference: np.ndarray | None,
    *,
    is_repair: bool = False,
) -> PaintRequest:
    """`canvas` is [1,3,H,W] in [0, 1], and the masks are bool [1,1,H,W]."""
    masks = torch.cat([mask, holes, compute_generation_mask(frame, canvas)])[:, 0].cpu().numpy()
    # In the shot's initial illumination, or an edge detector would lose the edges of a darkening scene.
    source = to_image(illumination.invert()(to_tensor(frame.image, canvas.device)))
    prediction = np.where(masks[2][..., None], to_image(canvas), source)
    return PaintRequest(
        frame.index,
        source,
        prediction,
        masks[0],
        masks[1],
        masks[2],
        frame.shot,
        is_repair,
        gop_start,
        {},
        style_reference,
    )


def call_painter(painter: Painter, requests: list[PaintRequest], device: torch.device) -> list[Tensor]:
    """Return one generated frame per request, each [1,3,H,W] in [0, 1]."""
    traits, frames = get_painter_traits(painter), []
    results = painter(requests) if traits.accepts_batches and requests else [as_rgb(painter(one)) for one in requests]
    if len(results) != len(requests):
        raise ValueError(f"The painter returned {len(results)} frames for a list of {len(requests)} requests.")
    for request, result in zip(requests, results, strict=True):
        image = match_size(as_rgb(result), request.source.shape, f"The painter's frame {request.index}")
        frames.append(to_tensor(image if traits.is_aligned else align_image(image, request.source), device))
    return frames
