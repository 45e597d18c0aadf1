"""Tracking a user image through its whole shot, so that each frame samples it with a single warp."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor

from ..flow.alignment import FlowRefiner, is_similar
from ..flow.camera import compare_motion_fit, find_textureless_background, zero_static_flow
from ..flow.distortion import compute_warp_validity
from ..flow.field import FlowField
from ..footage.source_frames import KeyframeCorrespondence, SourceFrame
from ..ops.filters import box_blur, fill_push_pull, gaussian_blur
from ..ops.illumination import (
    MAX_ILLUMINATION_RESIDUAL,
    ColorTransform,
    compute_illumination_residual,
    compute_prediction_error,
    estimate_illumination,
)
from ..ops.images import resize_image
from ..ops.warping import compute_residual, is_in_bounds, warp_backward
from ..propagation.backward_references import run_backward_passes
from ..propagation.motion import MotionEstimator
from .occluders import dilate_array
from .surface import COMPONENT_FLOW_RADIUS, SurfaceObservation, SurfaceTracker

COMPONENT_MERGE_DISTANCE = 8  # pixels; closer parts of a layer, such as the letters of a word, form one component
LARGE_COMPONENT_FRACTION = 0.12  # of the frame; a larger component may span several objects, and uses the dense flow
MAX_SURFACE_DEVIATION = 2.0  # pixels between a large component's surface model and the dense flow
MAX_DEVIATING_FRACTION = 0.05  # of a component that is one surface; walls give under 0.03, and walking animals more
BACKGROUND_CELL_SIZE = 4  # pixels
OCCLUSION_ERROR = 0.012  # squared: at 28 of 255 levels, the flow has reached a different object


def attach_correspondences(
    frames: Iterable[SourceFrame], images: Mapping[int, np.ndarray], motion: MotionEstimator
) -> Iterator[SourceFrame]:
    """Add to each frame its correspondences with the previous and the next of `images` in its shot."""

    def track_backward(
        keyframe: SourceFrame, earlier: Iterator[SourceFrame], _: int
    ) -> Iterator[KeyframeCorrespondence]:
        return map(KeyframeTracker(keyframe, images[keyframe.index], motion), earlier)

    tracker = None
    for frame, next_correspondence in run_backward_passes(frames, images, track_backward):
        if frame.index in images:
            tracker = KeyframeTracker(frame, images[frame.index], motion)
        elif frame.index == frame.shot.start:
            tracker = None
        correspondences = filter(None, (None if tracker is None else tracker(frame), next_correspondence))
        yield replace(frame, correspondences=(*frame.correspondences, *correspondences))


class KeyframeTracker:
    """Call it on consecutive frames, in order of increasing distance from the keyframe."""

    def __init__(self, keyframe: SourceFrame, image: np.ndarray, motion: MotionEstimator) -> None:
        self._motion, self._keyframe_index, self._previous = motion, keyframe.index, keyframe
        self._reference = reference = motion.get_flow_inputs(keyframe)
        self._accumulated = FlowField(0 * reference[:, :2], torch.ones_like(reference[:, :1]))
        self._small_surfaces: list[SurfaceTracker] = []
        # Each with its mask [1,1,h,w], which becomes None once the component stops moving as one surface.
        self._large_surfaces: dict[SurfaceTracker, Tensor | None] = {}
        uses_dense_flow = np.full(reference.shape[-2:], image.shape[2] == 3)
        background, _ = find_textureless_background(reference, self._accumulated.flow, BACKGROUND_CELL_SIZE)
        for component in _split_layer(image[..., 3], uses_dense_flow.shape) if image.shape[2] == 4 else ():
            surface = SurfaceTracker(to_channels_last(reference), component, background[0, 0].cpu().numpy())
            if component.mean() > LARGE_COMPONENT_FRACTION:
                self._large_surfaces[surface] = _to_channels_first(component[..., None], reference)
                uses_dense_flow |= dilate_array(component, COMPONENT_FLOW_RADIUS)
            else:
                self._small_surfaces.append(surface)
        self._dense_flow_mask = _to_channels_first(uses_dense_flow[..., None], reference)

    def __call__(self, frame: SourceFrame) -> KeyframeCorrespondence:
        motion, reference = self._motion, self._reference
        if frame.index == self._keyframe_index:
            identity = to_channels_last(torch.cat(self._accumulated, dim=1))
            return self._make_correspondence(identity, self._accumulated.visibility, ColorTransform.identity(reference))
        source, (backward, forward) = motion.get_flow_inputs(frame), motion.estimate_pair(frame, self._previous)
        chained = backward.compose(self._accumulated)
        # A flash must not change the trackers' state.
        small_surfaces = deepcopy(self._small_surfaces) if frame.is_flash else self._small_surfaces
        large_surfaces = {} if frame.is_flash else self._large_surfaces
        if small_surfaces or large_surfaces:
            illumination = estimate_illumination(source, warp_backward(reference, chained.flow), chained.visibility)
            camera_flow = _estimate_layer_camera_flow(motion.get_flow_inputs(self._previous), source, forward.flow)
            maps = illumination.invert()(source), forward.flow, backward.flow, camera_flow
            observation = SurfaceObservation(*map(to_channels_last, maps))
            for surface in (*small_surfaces, *large_surfaces):
                surface.update(observation)
        field, illumination = self._refine_field(source, chained)
        if not frame.is_flash:
            self._previous, self._accumulated = frame, field
        dense_visibility = field.visibility * warp_backward(self._dense_flow_mask, field.flow)
        result = to_channels_last(torch.cat([field.flow, dense_visibility], dim=1))
        for surface, mask in large_surfaces.items():
            if mask is not None and not self._apply_surface(result, surface, mask, illumination.invert()(source)):
                large_surfaces[surface] = None
        for surface in small_surfaces:
            surface.render_field(result)
        return self._make_correspondence(result, field.visibility, illumination)

    def _apply_surface(self, dense: np.ndarray, surface: SurfaceTracker, mask: Tensor, source: Tensor) -> bool:
        """Write `surface` into the field `dense` [h,w,3] where it fits as well. Return False if too much deviates."""
        modeled = dense * np.float32([1, 1, 0])
        surface.render_field(modeled)
        flows = [_to_channels_first(field[..., :2], source) for field in (modeled, dense)]
        errors = (compute_prediction_error(source, warp_backward(self._reference, flow)) for flow in flows)
        is_worse = to_channels_last(compare_motion_fit(*errors)) < 0.5
        deviates = is_worse & (
            np.linalg.norm((modeled - dense)[..., :2], axis=2, keepdims=True) > MAX_SURFACE_DEVIATION
        )
        tracked = to_channels_last(warp_backward(mask, flows[1])) * dense[..., 2:]
        if (tracked * (deviates | (modeled[..., 2:] == 0))).sum() > MAX_DEVIATING_FRACTION * tracked.sum():
            return False
        np.copyto(dense, modeled, where=modeled[..., 2:] > dense[..., 2:] * is_worse)
        return True

    def _make_correspondence(
        self, field: np.ndarray, visibility: Tensor, illumination: ColorTransform
    ) -> KeyframeCorrespondence:
        return KeyframeCorrespondence(
            self._keyframe_index,
            field.transpose(2, 0, 1)[None].copy(),
            np.maximum(field[..., 2], visibility[0, 0].cpu().numpy()),
            torch.cat(illumination).view(2, 3).cpu().numpy(),
        )

    def _refine_field(self, source: Tensor, chained: FlowField) -> tuple[FlowField, ColorTransform]:
        """Remove the drift from `chained`, and restore the visibility of disoccluded pixels."""
        visibility = (chained.visibility > 0.75).float()
        # The accumulated flow of an occluded pixel is the occluder's. Its surface's motion is a better estimate.
        estimate = torch.cat([fill_push_pull(chained.flow, visibility), 0 * visibility], dim=1)
        if self._large_surfaces:
            rendered = to_channels_last(estimate)
            for surface in self._large_surfaces:
                surface.render_field(rendered)
            estimate = _to_channels_first(rendered, source)
        initial = FlowField(estimate[:, :2].lerp(chained.flow, visibility), visibility)
        refiner = FlowRefiner(source, self._reference, initial.flow, passes=1)
        flow, visibility = refiner.finish(refiner.refine(initial))
        warped = warp_backward(self._reference, flow, "bicubic")
        illumination = estimate_illumination(source, warped, visibility)
        warped = illumination(warped)
        is_reacquired = is_similar(
            source - compute_illumination_residual(source - warped, MAX_ILLUMINATION_RESIDUAL), warped
        )
        matches = gaussian_blur(compute_prediction_error(source, warped), 1.0) < OCCLUSION_ERROR
        is_visible = box_blur(visibility.maximum(is_reacquired) * matches * compute_warp_validity(flow), 2) > 0.5
        return FlowField(flow, (is_visible & is_in_bounds(flow)).float()), illumination


def _estimate_layer_camera_flow(frame: Tensor, next_frame: Tensor, flow: Tensor) -> Tensor:
    """Exactly zero on unchanged pixels under a static camera. Otherwise a layer on a wall would jitter."""
    errors = (compute_residual(frame, image) for image in (next_frame, warp_backward(next_frame, flow)))
    flow = zero_static_flow(flow, *errors)
    return find_textureless_background(frame, flow, BACKGROUND_CELL_SIZE)[1] * (flow != 0).any(dim=1, keepdim=True)


def _split_layer(alpha: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The connected components of a layer, each as a bool mask of `shape`."""
    mask = resize_image((alpha > 0).astype(np.float32), shape, cv2.INTER_LINEAR) > 0
    count, labels = cv2.connectedComponents(dilate_array(mask, COMPONENT_MERGE_DISTANCE // 2).astype(np.uint8))
    return [mask & (labels == label) for label in range(1, count)]


def to_channels_last(maps: Tensor) -> np.ndarray:
    return maps[0].permute(1, 2, 0).contiguous().cpu().numpy()


def _to_channels_first(maps: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(maps).to(like).permute(2, 0, 1)[None]
