"""From generated frames to output frames: upscaling, the detail of user keyframes, retouches and layers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import cv2
import numpy as np
import torch

from ..footage.source_frames import KeyframeCorrespondence, SourceFrame
from ..ops.images import resize_image, to_image
from ..propagation.motion import MotionEstimator
from ..propagation.output import GeneratedGop, OutputFrame
from ..user_keyframes.replay import recover_stylized_frame
from ..user_keyframes.roles import KeyframeUsage, UserKeyframes
from .overlays import OverlayRenderer, warp_retouch
from .tracker import KeyframeTracker, attach_correspondences


class Retouch(NamedTuple):
    difference: np.ndarray  # int16 [H,W,3] at the source resolution: the user's image minus the generated frame
    correspondence: KeyframeCorrespondence
    weight: float


class Compositor:
    def __init__(
        self, keyframes: UserKeyframes, motion: MotionEstimator, *, has_painter: bool, layer_only: bool
    ) -> None:
        self._keyframes, self._motion, self._has_painter, self._layer_only = keyframes, motion, has_painter, layer_only
        self._details, self._layers = OverlayRenderer(keyframes.references), OverlayRenderer(keyframes.layers)

    def track_user_images(self, frames: Iterable[SourceFrame]) -> Iterator[SourceFrame]:
        """Attach correspondences to the layers, and to the keyframes if any exceeds the processing resolution.

        This precedes generation because it reads ahead to the next image, and reading source frames is cheap.
        """
        frames = iter(frames)
        if (first := next(frames, None)) is None:
            return
        frames, keyframes = chain([first], frames), self._keyframes
        if any(
            min(keyframes.shapes[index][0], first.full_shape[0]) > len(first.image) for index in keyframes.references
        ):
            frames = attach_correspondences(frames, keyframes.references, self._motion)
        if keyframes.layers:
            frames = attach_correspondences(frames, keyframes.layers, self._motion)
        yield from frames

    @torch.no_grad()
    def composite_gops(self, gops: Iterable[GeneratedGop]) -> Iterator[OutputFrame]:
        """Each GoP is emptied as it is composited, which frees its source frames."""
        for previous, generated in gops:
            retouches = self._propagate_retouches(
                [
                    *([(previous, previous.image)] if previous else []),
                    *((frame, output.image) for frame, output in generated),
                ]
            )
            while generated:
                frame, output = generated.popleft()
                image = self._render_background(frame, output.image, retouches.pop(frame.index, []))
                yield replace(output, image=self._composite_layers(frame, image))

    def _render_background(self, frame: SourceFrame, image: np.ndarray, retouches: list[Retouch]) -> np.ndarray:
        if self._keyframes.overrides_output(frame.index):
            return self._load_override(frame)
        image = self._upscale_frame(frame, image)
        for difference, correspondence, weight in retouches:
            difference = warp_retouch(frame, difference, correspondence) * np.float32(weight)
            image = _restore_unedited_pixels(frame, cv2.add(image, difference, dtype=cv2.CV_8U))
        return image

    def _upscale_frame(self, frame: SourceFrame, image: np.ndarray) -> np.ndarray:
        if not frame.is_edited and frame.original is not None:
            return frame.original
        return frame.to_output_size(self._details.restore_detail(frame, image, has_generated_pixels=self._has_painter))

    def _load_override(self, frame: SourceFrame) -> np.ndarray:
        return _restore_unedited_pixels(frame, resize_image(self._keyframes.opaque[frame.index], frame.full_shape))

    def _propagate_retouches(self, gop: Sequence[tuple[SourceFrame, np.ndarray]]) -> dict[int, list[Retouch]]:
        """By frame index. Each retouch fades out linearly toward the adjacent overridden frames or keyframes."""
        keyframes, retouches = self._keyframes, defaultdict(list)
        anchors = [
            position
            for position, (frame, _) in enumerate(gop)
            if position in (0, len(gop) - 1) or keyframes.overrides_output(frame.index)
        ]
        for before, position, after in zip([0, *anchors], anchors, [*anchors[1:], anchors[-1]], strict=False):
            frame, image = gop[position]
            usage = keyframes.usages.get(frame.index)
            if usage not in (KeyframeUsage.REPLAYED_KEYFRAME, KeyframeUsage.RETOUCH):
                continue
            user_image = keyframes.opaque[frame.index]
            if usage is KeyframeUsage.REPLAYED_KEYFRAME:
                image = to_image(recover_stylized_frame(frame, user_image, self._motion.get_pixels(frame)))
            difference = self._load_override(frame).astype(np.int16) - self._upscale_frame(frame, image)
            for targets in (gop[before + 1 : position][::-1], gop[position + 1 : after]) if difference.any() else ():
                tracker = KeyframeTracker(frame, user_image, self._motion)
                for distance, (target, _) in enumerate(targets, 1):
                    retouches[target.index].append(
                        Retouch(difference, tracker(target), 1 - distance / (len(targets) + 1))
                    )
        return retouches

    def _composite_layers(self, frame: SourceFrame, image: np.ndarray) -> np.ndarray:
        if self._layer_only:
            image = np.zeros((*image.shape[:2], 4), np.uint8)
        if (rendered := self._layers.render_layers(frame)) is None:
            return image
        layer, window = rendered
        if frame.layer_mask is not None:
            layer = layer * (frame.layer_mask[window][..., None] / np.float32(255))
        (color, alpha), image = np.split(layer, [3], axis=2), image.copy()
        if self._layer_only:
            image[window] = (255 * np.dstack([color / alpha.clip(min=1e-6), alpha])).round()
        else:
            image[window] = (255 * color + (1 - alpha) * image[window]).round()
        return image


def _restore_unedited_pixels(frame: SourceFrame, image: np.ndarray) -> np.ndarray:
    if frame.edit_mask is None or frame.original is None:
        return image
    return np.where(frame.edit_mask[..., None] > 0, image, frame.original)
