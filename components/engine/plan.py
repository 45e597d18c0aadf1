"""`plan`: the shots, keyframes and model calls of a run, and the frame to paint next, computed without a painter."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch

from ..b_frames.generator import BFrame
from ..footage.source_frames import SourceFrame
from ..propagation.motion import MotionEstimator
from ..propagation.output import OutputFrame
from ..propagation.painter import PaintRequest, get_painter_traits
from ..propagation.planning import Gop
from ..propagation.reference_buffer import ReferenceBuffer
from .builder import EngineBuilder
from .config import PropagationConfig, accept_config_options
from .coverage import estimate_coverage
from .gop_loop import generate_gops


@dataclass(frozen=True)
class ShotPlan:
    frames: range
    key_frames: list[int]
    painted: list[int]  # the indices of the user's keyframes
    model_calls: int  # the number of requests to the painter, for keyframes and repairs
    repairs: int  # how many of those are repairs
    covered: float | None = None  # the fraction of the shot's pixels that can be tracked to those keyframes
    paint_next: int | None = None  # the frame that would raise `covered` most; None if coverage is complete
    gain: float = 0.0  # that increase

    @property
    def lacks_keyframe(self) -> bool:
        return not self.painted and self.paint_next is not None


@dataclass(frozen=True)
class Plan:
    shots: list[ShotPlan]

    @property
    def key_frames(self) -> list[int]:
        return [index for shot in self.shots for index in shot.key_frames]

    @property
    def model_calls(self) -> int:
        return sum(shot.model_calls for shot in self.shots)

    @property
    def paint_next(self) -> int | None:
        """The frame that would cover the most pixels. A shot without a keyframe has priority."""
        return max(self.shots, key=lambda shot: (shot.lacks_keyframe, shot.gain * len(shot.frames))).paint_next


def plan_with_config(video: Iterable[Any], config: PropagationConfig) -> Plan:
    """Return the shots, keyframes and model calls that `propagate` would have with a painter and the same arguments.

    If `keyframes` is passed, even empty, each shot also reports their coverage and the frame to paint next.
    """
    engine = EngineBuilder(video, config, has_painter=True)
    keyframe_calls, repair_calls = Counter[int](), Counter[int]()  # by shot

    def count_keyframe_call(request: PaintRequest) -> np.ndarray:
        keyframe_calls[request.shot.number] += 1
        return request.source

    def count_repair_calls(previous: SourceFrame, gop: Gop, buffers: Sequence[ReferenceBuffer]) -> list[BFrame]:
        for batch in b_frame_generator.plan_b_frames(previous, gop, buffers) if engine.preset.repair != 0 else ():
            for position, regions in zip(batch.positions, batch.repairs, strict=True):
                if previous.index + position not in engine.keyframes.opaque:
                    repair_calls[previous.shot.number] += len(regions)
        return [BFrame(frame, frame.image) for frame, _ in gop.b_frames]

    traits = get_painter_traits(config.painter)._replace(is_aligned=True, accepts_batches=False)
    count_keyframe_call.traits = traits  # type: ignore[attr-defined]
    keyframe_generator, b_frame_generator = engine.build_generators(count_keyframe_call)
    gops = generate_gops(engine.read_source_frames(), engine.planner, keyframe_generator, count_repair_calls)
    painted = None if config.keyframes is None else engine.keyframes.opaque or engine.keyframes.layers
    shots = []
    for number, outputs in groupby(chain.from_iterable(gop.frames for gop in gops), lambda pair: pair[1].shot):
        keyframe_indices, coverage = _scan_shot(outputs, painted, engine.motion)
        frames, repairs = range(keyframe_indices[0], keyframe_indices[-1] + 1), repair_calls[number]
        user_indices = [index for index in painted or () if index in frames]
        shots.append(
            ShotPlan(frames, keyframe_indices, user_indices, keyframe_calls[number] + repairs, repairs, *coverage)
        )
    return Plan(shots)


@torch.no_grad()
def _scan_shot(
    outputs: Iterable[tuple[SourceFrame, OutputFrame]], painted: Collection[int] | None, motion: MotionEstimator
) -> tuple[list[int], tuple[Any, ...]]:
    """Return the shot's keyframe indices, and its ShotCoverage unless `painted` is None."""
    keyframe_indices = []

    def iterate_frames() -> Iterator[SourceFrame]:
        for frame, output in outputs:
            if output.kind != "B":
                keyframe_indices.append(frame.index)
            yield frame

    if painted is None:
        return [frame.index for frame, output in outputs if output.kind != "B"], ()
    return keyframe_indices, estimate_coverage(iterate_frames(), painted, motion)


plan = accept_config_options(plan_with_config, PropagationConfig)
