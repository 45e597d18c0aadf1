"""Building the stages that `propagate` and `plan` have in common."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..b_frames.generator import BFrameGenerator
from ..flow.dis import DisEstimator
from ..flow.estimator import get_flow_device
from ..footage.letterbox import exclude_letterbox
from ..footage.scene_detection import mark_shots
from ..footage.source_frames import SourceFrame, align_to_frame_numbers, check_image_count, check_video, read_frames
from ..propagation.fusion import FusionWeighting
from ..propagation.inpaint_mask import InpaintMasker
from ..propagation.keyframes import KeyframeGenerator
from ..propagation.motion import MotionEstimator
from ..propagation.painter import Painter, get_painter_traits
from ..propagation.planning import GopPlanner
from ..propagation.synthesis import adapt_preset_for_synthesis
from ..user_keyframes.roles import UserKeyframes
from .config import PropagationConfig


class EngineBuilder:
    """Validates `video` against `config`, and resolves the defaults. Without a painter, holes are synthesized."""

    def __init__(self, video: Iterable[Any], config: PropagationConfig, *, has_painter: bool) -> None:
        check_video(video)
        self._video, self._config, self._has_painter = video, config, has_painter
        self.mask = align_to_frame_numbers(video, config.mask, are_masks=True)
        check_image_count(self.mask, video, "masks")
        images = align_to_frame_numbers(video, config.keyframes)
        roles = getattr(images, "roles", {}) if config.roles is None else config.roles  # set by `read_keyframes`
        # Patch synthesis makes different decisions than the earlier run's painter, so it cannot replay that run.
        self.keyframes = UserKeyframes(images or {}, roles if has_painter else {})
        if config.layer_only:
            self.keyframes = UserKeyframes(self.keyframes.layers, {})
        if isinstance(video, Sized):
            self.keyframes.check_frame_count(len(video))

        traits, preset = get_painter_traits(config.painter), config.resolve_preset()
        preset = preset if has_painter else adapt_preset_for_synthesis(preset)
        self.preset = replace(preset, blind_painter=preset.blind_painter or traits.is_illumination_invariant)
        self.masker = (config.masker or InpaintMasker()).with_defaults(self.preset.masker)
        self.fusion = (config.fusion or FusionWeighting()).with_defaults(self.preset.fusion)
        self.motion = self.build_motion_estimator()
        repaint_at = [*config.repaint_at, *traits.repaint_at]
        self.planner = GopPlanner(self.motion, self.masker, self.keyframes, repaint_at)

    def build_motion_estimator(self) -> MotionEstimator:
        flow = self._config.flow or DisEstimator()
        return MotionEstimator(flow, self.preset, torch.device(self._config.device or get_flow_device(flow)))

    def build_generators(self, painter: Painter) -> tuple[KeyframeGenerator, BFrameGenerator]:
        context = painter, self.keyframes, self.planner.repaint_at
        can_regenerate = self._has_painter and self.preset.track_source_changes
        keyframe_generator = KeyframeGenerator(self.motion, self.masker, *context, can_regenerate)
        return keyframe_generator, BFrameGenerator(self.motion, self.fusion, *context)

    def read_source_frames(self) -> Iterator[SourceFrame]:
        """Yield the frames with their shots and final edit masks."""
        frames = read_frames(self._video, self.mask, feather=self._config.mask_feather, max_area=self._config.max_area)
        frames = self._mark_edited_regions(mark_shots(frames))
        return exclude_letterbox(frames, self.keyframes.references, every_shot_has_keyframe=not self._has_painter)

    def _mark_edited_regions(self, frames: Iterable[SourceFrame]) -> Iterator[SourceFrame]:
        """Set `layer_mask` and `is_idle`, and validate the keyframes once the frame shape and count are known."""
        keyframes, is_idle = self.keyframes, True
        has_only_layers = not self._has_painter and not keyframes.references
        for frame in frames:
            if frame.index == 0:
                keyframes.check_frame_shape(frame.full_shape)
                empty_mask = np.zeros(frame.full_shape[:2], np.uint8)
            if keyframes.layers:
                edit_mask = empty_mask if has_only_layers else frame.edit_mask
                frame = replace(frame, layer_mask=frame.edit_mask, edit_mask=edit_mask)
            is_active = frame.is_edited or frame.index in keyframes.references
            is_idle = (is_idle or frame.index == frame.shot.start) and not is_active
            yield replace(frame, is_idle=is_idle)
        keyframes.check_frame_count(frame.index + 1)
