"""I- and P-frames: the reference buffer predicts what it can, and the painter generates the rest."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..flow.field import FlowField
from ..footage.source_frames import SourceFrame
from ..ops.filters import feather_mask, resize_like
from ..ops.illumination import ColorTransform
from ..ops.images import to_image
from ..user_keyframes.replay import recover_stylized_frame
from ..user_keyframes.roles import UserKeyframes
from .backward_references import load_user_keyframe, unpack_backward_reference
from .dissolves import DISSOLVE_HOLD_FRAMES, is_dissolving
from .error_model import compute_error_saliency, measure_prediction_errors
from .fusion import estimate_style_difference
from .inpaint_mask import InpaintMasker
from .motion import MotionEstimator
from .painter import (
    Painter,
    PaintRequest,
    build_request,
    call_painter,
    compute_edit_mask,
    compute_generation_mask,
    get_painter_traits,
)
from .reference_buffer import MAX_MAGNIFICATION, Prediction, Reference, ReferenceBuffer, ResamplingHistory
from .repair_regions import find_repair_regions, rasterize_regions
from .shot_illumination import compute_initial_illumination, update_shot_illumination
from .warped_frame import FrameWarper, WarpedFrame


class GeneratedKeyframe(NamedTuple):
    buffer: ReferenceBuffer  # its last reference is this frame
    image: np.ndarray  # uint8 [H,W,3], at any resolution
    request: PaintRequest | None  # None if the painter was not called


@dataclass(frozen=True)
class KeyframeGenerator:
    """`gop_size` arguments are the distance from the previous keyframe, in frames."""

    motion: MotionEstimator
    masker: InpaintMasker
    painter: Painter
    user_keyframes: UserKeyframes
    repaint_at: Collection[int]
    can_regenerate: bool  # whether magnified or dissolved pixels are replaced; patch synthesis would not improve them

    def generate_i_frame(
        self, frame: SourceFrame, gop_size: int = 1, illumination: ColorTransform | None = None
    ) -> GeneratedKeyframe:
        if frame.index in self.user_keyframes.references:
            return self._load_keyframe(frame)
        source = self.motion.get_pixels(frame)
        empty = WarpedFrame(source, source, torch.zeros_like(source[:, :1]))
        if illumination is None:
            is_invariant = self.motion.preset.blind_painter
            illumination = compute_initial_illumination(source) if is_invariant else ColorTransform.identity(source)
        return self._complete_prediction(
            frame, Prediction(empty, ResamplingHistory.identity(source)), gop_size, illumination
        )

    def generate_p_frame(
        self, frame: SourceFrame, field: FlowField, buffer: ReferenceBuffer, gop_size: int
    ) -> GeneratedKeyframe:
        """`field` points into the previous keyframe, whose `buffer` this is."""
        if frame.index in self.user_keyframes.references:
            return self._load_keyframe(frame)
        source, preset, illumination = self.motion.get_pixels(frame), self.motion.preset, buffer.illumination
        latest, change = FrameWarper(buffer.references[-1].frame, sharp=False)(field).compensate_by_preset(
            source, preset
        )
        if preset.blind_painter:
            illumination = update_shot_illumination(illumination, change, field.flow)
        if frame.index in self.repaint_at:
            return self.generate_i_frame(frame, gop_size, illumination)
        has_dissolve = self.can_regenerate and is_dissolving(source, latest)
        dissolve_end = frame.index + DISSOLVE_HOLD_FRAMES if has_dissolve else buffer.dissolve_end
        if frame.index - gop_size < dissolve_end:
            keyframe = self.generate_i_frame(frame, gop_size)
            return keyframe._replace(buffer=replace(keyframe.buffer, dissolve_end=dissolve_end))
        prediction = buffer.predict_frame(frame, field, self.motion, self.masker)
        return self._complete_prediction(frame, prediction, gop_size, illumination, buffer.style_reference)

    def _load_keyframe(self, frame: SourceFrame) -> GeneratedKeyframe:
        image = self.user_keyframes.references[frame.index]
        loaded = load_user_keyframe(frame, image, self.motion)
        references = (Reference(loaded.warped_source, loaded, ResamplingHistory.identity(loaded.visibility)),)
        illumination, style_reference = ColorTransform.identity(loaded.stylized), self._make_style_reference(loaded)
        return GeneratedKeyframe(ReferenceBuffer(references, illumination, 0, style_reference), image, None)

    def _make_style_reference(self, keyframe: WarpedFrame) -> np.ndarray | None:
        return to_image(keyframe.stylized) if get_painter_traits(self.painter).takes_reference else None

    def _complete_prediction(
        self,
        frame: SourceFrame,
        prediction: Prediction,
        gop_size: int,
        illumination: ColorTransform,
        style_reference: np.ndarray | None = None,
    ) -> GeneratedKeyframe:
        """Fill the holes of `prediction` from a later user keyframe, and then from the painter."""
        source, user_keyframes, later = self.motion.get_pixels(frame), self.user_keyframes, frame.backward_reference
        has_later = later is not None and not user_keyframes.predates_reference(frame.index, later.keyframe_index)
        if has_later and frame.is_edited and frame.index not in self.repaint_at:
            prediction = self._blend_backward_reference(frame, prediction, gop_size, illumination)
        (result, history, older), request = self._inpaint(frame, prediction, gop_size, illumination, style_reference)
        if frame.index in user_keyframes.opaque:
            exported = recover_stylized_frame(frame, user_keyframes.opaque[frame.index], source)
            result = result._replace(stylized=illumination.invert()(exported))
            if not user_keyframes.has_next_keyframe(frame.index):
                older = ()  # or the next keyframe would be predicted from them, and lose a retouch of this one
        if style_reference is None and frame.is_edited:
            style_reference = self._make_style_reference(result)
        image = to_image(illumination(result.stylized))
        if frame.edit_mask is not None:
            result = result.fill_occlusions()  # so that a flow error at the mask's edge does not sample the source
        if not self.motion.preset.track_source_changes:
            result = result._replace(warped_source=source)
        references = *older, Reference(source, result, history)
        return GeneratedKeyframe(ReferenceBuffer(references, illumination, 0, style_reference), image, request)

    def _blend_backward_reference(
        self, frame: SourceFrame, prediction: Prediction, gop_size: int, illumination: ColorTransform
    ) -> Prediction:
        """Interpolate toward the later user keyframe: linearly in time if there is an earlier one, else fully."""
        assert frame.backward_reference is not None
        source, past = self.motion.get_pixels(frame), prediction.frame
        future = unpack_backward_reference(frame.backward_reference, self.motion.device)
        if self.motion.preset.track_source_changes:
            future, _ = future.compensate_illumination(source)
            future = future._replace(stylized=illumination.invert()(future.stylized))
        is_valid = (~self.masker.compute_inpaint_mask(source, future)).float()
        has_earlier = any(frame.shot.start <= index < frame.index for index in self.user_keyframes.references)
        remaining_frames = frame.backward_reference.keyframe_index - frame.index + gop_size
        time_weight = gop_size / remaining_frames if has_earlier else 1.0
        hole_weight = 1.0 if frame.index == frame.shot.start else is_valid
        weight = torch.where(past.visibility > 0, time_weight * is_valid, hole_weight)
        stylized, warped_source, _ = past.lerp(future, weight)
        stylized = stylized + (time_weight - weight) * estimate_style_difference(
            future.stylized - past.stylized, past.visibility * is_valid
        )
        history = ResamplingHistory.identity(source)._replace(resample_count=prediction.history.resample_count + 1)
        return Prediction(WarpedFrame(stylized, warped_source, past.visibility.maximum(is_valid)), history)

    def _find_noticeable_errors(self, frame: SourceFrame, prediction: WarpedFrame) -> Tensor:
        """Bool [1,1,H,W]: what would be repaired in a B-frame. The masker alone misses small and faint errors."""
        source = self.motion.get_flow_inputs(frame)
        errors = measure_prediction_errors(source, WarpedFrame(*map(self.motion.to_flow_resolution, prediction)), None)
        saliency = compute_error_saliency(source, errors, self.motion.preset.tolerance)
        saliency *= resize_like(compute_edit_mask(frame, source), source)
        regions = find_repair_regions(saliency[0].cpu().numpy(), min_cost=1)
        return rasterize_regions(regions, prediction.visibility) if regions else prediction.visibility < 0

    def _inpaint(
        self,
        frame: SourceFrame,
        prediction: Prediction,
        gop_size: int,
        illumination: ColorTransform,
        style_reference: np.ndarray | None,
    ) -> tuple[Prediction, PaintRequest | None]:
        source = self.motion.get_pixels(frame)
        region = compute_generation_mask(frame, source)
        opacity, holes = region.float(), region & (prediction.frame.visibility == 0)
        mask = holes
        if self.can_regenerate:
            holes = holes | (region & self._find_noticeable_errors(frame, prediction.frame))
            mask = holes | (region & (prediction.history.scale > MAX_MAGNIFICATION))
        canvas = WarpedFrame(source, source, opacity).lerp(prediction.frame._replace(visibility=opacity), opacity)
        if not (mask * compute_edit_mask(frame, source)).any():
            return prediction._replace(frame=canvas), None
        generated, request, gop_start = canvas.stylized, None, frame.index - gop_size + 1
        if frame.index not in self.user_keyframes.opaque:
            request = build_request(frame, generated, mask, holes, illumination, gop_start, style_reference)
            (generated,) = call_painter(self.painter, [request], source.device)
        result = canvas.lerp(
            WarpedFrame(generated, source, opacity), feather_mask(mask, self.motion.preset.seam_feather)
        )
        return prediction._replace(frame=result, history=prediction.history.reset(mask)), request
