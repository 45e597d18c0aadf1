"""The weights with which the motion-compensated predictions of a B-frame are fused."""

from torch import Tensor

from ..ops.filters import downsample_map, fill_push_pull, gaussian_blur, resize_like
from ..ops.warping import compute_residual
from .error_model import PredictionErrors
from .presets import PresetComponent
from .warped_frame import WarpedFrame

FUSION_SIGMA = 2.0  # pixels at the flow resolution; unsmoothed weights would select references per pixel, as speckle
MAX_FUSION_ERROR = 4.0  # beyond this, predictions are equally wrong, and are averaged
FUSION_ERROR_WEIGHT = 6.0  # the log weight that a unit of error costs at `fit=1`
CROSS_FADE_TEMPERATURE = 0.3  # low enough that an occluded reference has little weight in a cross-fade
STYLE_GRID_SIZE = 24  # cells along the longer side, in which the colors of two styles are compared


def compute_fusion_error(errors: PredictionErrors) -> Tensor:
    return gaussian_blur((errors.detail + errors.geometry).clamp_(max=MAX_FUSION_ERROR), FUSION_SIGMA)


class FusionWeighting(PresetComponent):
    """The weights of the references of a B-frame. `FrameFusion`, its pipeline component, documents `config`."""

    def for_cross_fade(self) -> "FusionWeighting":
        """Weight two styles by time. The residual would select one of them per pixel, which speckles."""
        temperature = min(self.config["temperature"], CROSS_FADE_TEMPERATURE)
        return FusionWeighting(beta=0.0, temperature=temperature, time_weight=1.0, fit=self.config["fit"])

    def compute_log_weight(self, source: Tensor, prediction: WarpedFrame, error: Tensor, distance: Tensor) -> Tensor:
        """`prediction` of `source` [B,3,h,w] has the fusion `error`, and is from `distance` [B,1,1,1] frames away."""
        config, score = self.config, prediction.visibility - 1
        if config["beta"]:
            score -= config["beta"] * 255**2 * compute_residual(source, prediction.warped_source)
        score = score / config["temperature"]
        if config["fit"]:
            score = gaussian_blur(score, FUSION_SIGMA) - config["fit"] * FUSION_ERROR_WEIGHT * error
        return score - config["time_weight"] * distance.log()


def estimate_style_difference(difference: Tensor, is_valid: Tensor) -> Tensor:
    """The low frequencies of the `difference` [B,3,H,W] of two styles, extrapolated from `is_valid` [B,1,H,W].

    Adding a fraction of it where only one prediction is valid keeps a cross-fade uniform over the frame.
    """
    cell_size = max(1, max(is_valid.shape[-2:]) // STYLE_GRID_SIZE)
    difference, weights = downsample_map(difference * is_valid, cell_size), downsample_map(is_valid, cell_size)
    return resize_like(fill_push_pull(difference / weights.clamp(min=1e-3), (2 * weights - 0.5).clamp(0, 1)), is_valid)
