"""The inpainting mask: the pixels that motion compensation cannot predict."""

import torch.nn.functional as F
from torch import Tensor

from ..ops.filters import gaussian_blur
from ..ops.illumination import compute_prediction_error
from ..ops.warping import compute_residual
from .presets import PresetComponent
from .warped_frame import WarpedFrame


class InpaintMasker(PresetComponent):
    """The paper's test O − αR > threshold. `RepaintMasker`, its pipeline component, documents `config`."""

    def compute_inpaint_mask(self, source: Tensor, prediction: WarpedFrame) -> Tensor:
        """Bool [B,1,H,W], True where `prediction` does not match `source` [B,3,H,W]."""
        config, (_, warped_source, visibility) = self.config, prediction
        # A blur alone would keep each occlusion's edge in position and close thin ones. Doubling it dilates them.
        visibility = visibility.minimum(2 * gaussian_blur(visibility, config["occlusion_blur"]) - 1)
        if config["sheen"]:
            error = compute_prediction_error(source, warped_source, config["sheen"])
        else:
            error = compute_residual(source, warped_source)
        return visibility - config["alpha"] * gaussian_blur(error, config["residual_blur"]) <= config["threshold"]

    @staticmethod
    def compute_latent_mask(inpaint_mask: Tensor, cell_size: int) -> Tensor:
        """Downsample bool [B,1,H,W] by `cell_size`. As in the paper, a cell is kept only if all its pixels are."""
        return F.max_pool2d(inpaint_mask.float(), cell_size) > 0
