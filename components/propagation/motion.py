"""Motion estimation between frames and their keyframes, on the source alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby, islice
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from ..flow.alignment import FlowRefiner, is_similar
from ..flow.distortion import compute_warp_validity
from ..flow.estimator import FlowEstimator
from ..flow.field import FlowField
from ..footage.source_frames import SourceFrame, compute_processing_shape
from ..ops.filters import fill_push_pull
from ..ops.illumination import estimate_illumination
from ..ops.warping import compute_visibility, is_in_bounds, warp_backward
from .presets import Preset

MIN_NETWORK_FLOW_AREA = 192 * 112  # pixels; smaller frames leave a flow network too few cells
FLOW_RESOLUTION_AREA = 480 * 270  # at higher resolutions, flow tracks reflections and noise, and distorts the output
TRACKING_BATCH_SIZE = 6  # frames; with more, the planner would track far past the next keyframe
TRACKING_BATCH_AREA = 2_400_000  # pixels per batch, which bounds the memory for large frames

FramePair = tuple[SourceFrame, SourceFrame]


def limit_flow(estimator: FlowEstimator, preset: Preset, shape: tuple[int, ...]) -> FlowEstimator:
    """Apply the preset's `flow_limits` for frames of `shape`."""
    if preset.flow_limits is None:
        return estimator
    scale, iterations = preset.flow_limits
    area = max(MIN_NETWORK_FLOW_AREA, round(scale**2 * shape[0] * shape[1]))
    return estimator.with_limits(max_area=area, iterations=iterations)


class MotionEstimator:
    """Caches the frames on the device, and the flow fields between consecutive frames."""

    def __init__(self, estimator: FlowEstimator, preset: Preset, device: torch.device) -> None:
        self.preset, self.device = preset, device
        self._get_estimator = lru_cache(maxsize=1)(lambda shape: limit_flow(estimator, preset, shape))
        self._uploads: WeakKeyDictionary[SourceFrame, tuple[Tensor, Tensor]] = WeakKeyDictionary()
        self._fields: dict[tuple[int, int], FlowField] = {}

    def get_pixels(self, *frames: SourceFrame) -> Tensor:
        """[B,3,H,W] in [0, 1], at the processing resolution."""
        return torch.cat([self._upload_frame(frame)[0] for frame in frames]) / 255

    def get_flow_inputs(self, *frames: SourceFrame) -> Tensor:
        """[B,3,h,w] in [0, 1], at the flow resolution."""
        return torch.cat([self._upload_frame(frame)[1] for frame in frames])

    def _upload_frame(self, frame: SourceFrame) -> tuple[Tensor, Tensor]:
        if frame not in self._uploads:
            levels = torch.tensor(frame.image, device=self.device).permute(2, 0, 1)[None].contiguous()
            self._uploads[frame] = levels, self.to_flow_resolution(levels / 255)
        return self._uploads[frame]

    def to_flow_resolution(self, images: Tensor) -> Tensor:
        """Downsample [B,C,H,W] by at most 2. With more, flow errors would be visible."""
        height, width = images.shape[-2:]
        shape = compute_processing_shape((height, width), max(FLOW_RESOLUTION_AREA, height * width // 4))
        if not self.preset.refinements or shape == (height, width):
            return images
        return F.interpolate(images, shape, mode="bilinear", antialias=True)

    def evict_before(self, index: int) -> None:
        self._fields = {pair: field for pair, field in self._fields.items() if min(pair) >= index}
        self._uploads = WeakKeyDictionary(
            {frame: data for frame, data in self._uploads.items() if frame.index >= index}
        )

    def _estimate_fields(self, pairs: Sequence[FramePair]) -> dict[tuple[int, int], FlowField]:
        """Call the estimator once, and return both fields of each pair, keyed by frame indices."""
        if not pairs:
            return {}
        frames = sorted({frame for pair in pairs for frame in pair}, key=lambda frame: frame.index)
        # Each pair is in ascending order, so that it has one key in a flow cache.
        rows = [(min(pair), max(pair)) for pair in ([frames.index(frame) for frame in pair] for pair in pairs)]
        forward, backward = self._get_estimator(frames[0].image.shape).estimate_pairs(
            self.get_flow_inputs(*frames), rows
        )
        keys = [(frames[first].index, frames[second].index) for first, second in rows]
        forward_fields = FlowField(forward, compute_visibility(backward)).split_batch()
        backward_fields = FlowField(backward, compute_visibility(forward)).split_batch()
        return dict(zip([*keys, *(key[::-1] for key in keys)], [*forward_fields, *backward_fields], strict=True))

    def _get_fields(self, pairs: Iterable[FramePair], *, cache: bool) -> dict[tuple[int, int], FlowField]:
        """Return the cached fields together with those of `pairs`."""
        missing = [(frame, other) for frame, other in pairs if (frame.index, other.index) not in self._fields]
        fields = self._fields | self._estimate_fields(missing)
        self._fields = fields if cache else self._fields
        return fields

    def estimate_pair(self, frame: SourceFrame, neighbor: SourceFrame) -> tuple[FlowField, FlowField]:
        """The fields from `frame` into `neighbor` and back, at the flow resolution. They are not cached."""
        fields, key = self._get_fields([(frame, neighbor)], cache=False), (frame.index, neighbor.index)
        return self._mask_distortion(fields[key]), self._mask_distortion(fields[key[::-1]])

    def prefetch_flows(self, previous: SourceFrame, frames: Sequence[SourceFrame]) -> None:
        """Estimate and cache, in one batch, the flows from `previous` through `frames`."""
        if self.preset.chain_flows:
            self._get_fields(
                (pair for pair in _pair_with_previous(previous, frames) if not pair[1].is_idle), cache=True
            )

    def track_frames(
        self, keyframe: SourceFrame, frames: Iterable[SourceFrame], *, cache: bool = True
    ) -> Iterator[tuple[SourceFrame, FlowField]]:
        """`track_batches`, one frame at a time and at the processing resolution."""
        for batch, fields in self.track_batches(keyframe, frames, cache=cache):
            for frame, field in zip(batch, fields.split_batch(), strict=True):
                yield frame, field.resize(frame.image.shape[:2])

    def track_batches(
        self, keyframe: SourceFrame, frames: Iterable[SourceFrame], *, cache: bool = True
    ) -> Iterator[tuple[list[SourceFrame], FlowField]]:
        """Yield the fields into `keyframe`, at the flow resolution. `frames` lead away from it, in either direction."""
        previous, accumulated = keyframe, None
        batch_size = min(TRACKING_BATCH_SIZE, max(1, TRACKING_BATCH_AREA // keyframe.image[..., 0].size))
        for is_idle, group in groupby(frames, lambda frame: frame.is_idle or keyframe.is_idle):
            while batch := list(islice(group, batch_size)):
                reference = self.get_flow_inputs(keyframe)
                if is_idle:
                    zeros = reference.new_zeros(()).expand(len(batch), *reference.shape[1:])
                    fields = FlowField(*zeros.split([2, 1], dim=1))
                elif self.preset.chain_flows:
                    pairs = _pair_with_previous(previous, batch)
                    known = self._get_fields(pairs, cache=cache)
                    steps = [known[frame.index, neighbor.index] for frame, neighbor in pairs]
                    chain = partial(_chain_fields, batch, steps, accumulated)
                    fields = self._refine_chain(self.get_flow_inputs(*batch), reference, chain)
                else:
                    direct = self._estimate_fields([(frame, keyframe) for frame in batch])
                    fields = FlowField.concatenate(direct[frame.index, keyframe.index] for frame in batch)
                yield batch, self._mask_distortion(fields)
                for frame, field in zip(batch, fields.split_batch(), strict=True):
                    previous, accumulated = (previous, accumulated) if frame.is_flash else (frame, field)

    def track_paths(self, paths: Sequence[Sequence[SourceFrame]]) -> FlowField:
        """The field from the last frame of each path into its first, at the flow resolution."""
        if not self.preset.chain_flows:
            direct = self._estimate_fields([(path[-1], path[0]) for path in paths])
            return self._mask_distortion(FlowField.concatenate(direct[path[-1].index, path[0].index] for path in paths))
        chained = []
        for first, *others in paths:
            pairs = _pair_with_previous(first, others)
            known = self._get_fields(pairs, cache=True)
            steps = [known[frame.index, neighbor.index] for frame, neighbor in pairs]
            chained.append(_chain_fields(others, steps, None).split_batch()[-1])
        sources, references = (self.get_flow_inputs(*(path[end] for path in paths)) for end in (-1, 0))
        chain = partial(_refine_field, FlowField.concatenate(chained))
        return self._mask_distortion(self._refine_chain(sources, references, chain))

    def _refine_chain(self, sources: Tensor, reference: Tensor, chain: Callable[..., FlowField]) -> FlowField:
        """Remove the drift from the fields of `sources` [B,3,h,w] into `reference` that `chain` composes."""
        field = chain()
        if self.preset.refinements:
            refiner = FlowRefiner(sources, reference, field.flow, self.preset.refinements)
            field = refiner.finish(chain(refiner.refine))
        return field._replace(visibility=field.visibility * is_in_bounds(field.flow))

    def _mask_distortion(self, field: FlowField) -> FlowField:
        if not self.preset.refinements:
            return field
        return field._replace(visibility=field.visibility * compute_warp_validity(field.flow))

    def reacquire_reference(self, frame: SourceFrame, chained: FlowField, reference: Tensor) -> FlowField:
        """Refine the field from `frame` into an older `reference` [1,3,H,W], restoring disoccluded pixels."""
        source, reference = self.get_flow_inputs(frame), self.to_flow_resolution(reference)
        flow, visibility = chained.resize(source.shape[-2:])
        visibility = (visibility > 0.75).float()
        # The accumulated flow of an occluded pixel is the occluder's. The surrounding flow is a better estimate.
        initial = FlowField(fill_push_pull(flow, visibility), visibility)
        flow, visibility = self._refine_chain(source, reference, partial(_refine_field, initial))
        warped = warp_backward(reference, flow, "bicubic")
        is_reacquired = is_similar(source, estimate_illumination(source, warped, visibility)(warped))
        field = FlowField(flow, visibility.maximum(is_reacquired & is_in_bounds(flow)))
        return self._mask_distortion(field).resize(frame.image.shape[:2])


def _pair_with_previous(previous: SourceFrame, frames: Iterable[SourceFrame]) -> list[FramePair]:
    """Pair each frame with the last one before it that is not a flash."""
    pairs = []
    for frame in frames:
        pairs.append((frame, previous))
        previous = previous if frame.is_flash else frame
    return pairs


def _refine_field(field: FlowField, refine: Callable[[FlowField], FlowField] = lambda field: field) -> FlowField:
    return refine(field)


def _chain_fields(
    frames: Sequence[SourceFrame],
    steps: Sequence[FlowField],
    accumulated: FlowField | None,
    refine: Callable[[FlowField], FlowField] = lambda field: field,
) -> FlowField:
    """Compose each frame's field in `steps` with the `accumulated` field of the frames before it."""
    fields = []
    for frame, step in zip(frames, steps, strict=True):
        fields.append(refine(step if accumulated is None else step.compose(accumulated)))
        accumulated = accumulated if frame.is_flash else fields[-1]
    return FlowField.concatenate(fields)
