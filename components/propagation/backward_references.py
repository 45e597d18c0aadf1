"""Propagating a user keyframe backward, to the earlier frames of its shot."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, zip_longest

import numpy as np
import torch

from ..footage.source_frames import BackwardReference, SourceFrame
from ..ops.images import to_image, to_tensor
from ..storage.spool import open_spool
from .motion import MotionEstimator
from .warped_frame import FrameWarper, WarpedFrame


def load_user_keyframe(frame: SourceFrame, image: np.ndarray, motion: MotionEstimator) -> WarpedFrame:
    source, stylized = motion.get_pixels(frame), to_tensor(frame.to_processing_size(image), motion.device)
    return WarpedFrame(stylized, source, torch.ones_like(source[:, :1]))


def unpack_backward_reference(reference: BackwardReference, device: torch.device) -> WarpedFrame:
    return WarpedFrame(*to_tensor(reference.channels, device).split([3, 3, 1], dim=1))


def attach_backward_references(
    frames: Iterable[SourceFrame], keyframes: Mapping[int, np.ndarray], motion: MotionEstimator
) -> Iterator[SourceFrame]:
    """Set `backward_reference` on each frame that precedes one of `keyframes` in its shot."""
    preset = motion.preset

    def warp_keyframe(keyframe: SourceFrame, earlier: Iterator[SourceFrame], count: int) -> Iterator[BackwardReference]:
        warper = FrameWarper(load_user_keyframe(keyframe, keyframes[keyframe.index], motion), sharp=preset.sharp_warps)
        # The flows of up to one GoP are cached for the forward pass. More would exhaust the memory.
        for _, field in motion.track_frames(keyframe, earlier, cache=count <= preset.max_gop_size):
            yield BackwardReference(keyframe.index, to_image(torch.cat(warper(field), dim=1)))

    # Two user keyframes within `min_gop_size` have no P-frame between them, and B-frames reference them directly.
    for frame, reference in run_backward_passes(frames, keyframes, warp_keyframe, min_interval=preset.min_gop_size):
        yield frame if reference is None else replace(frame, backward_reference=reference)


def run_backward_passes[Result](
    frames: Iterable[SourceFrame],
    keyframe_indices: Collection[int],
    backward_pass: Callable[[SourceFrame, Iterator[SourceFrame], int], Iterable[Result]],
    *,
    min_interval: int = 0,
) -> Iterator[tuple[SourceFrame, Result | None]]:
    """Yield each frame with its result from `backward_pass`, or with None if no keyframe follows it in its shot.

    `backward_pass` receives a keyframe, the frames before it in reverse order, and their count. It is skipped between
    keyframes at most `min_interval` frames apart.
    """
    unread = iter(frames)
    for frame in unread:
        next_index = min((index for index in keyframe_indices if index >= frame.index), default=frame.index)
        nearby = range(max(frame.shot.start, next_index - min_interval), frame.index)
        if next_index == frame.index or any(index in nearby for index in keyframe_indices):
            yield frame, None
            continue
        with open_spool() as pending_frames, open_spool() as results:
            # All frames have the same Shot, which holds an image and is not spooled with each.
            pending_frames.append(replace(frame, shot=None))  # type: ignore[arg-type]
            while frame.index < next_index and not frame.ends_shot:
                frame = next(unread)
                pending_frames.append(replace(frame, shot=None))  # type: ignore[arg-type]
            if frame.index == next_index:
                for result in backward_pass(frame, islice(reversed(pending_frames), 1, None), len(pending_frames) - 1):
                    results.append(result)
            for pending_frame, result in zip_longest(pending_frames, reversed(results)):
                yield replace(pending_frame, shot=frame.shot), result
