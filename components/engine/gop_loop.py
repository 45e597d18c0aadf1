"""The paper's Figure 2: each GoP's keyframe is generated, and then the B-frames before it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Literal

import torch

from ..b_frames.generator import BFrame
from ..footage.source_frames import SourceFrame
from ..propagation.backward_references import attach_backward_references
from ..propagation.keyframes import KeyframeGenerator
from ..propagation.output import SHOT_STATE_PREFIX, Checkpoint, GeneratedGop, KeyframeRecord, OutputFrame
from ..propagation.planning import Gop, GopPlanner
from ..propagation.reference_buffer import ReferenceBuffer


@torch.no_grad()
def generate_gops(
    frames: Iterator[SourceFrame],
    planner: GopPlanner,
    keyframe_generator: KeyframeGenerator,
    generate_b_frames: Callable[[SourceFrame, Gop, Sequence[ReferenceBuffer]], list[BFrame]],
    *,
    records: bool = False,
    resume: Checkpoint | None = None,
) -> Iterator[GeneratedGop]:
    motion, user_keyframes = planner.motion, planner.user_keyframes
    previous, buffer = (None, None) if resume is None else _restore_checkpoint(frames, resume, motion.device)
    for gop in planner.plan_gops(attach_backward_references(frames, user_keyframes.references, motion), previous):
        kind: Literal["I", "P"]
        last, shot = gop.keyframe, gop.keyframe.shot
        if gop.field is None or previous is None or buffer is None:
            kind, keyframe, b_frames, previous = "I", keyframe_generator.generate_i_frame(last), [], None
        else:
            kind, keyframe = "P", keyframe_generator.generate_p_frame(last, gop.field, buffer, len(gop.b_frames) + 1)
            b_frames = generate_b_frames(previous, gop, (buffer, keyframe.buffer))
        outputs: deque[tuple[SourceFrame, OutputFrame]] = deque()
        for b_frame in b_frames:
            index, repairs = b_frame.frame.index, b_frame.repairs if records else ()
            origin = user_keyframes.get_origin(index, is_keyframe=False, is_repaired=bool(b_frame.repairs))
            output = OutputFrame(index, "B", b_frame.image, shot.number, repairs=repairs, origin=origin)
            outputs.append((b_frame.frame, output))
        record, origin = None, user_keyframes.get_origin(last.index, is_keyframe=True)
        if records:
            record = KeyframeRecord(
                last.image, gop.field, keyframe.request, buffer, keyframe.buffer, deepcopy(shot.kept)
            )
        outputs.append((last, OutputFrame(last.index, kind, keyframe.image, shot.number, record, origin=origin)))
        del gop, b_frames  # so that each source frame is freed once it has been composited
        yield GeneratedGop(previous, outputs)
        previous, buffer = last, keyframe.buffer.quantize()


def _restore_checkpoint(
    frames: Iterator[SourceFrame], checkpoint: Checkpoint, device: torch.device
) -> tuple[SourceFrame | None, ReferenceBuffer | None]:
    """Advance `frames` to the checkpoint's keyframe, and return it with its reference buffer."""
    keyframe = next((frame for frame in frames if frame.index == checkpoint.frame), None)
    if keyframe is None:
        raise ValueError(f"The checkpoint is at frame {checkpoint.frame}, which this video does not have.")
    for name, tensor in checkpoint.tensors.items():
        if name.startswith(SHOT_STATE_PREFIX):
            keyframe.shot.kept[name.removeprefix(SHOT_STATE_PREFIX)] = tensor.cpu().numpy().copy()
    return (keyframe, ReferenceBuffer.from_tensors(checkpoint.tensors, device)) if checkpoint.tensors else (None, None)
