"""The frames that the engine yields, and their checkpoints."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..flow.field import FlowField
from ..footage.source_frames import SourceFrame
from ..user_keyframes.roles import Origin, Role, compute_pixel_checksum
from .painter import PaintRequest
from .reference_buffer import ReferenceBuffer

SHOT_STATE_PREFIX = "kept."  # of the stored keys that hold `Shot.kept`


class Checkpoint(NamedTuple):
    """The engine's state after keyframe `frame`. Pass it as `resume`, with the other arguments unchanged."""

    frame: int
    tensors: Mapping[str, Tensor]  # if empty, the next frame is an I-frame


@dataclass(frozen=True)
class KeyframeRecord:
    """The inputs and state of a keyframe's generation."""

    source: np.ndarray  # uint8 [H,W,3], at the processing resolution
    field: FlowField | None  # into the previous keyframe
    request: PaintRequest | None  # None if the painter was not called
    previous_buffer: ReferenceBuffer | None
    buffer: ReferenceBuffer
    shot_state: Mapping[str, np.ndarray]  # a copy of `Shot.kept` after this GoP


@dataclass(frozen=True)
class OutputFrame:
    index: int
    kind: Literal["I", "P", "B"]
    image: np.ndarray = field(repr=False)  # uint8 [H,W,3], at the source resolution
    shot: int
    record: KeyframeRecord | None = field(default=None, repr=False)  # for keyframes, if `records` is set
    output: Any = field(default=None, repr=False)  # set by the pipeline: `image` in the call's `output_type`
    repairs: tuple[PaintRequest, ...] = field(default=(), repr=False)  # for B-frames, if `records` is set
    origin: Origin | None = field(default=None, repr=False)  # None if the frame is only predicted

    @property
    def role(self) -> Role | None:
        """For a keyframe or a repaired frame: the value for `roles` when its `image` is passed in `keyframes`."""
        return self.origin and Role(self.origin, compute_pixel_checksum(self.image))

    def checkpoint(self) -> Checkpoint:
        if self.record is None:
            raise ValueError("Only a keyframe generated with `records=True` has a checkpoint.")
        shot_state = {SHOT_STATE_PREFIX + name: torch.tensor(array) for name, array in self.record.shot_state.items()}
        return Checkpoint(self.index, self.record.buffer.to_tensors() | shot_state)


class GeneratedGop(NamedTuple):
    """A GoP before compositing. Its images may have any resolution."""

    previous_keyframe: SourceFrame | None  # None for an I-frame
    frames: deque[tuple[SourceFrame, OutputFrame]]  # the keyframe is last
