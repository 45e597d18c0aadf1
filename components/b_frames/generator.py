"""The B-frames of a GoP: each batch of the plan is warped and fused, and its repairs are inpainted."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..footage.source_frames import SourceFrame
from ..ops.filters import feather_mask, resize_like
from ..ops.illumination import ColorTransform
from ..ops.images import to_image
from ..propagation.fusion import FusionWeighting
from ..propagation.motion import MotionEstimator
from ..propagation.painter import (
    Painter,
    PaintRequest,
    build_request,
    call_painter,
    compute_generation_mask,
    get_painter_traits,
)
from ..propagation.planning import Gop
from ..propagation.reference_buffer import ReferenceBuffer
from ..propagation.repair_regions import rasterize_regions
from ..user_keyframes.replay import recover_repair_patch, recover_stylized_frame
from ..user_keyframes.roles import UserKeyframes
from .planner import BFrameBatch, BFramePlanner
from .predictor import BFramePredictor


class BFrame(NamedTuple):
    frame: SourceFrame
    image: np.ndarray  # uint8 [H,W,3], at the processing resolution
    repairs: tuple[PaintRequest, ...] = ()


@dataclass(frozen=True)
class BFrameGenerator:
    """`buffers` arguments are the reference buffers of the `previous` keyframe and of the GoP's keyframe."""

    motion: MotionEstimator
    fusion: FusionWeighting
    painter: Painter
    user_keyframes: UserKeyframes
    repaint_at: Collection[int]

    def plan_b_frames(self, previous: SourceFrame, gop: Gop, buffers: Sequence[ReferenceBuffer]) -> list[BFrameBatch]:
        if not any(tracked.frame.is_edited for tracked in gop.b_frames):
            return []
        planner = BFramePlanner(
            previous, gop, self.motion, self._select_fusion(gop), get_painter_traits(self.painter).min_repair_cost
        )
        return planner.plan_batches([buffer.references[-1].frame for buffer in buffers])

    def _select_fusion(self, gop: Gop) -> FusionWeighting:
        return self.fusion.for_cross_fade() if gop.keyframe.index in self.repaint_at else self.fusion

    def generate_b_frames(self, previous: SourceFrame, gop: Gop, buffers: Sequence[ReferenceBuffer]) -> list[BFrame]:
        results = {position: BFrame(frame, frame.image) for position, (frame, _) in enumerate(gop.b_frames, 1)}
        if not (batches := self.plan_b_frames(previous, gop, buffers)):
            return list(results.values())
        predictor = BFramePredictor(buffers, len(results) + 1, self.motion.preset, self._select_fusion(gop))
        while batches:
            batch = batches.pop(0)
            frames = [results[position].frame for position in batch.positions]
            stylized, fade = predictor.predict_frames(batch, self.motion.get_pixels(*frames))
            illuminations = predictor.estimate_illuminations(batch)
            # During a cross-fade the painter still generates the old style, so it inpaints the frame without the fade.
            canvases = stylized - fade if gop.keyframe.index in self.repaint_at else stylized.clone()
            requests = self._inpaint_repairs(stylized, canvases, frames, illuminations, batch, previous, buffers[0])
            for row, (position, frame) in enumerate(zip(batch.positions, frames, strict=True)):
                results[position] = BFrame(frame, to_image(illuminations[row](stylized[row, None])), requests[row])
            predictor.update_references(batch, stylized, batches)
        return list(results.values())

    def _inpaint_repairs(
        self,
        stylized: Tensor,
        canvases: Tensor,
        frames: list[SourceFrame],
        illuminations: list[ColorTransform],
        batch: BFrameBatch,
        previous: SourceFrame,
        buffer: ReferenceBuffer,
    ) -> list[tuple[PaintRequest, ...]]:
        """Modify `stylized` [B,3,H,W] in place, and return each frame's requests."""
        pending = []
        for row, (frame, illumination) in enumerate(zip(frames, illuminations, strict=True)):
            for region in batch.repairs[row]:
                edited = compute_generation_mask(frame, stylized)
                mask = rasterize_regions([region], stylized) & edited
                opacity = feather_mask(mask, self.motion.preset.seam_feather) * edited
                if (image := self.user_keyframes.opaque.get(frame.index)) is not None:
                    exported = illumination.invert()(
                        recover_stylized_frame(frame, image, self.motion.get_pixels(frame))
                    )
                    stylized[row, None].lerp_(recover_repair_patch(stylized[row, None], exported, opacity), opacity)
                else:
                    holes = mask & (resize_like(batch.shape_saliency[row, None], stylized) > 1)
                    context = illumination, previous.index + 1, buffer.style_reference
                    request = build_request(frame, canvases[row, None], mask, holes, *context, is_repair=True)
                    pending.append((row, opacity, request))
        images = call_painter(self.painter, [request for *_, request in pending], stylized.device)
        for (row, opacity, _), generated in zip(pending, images, strict=True):
            stylized[row, None].addcmul_(opacity, generated - canvases[row, None])
        return [tuple(request for *_, request in pending if request.index == frame.index) for frame in frames]
