"""Frame-to-frame mask propagation.

Optical flow is oversmoothed at object boundaries, so a warped mask loses thin parts and leaks into the background.
Where object and background move differently, pixels are therefore reclassified by position, color and motion.
"""

import torch
from torch import Tensor

from ..components.flow.estimator import FlowEstimator
from ..components.ops.filters import box_blur, fill_push_pull, gaussian_blur
from ..components.ops.warping import compute_residual, oversample_map, warp_backward, warp_oversampled
from .color_histogram import compute_bin_indices, compute_histograms

WINDOW_MARGIN = 40  # pixels of background around the object's bounding box
BILINEAR_WEIGHT = 0.3  # when repeated, the oversampled warp alone rings and the bilinear warp alone blurs the mask

# DIS overestimates subpixel motion by up to 20%. To limit drift, the reference frame is held during slow motion.
MIN_DISPLACEMENT = 1.5  # pixels of motion at which the current frame becomes the reference
MIN_MOVING_FRACTION = 0.02  # of the window that must exceed MIN_DISPLACEMENT; fewer pixels may be flow outliers
MAX_REFERENCE_AGE = 12  # frames

# Flow is sampled where the mean probability within a radius in pixels passes a threshold. The background radius is
# larger because the estimator extends the object's flow far into the background.
OBJECT_THRESHOLD, OBJECT_RADIUS = 0.95, 1
BACKGROUND_THRESHOLD, BACKGROUND_RADIUS = 0.05, 10
RELATIVE_MOTION_RADIUS = 4  # pixels over which object flow and background flow are compared
RELATIVE_MOTION_MIDPOINT = 0.2  # squared flow difference in pixels at which the update weight is 0.5
MIN_UPDATE_WEIGHT = 0.05  # applies under uniform motion, where it cancels the blur of the warps

# The cues are summed as logits for the object class. Clamping prevents a single cue from dominating.
POSITION_WEIGHT = 2.0
POSITION_SIGMA = 1.5  # uncertainty of the boundary, in pixels
COLOR_WEIGHT, MAX_COLOR_LOGIT = 1.0, 3
RESIDUAL_WEIGHT, MAX_RESIDUAL_LOGIT = 0.6, 2
LEAKAGE_WEIGHT = 2.0
LEAKAGE_FRACTION = 0.1  # of the object's median squared relative motion, below which a pixel counts as leakage
LOGIT_GAIN = 4  # limits the boundary to a width of about one pixel
HISTOGRAM_PSEUDOCOUNT = 0.02  # per bin, so that an unseen color has logit 0
RESIDUAL_NOISE_FLOOR = 1e-4  # squared error
RECENT_HISTOGRAM_WEIGHT = 0.2  # relative to the annotated frame's histogram, the only one with a known correct mask
HISTOGRAM_UPDATE_RATE = 0.2  # of the exponential moving average over recent frames

SMALL_OBJECT_AREA = 80 * 80  # pixels; above it, the maximum logit bias falls quadratically
MAX_LOGIT_BIAS, BIAS_CANDIDATE_COUNT = 2.0, 17  # below MAX_COLOR_LOGIT, so that a clear color mismatch is still removed

DIFFUSION_STEPS = 8  # smooths the logits over about three pixels
EDGE_SENSITIVITY = 20  # a color difference of 1 / EDGE_SENSITIVITY reduces the conductance by a factor of e


class MaskTracker:
    """Images are [1,3,H,W] in [0, 1]. Probabilities are [1,1,H,W] in [0, 1], with 1 on the object."""

    def __init__(self, image: Tensor, probability: Tensor, estimator: FlowEstimator) -> None:
        self.reference, self.probability, self.estimator = image, probability, estimator
        self.reference_age, self.initial_area = 0, probability.sum()
        window = _compute_window(probability)
        bins = compute_bin_indices(image[window], probability[window])
        self.initial_histograms = self.recent_histograms = compute_histograms(bins, probability[window])

    def track_frame(self, image: Tensor) -> Tensor:
        """Return the object probability for the next frame."""
        flow = self.estimator.estimate(image, self.reference)
        probability = warp_oversampled(oversample_map(self.probability), flow)
        probability = probability.lerp(warp_backward(self.probability, flow), BILINEAR_WEIGHT).clamp_(0, 1)
        window = _compute_window(probability.maximum(self.probability))
        if probability.max() > 0.5:
            crops = (tensor[window] for tensor in (image, self.reference, flow, probability, self.probability))
            probability[window] = self._refine_mask(*crops)
        self.reference_age += 1
        moving_fraction = (flow[window].abs().amax(dim=1) > MIN_DISPLACEMENT).float().mean()
        if self.reference_age == MAX_REFERENCE_AGE or moving_fraction > MIN_MOVING_FRACTION:
            self.reference, self.probability, self.reference_age = image, probability, 0
        return probability

    def _refine_mask(self, image: Tensor, reference: Tensor, flow: Tensor, warped: Tensor, prior: Tensor) -> Tensor:
        """`prior` is the probability in `reference`, and `warped` is `prior` warped by `flow`."""
        # Extrapolate the flow of both regions across the boundary.
        object_flow = fill_push_pull(flow, (box_blur(warped, OBJECT_RADIUS) > OBJECT_THRESHOLD).float())
        background_flow = fill_push_pull(flow, (box_blur(warped, BACKGROUND_RADIUS) < BACKGROUND_THRESHOLD).float())
        relative_motion = (flow - background_flow).square().sum(dim=1, keepdim=True)

        bins = compute_bin_indices(image, warped)
        histograms = self.initial_histograms.lerp(self.recent_histograms, RECENT_HISTOGRAM_WEIGHT)
        object_count, background_count = histograms[:, bins] + HISTOGRAM_PSEUDOCOUNT
        object_error, background_error = (
            box_blur(compute_residual(image, warp_backward(reference, region_flow)), 1) + RESIDUAL_NOISE_FLOOR
            for region_flow in (object_flow, background_flow)
        )
        logits = (
            POSITION_WEIGHT * (2 * gaussian_blur(warp_backward(prior, object_flow), POSITION_SIGMA) - 1)
            + COLOR_WEIGHT * (object_count / background_count).log().clamp(-MAX_COLOR_LOGIT, MAX_COLOR_LOGIT)
            + RESIDUAL_WEIGHT * (background_error / object_error).log().clamp(-MAX_RESIDUAL_LOGIT, MAX_RESIDUAL_LOGIT)
            - LEAKAGE_WEIGHT * _compute_leakage(relative_motion, warped)
        )

        # Under uniform motion the flow is reliable, and a mask that is not on an object boundary must not deform.
        region_difference = (object_flow - background_flow).square().sum(dim=1, keepdim=True)
        motion_contrast = box_blur(relative_motion + region_difference, RELATIVE_MOTION_RADIUS)
        weight = (motion_contrast / (motion_contrast + RELATIVE_MOTION_MIDPOINT)).clamp(min=MIN_UPDATE_WEIGHT)
        probability = self._blend_logits(warped, _diffuse_anisotropically(logits, image), weight)
        histograms = compute_histograms(bins, probability)
        self.recent_histograms = self.recent_histograms.lerp(histograms, HISTOGRAM_UPDATE_RATE)
        return probability

    def _blend_logits(self, warped: Tensor, logits: Tensor, weight: Tensor) -> Tensor:
        """Interpolate from `warped` to sigmoid(`logits` + bias) by `weight`, with the bias that best preserves area.

        Smoothing and the background's larger area both erode the mask, so a small mask would vanish without the bias.
        """
        max_bias = MAX_LOGIT_BIAS * (SMALL_OBJECT_AREA / self.initial_area).clamp(max=1) ** 2
        biases = max_bias * torch.linspace(0, 1, BIAS_CANDIDATE_COUNT, device=logits.device).view(-1, 1, 1, 1)
        candidates = warped.lerp((LOGIT_GAIN * (logits + biases)).sigmoid(), weight)
        area_errors = candidates.sum(dim=(1, 2, 3)) - warped.sum().minimum(self.initial_area)
        return candidates[area_errors.abs().argmin()][None]


def _compute_window(probability: Tensor) -> tuple[slice, ...]:
    coordinates = (probability[0, 0] >= probability.max() / 2).nonzero()
    bounds = zip(coordinates.amin(dim=0).tolist(), coordinates.amax(dim=0).tolist(), strict=True)
    slices = (slice(max(0, first - WINDOW_MARGIN), last + WINDOW_MARGIN) for first, last in bounds)
    return slice(None), slice(None), *slices


def _compute_leakage(relative_motion: Tensor, probability: Tensor) -> Tensor:
    """Return a score in [0, 1] for mask pixels that move with the background while most of the mask does not.

    `relative_motion` is [1,1,H,W], the squared distance in pixels between the flow and the background flow.
    """
    median = relative_motion[probability > 0.5].median()
    return probability * (-relative_motion / (LEAKAGE_FRACTION * median + 1e-3)).exp() * median / (median + 1)


def _diffuse_anisotropically(values: Tensor, image: Tensor) -> Tensor:
    """Smooth `values` [1,1,H,W] while preserving the edges of `image`."""
    values = values.clone()
    conductances = {
        axis: 0.5 * (-EDGE_SENSITIVITY * image.diff(dim=axis).square().mean(1, keepdim=True).sqrt()).exp()
        for axis in (3, 2)
    }
    for _ in range(DIFFUSION_STEPS):
        for axis, conductance in conductances.items():
            flux, length = conductance * values.diff(dim=axis), conductance.shape[axis]
            values.narrow(axis, 0, length).add_(flux)
            values.narrow(axis, 1, length).sub_(flux)
    return values
