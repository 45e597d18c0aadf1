"""Video object segmentation from points or a bounding box, with SAM 2."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Sam2VideoModel, Sam2VideoProcessor

from .components.footage.source_frames import SourceFrame
from .masking.shots import check_frame_index, track_within_shot

SAM_MODEL = "facebook/sam2.1-hiera-tiny"
MAX_SEGMENTATION_AREA = 1920 * 1080  # SAM 2 resizes its input to 1024×1024, regardless of the aspect ratio


def segment(
    video: Iterable[Any],
    *,
    points: Iterable[Sequence[float]] = (),
    box: Sequence[float] | None = None,
    frame: int = 0,
    device: torch.device | str = "cpu",
    model: str | Path = SAM_MODEL,
    on_note: Callable[[str], object] = warnings.warn,
) -> Iterator[np.ndarray]:
    """Lazily yield a uint8 [H,W] mask per frame of `video`: 255 on one object, and empty in other shots.

    Args:
        video: Frames in any form that `propagate` accepts. They are read once.
        points: (x, y) pixel coordinates on the object.
        box: (left, top, right, bottom) around the object, instead of or in addition to `points`.
        frame: The index of the frame that `points` and `box` refer to.
        device: The device for the model.
        model: The Hub id or local directory of a SAM 2 model.
        on_note: Called with a message when the mask reaches a cut or tracking is lost.
    """
    check_frame_index(video, frame)
    clicks = [_parse_coordinates(point, 2, "A point must be (x, y)") for point in points]
    corners = None if box is None else _parse_coordinates(box, 4, "`box` must be (left, top, right, bottom)")
    if not clicks and corners is None:
        raise ValueError("At least one of `points` and `box` is required.")
    if corners is not None and not (corners[0] < corners[2] and corners[1] < corners[3]):
        raise ValueError(f"`box` (left, top, right, bottom) must have left < right and top < bottom, got {box!r}.")
    try:
        network = Sam2VideoModel.from_pretrained(model, use_safetensors=True).to(device)
        processor = Sam2VideoProcessor.from_pretrained(model)
    except OSError as error:
        reason = str(error).partition("\n")[0]
        raise OSError(f"Cannot load the SAM 2 model {model}: {reason}") from error

    def track_frames(annotated: SourceFrame, sources: Iterable[SourceFrame]) -> Iterator[np.ndarray]:
        size = annotated.full_shape[:2]
        _check_bounds(clicks, corners, size)
        session = processor.init_video_session(inference_device=device, dtype=network.dtype)
        processor.add_inputs_to_inference_session(
            session,
            frame_idx=0,
            obj_ids=1,
            input_points=[[clicks]] if clicks else None,
            input_labels=[[[1] * len(clicks)]] if clicks else None,
            input_boxes=None if corners is None else [[corners]],
            original_size=size,
        )
        for step, source in enumerate(itertools.chain([annotated], sources)):
            inputs = processor(images=source.image, input_data_format="channels_last", return_tensors="pt")
            logits = network(session, frame_idx=step, frame=inputs.pixel_values[0]).pred_masks  # [1,1,h,w]
            _evict_old_frames(session, step, network.config)
            yield processor.post_process_masks([logits], [size])[0][0, 0].cpu().numpy() * np.uint8(255)

    return track_within_shot(video, frame, track_frames, MAX_SEGMENTATION_AREA, on_note)


def _parse_coordinates(values: Sequence[float], count: int, requirement: str) -> list[float]:
    if np.shape(values) != (count,) or not np.isfinite(np.asarray(values, float)).all():
        raise ValueError(f"{requirement} in pixels, got {values!r}.")
    return [float(value) for value in values]


def _check_bounds(clicks: list[list[float]], corners: list[float] | None, size: tuple[int, ...]) -> None:
    height, width = size
    for x, y in clicks:
        if not (0 <= x < width and 0 <= y < height):
            raise ValueError(f"The point ({x:g}, {y:g}) is outside the {width}×{height} frame.")
    if corners is not None and (min(corners) < 0 or corners[2] > width or corners[3] > height):
        coordinates = ", ".join(f"{value:g}" for value in corners)
        raise ValueError(f"The box ({coordinates}) extends outside the {width}×{height} frame.")


def _evict_old_frames(session: Any, step: int, config: Any) -> None:
    """Evict frames outside the model's memory window. By default, `session` retains all frames and their features."""
    session.processed_frames.clear()
    expired_step = step - max(config.num_maskmem, config.max_object_pointers_in_encoder)
    session.output_dict_per_obj[0]["non_cond_frame_outputs"].pop(expired_step, None)
    session.frames_tracked_per_obj[0].pop(expired_step, None)
