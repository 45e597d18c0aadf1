"""Keyframe selection: splitting the frames into groups of pictures (GoPs). The plan depends only on the source."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import torch

from ..flow.distortion import compute_magnification
from ..flow.field import FlowField
from ..footage.source_frames import SourceFrame
from ..ops.filters import resize_like
from ..ops.warping import warp_backward
from ..user_keyframes.roles import UserKeyframes
from .dissolves import is_dissolving
from .inpaint_mask import InpaintMasker
from .motion import MotionEstimator
from .painter import compute_edit_mask
from .reference_buffer import MAX_MAGNIFICATION
from .warped_frame import WarpedFrame

CROSS_FADE_FRAMES = 12
FLOW_PREFETCH_FRAMES = 12  # per call of the estimator; with fewer, a large GPU would wait for Python


class TrackedFrame(NamedTuple):
    frame: SourceFrame
    field: FlowField  # into the previous keyframe, at the flow resolution


class Gop(NamedTuple):
    b_frames: tuple[TrackedFrame, ...]
    keyframe: SourceFrame
    field: FlowField | None  # into the previous keyframe, at the processing resolution; None for an I-frame


@dataclass(frozen=True)
class GopPlanner:
    motion: MotionEstimator
    masker: InpaintMasker
    user_keyframes: UserKeyframes
    repaint_at: Collection[int]  # frames that are regenerated entirely, each after a cross-fade

    def plan_gops(self, frames: Iterable[SourceFrame], keyframe: SourceFrame | None = None) -> Iterator[Gop]:
        """Yield GoPs in order, reading a few frames past each. `keyframe` directly precedes `frames`."""
        unread = iter(frames)
        lookahead: list[SourceFrame] = []  # read but in no GoP yet; it never crosses a cut

        def plan_next_gop() -> Gop | None:
            nonlocal keyframe
            if keyframe is not None:
                self.motion.evict_before(keyframe.index)
            if keyframe is None or keyframe.ends_shot:
                keyframe = next(unread, None)
                return None if keyframe is None else Gop((), keyframe, None)
            if not (tracked := self._track_gop(keyframe, self._iterate_candidates(keyframe, lookahead, unread))):
                return None
            del lookahead[: len(tracked)]
            *b_frames, (keyframe, field) = tracked
            return Gop(tuple(b_frames), keyframe, field.resize(keyframe.image.shape[:2]))

        return iter(plan_next_gop, None)  # a generator would retain each GoP, which at 4K is over a gigabyte

    def _iterate_candidates(
        self, keyframe: SourceFrame, lookahead: list[SourceFrame], unread: Iterator[SourceFrame]
    ) -> Iterator[SourceFrame]:
        """Yield the frames after `keyframe`, up to the first forced keyframe, refilling `lookahead` in batches."""
        batch_size = min(FLOW_PREFETCH_FRAMES, self.motion.preset.max_gop_size)
        for position in count():
            if position == len(lookahead):
                for frame in unread:
                    lookahead.append(frame)
                    if frame.ends_shot or len(lookahead) - position == batch_size:
                        break
                self.motion.prefetch_flows(keyframe, lookahead)
            if position == len(lookahead):
                return
            yield lookahead[position]
            if self._is_forced_keyframe(keyframe, lookahead[position]):
                return

    def _count_frames_to_repaint(self, frame: SourceFrame) -> int:
        return min((index - frame.index for index in self.repaint_at if index >= frame.index), default=-1)

    def _can_be_keyframe(self, frame: SourceFrame) -> bool:
        return not frame.is_flash and not 0 <= self._count_frames_to_repaint(frame) < CROSS_FADE_FRAMES

    def _is_forced_keyframe(self, keyframe: SourceFrame, frame: SourceFrame) -> bool:
        """Whether the GoP after `keyframe` must end at `frame`, regardless of motion."""
        return (
            frame.ends_shot
            or frame.is_edited != keyframe.is_edited
            or self.user_keyframes.is_keyframe(frame.index)
            or self._count_frames_to_repaint(frame) in (0, CROSS_FADE_FRAMES)
            or (frame.index - keyframe.index >= self.motion.preset.max_gop_size and self._can_be_keyframe(frame))
        )

    def _track_gop(self, keyframe: SourceFrame, frames: Iterator[SourceFrame]) -> list[TrackedFrame]:
        """Track `frames` up to and including the next keyframe."""
        tracked: list[TrackedFrame] = []
        for batch, fields in self.motion.track_batches(keyframe, frames):
            stale_flags = self._detect_stale_frames(keyframe, batch, fields)
            for frame, field, is_stale in zip(batch, fields.split_batch(), stale_flags, strict=True):
                if tracked and keyframe.is_edited and not frame.is_edited:  # the last edited frame is a keyframe too
                    return tracked
                tracked.append(TrackedFrame(frame, field))
                if is_stale:
                    return tracked
        return tracked

    def _detect_stale_frames(
        self, keyframe: SourceFrame, frames: Sequence[SourceFrame], field: FlowField
    ) -> list[bool]:
        """For each frame, whether it is an eligible keyframe of which `keyframe` predicts too little."""
        motion, preset = self.motion, self.motion.preset
        eligible = [
            frame.index - keyframe.index >= preset.min_gop_size
            and self._can_be_keyframe(frame)
            and not self._is_forced_keyframe(keyframe, frame)
            for frame in frames
        ]
        if keyframe.is_idle or self.user_keyframes.starts_replayed_gop(keyframe.index) or not any(eligible):
            return [False] * len(frames)
        source, warped = motion.get_flow_inputs(*frames), warp_backward(motion.get_flow_inputs(keyframe), field.flow)
        keyframe_mask, *masks = (resize_like(compute_edit_mask(frame, source), source) for frame in (keyframe, *frames))
        edit_masks = torch.cat(masks)
        prediction, _ = WarpedFrame(warped, warped, field.visibility).compensate_illumination(source, source_only=True)
        stale = self.masker.compute_inpaint_mask(source, prediction) | (warp_backward(keyframe_mask, field.flow) == 0)
        stale |= compute_magnification(field.flow) > MAX_MAGNIFICATION
        max_stale_areas = preset.stale_share * edit_masks.flatten(1).sum(1).clamp(min=1)
        is_stale = ((stale * edit_masks).flatten(1).sum(1) > max_stale_areas) | is_dissolving(source, prediction)
        return list(map(all, zip(eligible, is_stale.tolist(), strict=True)))
