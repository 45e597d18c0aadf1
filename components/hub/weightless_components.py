"""Wraps the engine's classes as diffusers components, so that a pipeline saves, pushes and loads their configs."""

from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config

from ..flow.dis import DisEstimator
from ..propagation.fusion import FusionWeighting
from ..propagation.inpaint_mask import InpaintMasker
from ..storage.manifest import wrap_with_overwrite_check


class WeightlessComponent(SchedulerMixin, ConfigMixin):
    """SchedulerMixin is the base class through which diffusers saves and loads a component without weights."""

    config_name = "config.json"
    save_config = wrap_with_overwrite_check(ConfigMixin.save_config)  # the only method that `save_pretrained` calls


class DisFlow(DisEstimator, WeightlessComponent):
    """Dense inverse search (Kroeger et al., 2016) on the CPU. The defaults are OpenCV's medium preset.

    Args:
        finest_scale: The last pyramid level searched: 0 is full resolution, 1 is half.
        patch_stride: Pixels between the 8×8 patches that are matched.
    """

    @register_to_config
    def __init__(self, finest_scale: int = 1, patch_stride: int = 3) -> None:
        pass


class RepaintMasker(InpaintMasker, WeightlessComponent):
    """The paper's inpainting mask: a pixel is reused where O − αR > threshold. None selects the preset's value.

    Args:
        alpha: The weight of the residual R, the squared error of the warped source.
        threshold: The minimum score of a reused pixel.
        occlusion_blur: The σ, in pixels, of the Gaussian that dilates the holes of the occlusion map O.
        residual_blur: The σ of the Gaussian that smooths R, so that sensor noise does not speckle the mask.
        sheen: The largest low-frequency illumination residual, in [0, 1], that R ignores, along with sensor noise.
            0 gives the paper's R.
    """

    @register_to_config
    def __init__(
        self,
        alpha: float | None = None,
        threshold: float | None = None,
        occlusion_blur: float | None = None,
        residual_blur: float | None = None,
        sheen: float | None = None,
    ) -> None:
        pass


class FrameFusion(FusionWeighting, WeightlessComponent):
    """The paper's B-frame fusion: a softmax of O − β·255²·R over the references. None selects the preset's value.

    Args:
        beta: The weight of the residual R relative to the occlusion map O.
        temperature: The softmax's τ.
        time_weight: 1 weights references of equal error by inverse temporal distance. 0 disables this.
        fit: How strongly the smoothed prediction error lowers a reference's weight. 0 disables this, the smoothing
            of the weights and error concealment.
    """

    @register_to_config
    def __init__(
        self,
        beta: float | None = None,
        temperature: float | None = None,
        time_weight: float | None = None,
        fit: float | None = None,
    ) -> None:
        pass
