"""The default painter: patch-based synthesis from the user's keyframes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..footage.exposure import measure_exposures
from ..footage.source_frames import SourceFrame
from ..ops.filters import box_blur, dilate_mask, downsample_map, feather_mask, gaussian_blur, resize_like
from ..ops.images import compute_bounding_window, to_image, to_tensor
from ..ops.patch_match import GuidedImage, PatchTable, build_patch_pyramid, synthesize_patches
from .painter import PainterTraits, PaintRequest, compute_generation_mask
from .presets import Preset

SYNTHESIS_MARGIN = 16  # pixels of context around the holes
NEIGHBORHOOD_GRID_SIZE = 48  # cells along the longer side; the mean color of 3×3 cells is a guide
NEIGHBORHOOD_GUIDE_WEIGHT = 0.7  # distinguishes objects of the same color
HEIGHT_GUIDE_WEIGHT = 0.6  # keeps the sky's texture off a road of the same color
EDIT_GUIDE_WEIGHT = 3.0  # dominant, since a keyframe may be unpainted outside its mask
OUTLIER_GUIDE_WEIGHT = 0.5  # keeps a painted logo from being copied onto similar surfaces
OUTLIER_RADIUS = 4  # pixels: wider than a brush stroke, and narrower than a logo
OUTLIER_RATIO = 3  # of a pixel's residual from the linear color map to the median residual
EXPOSURE_DEAD_ZONE = 0.03  # a smaller log gain may be drift, and is ignored; twice this applies fully
SOURCE_RESIDUAL_SIGMA = 0.7  # pixels; suppresses sensor noise
SYNTHESIS_TOLERANCE = 4  # of the error thresholds, since warped artwork under a reflection is better than patches
SYNTHESIS_THRESHOLD = -0.1  # of the inpainting mask: a pixel is kept while it is at least half visible
COLOR_MAP_RIDGE = 1e-4  # regularizes color directions in which the keyframe barely varies


def adapt_preset_for_synthesis(preset: Preset) -> Preset:
    """Raise the error thresholds. Those of the paper's method are already high."""
    if not preset.track_source_changes:
        return preset
    masker = {**preset.masker, "alpha": preset.masker["alpha"] / SYNTHESIS_TOLERANCE, "threshold": SYNTHESIS_THRESHOLD}
    return replace(preset, masker=masker, tolerance=SYNTHESIS_TOLERANCE)


class PatchPainter:
    traits = PainterTraits(is_aligned=True)

    def __init__(self, keyframes: Mapping[int, np.ndarray], device: torch.device) -> None:
        self._keyframes, self._device = keyframes, device
        self._keyframe_sources: dict[int, SourceFrame] = {}
        self._exposures: dict[int, Tensor] = {}
        self._get_exemplar = lru_cache(maxsize=2)(self._build_exemplar)

    def observe_frames(self, frames: Iterable[SourceFrame]) -> Iterator[SourceFrame]:
        """Record exposures and keyframe sources. The engine reads a shot's next keyframe before any request."""
        for frame, exposure in measure_exposures(frames):
            self._exposures[frame.index] = exposure.to(self._device)
            if frame.index in self._keyframes:
                self._keyframe_sources[frame.index] = frame
            yield frame

    def __call__(self, request: PaintRequest) -> np.ndarray:
        window = (..., *compute_bounding_window(request.mask, SYNTHESIS_MARGIN))
        source, canvas = (to_tensor(image, self._device) for image in (request.source, request.canvas))
        holes, edit_mask = (
            torch.tensor(mask, device=self._device)[None, None] for mask in (request.mask, request.edit)
        )
        self._exposures = {
            index: exposure
            for index, exposure in self._exposures.items()
            if index >= request.gop_start or index in self._keyframe_sources
        }
        holes, results, weights = holes[window], [], []
        search_mask = dilate_mask(holes, 1)
        for index in self._find_adjacent_keyframes(request):
            exemplar, color_map = self._get_exemplar(index)
            # Patches are compared at the keyframe's exposure.
            gain = self._exposures[request.index] / self._exposures[index]
            gain = gain.pow(gain.log().abs().max().div(EXPOSURE_DEAD_ZONE).sub(1).clamp(0, 1))
            guide = source / gain
            context = _build_context_guides(guide, edit_mask, 0 * edit_mask)
            target = GuidedImage(*(maps[window] for maps in (guide, canvas / gain, context)))
            stylized, matched_guide = synthesize_patches(exemplar, target, search_mask)
            # No patch may match a new pose, so the source's residual is added through the color map.
            residual = gaussian_blur((guide[window] - matched_guide) * search_mask, SOURCE_RESIDUAL_SIGMA)
            results.append(gain * (stylized + _apply_color_map(residual, color_map)))
            weights.append(1 / abs(index - request.index))
        stylized = results[0].lerp(results[-1], weights[-1] / sum(weights))
        canvas[window] = canvas[window].lerp(stylized, feather_mask(holes, 2))
        return to_image(canvas)

    def _find_adjacent_keyframes(self, request: PaintRequest) -> list[int]:
        indices = [index for index, frame in self._keyframe_sources.items() if frame.shot.start == request.shot.start]
        if not indices:
            raise ValueError(
                f"The shot that starts at frame {request.shot.start} has no keyframe. Paint one of its frames, "
                "or pass a prompt or a painter."
            )
        before = [index for index in indices if index < request.index]
        return before[-1:] + indices[len(before) :][:1]

    def _build_exemplar(self, index: int) -> tuple[list[PatchTable], Tensor]:
        """Return a keyframe's patch pyramid, and the [3,3] linear map from its source colors to its stylized ones."""
        frame = self._keyframe_sources[index]
        images = frame.image, frame.to_processing_size(self._keyframes[index])
        source, stylized = (to_tensor(image, self._device) for image in images)
        edit_mask = compute_generation_mask(frame, source)
        colors = box_blur(torch.cat([source, stylized], dim=1), 2)
        covariance = colors[0].flatten(1).cov(correction=0, aweights=edit_mask.flatten() + 1e-6)
        ridge = COLOR_MAP_RIDGE * torch.eye(3).to(covariance)
        color_map = torch.linalg.solve(covariance[:3, :3] + ridge, covariance[:3, 3:])
        outliers = _score_color_outliers(stylized - _apply_color_map(source, color_map), edit_mask)
        context = _build_context_guides(source, edit_mask, outliers)
        return build_patch_pyramid(GuidedImage(source, stylized, context)), color_map


def _apply_color_map(image: Tensor, color_map: Tensor) -> Tensor:
    return torch.einsum("gp,bghw->bphw", color_map, image)


def _score_color_outliers(residual: Tensor, edit_mask: Tensor) -> Tensor:
    """[1,1,H,W]: positive where the color map's `residual` [1,3,H,W] is far above its median."""
    residual = residual - residual[..., edit_mask[0, 0]].mean(dim=2)[..., None, None]
    distance = box_blur(residual.square().mean(dim=1, keepdim=True), OUTLIER_RADIUS).sqrt()
    return (distance - OUTLIER_RATIO * distance[edit_mask].median()).clamp(min=0).nan_to_num()


def _build_context_guides(source: Tensor, edit_mask: Tensor, outliers: Tensor) -> Tensor:
    cell_size = max(1, max(source.shape[-2:]) // NEIGHBORHOOD_GRID_SIZE)
    neighborhood = NEIGHBORHOOD_GUIDE_WEIGHT * resize_like(box_blur(downsample_map(source, cell_size), 1), source)
    height = HEIGHT_GUIDE_WEIGHT * torch.linspace(0, 1, source.shape[2], device=source.device)[:, None].expand_as(
        edit_mask
    )
    return torch.cat([neighborhood, height, EDIT_GUIDE_WEIGHT * edit_mask, OUTLIER_GUIDE_WEIGHT * outliers], dim=1)
