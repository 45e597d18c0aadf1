"""RAFT (Teed and Deng, ECCV 2020), from torchvision's layers and weights."""

from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from diffusers.configuration_utils import register_to_config
from torch import Tensor
from torchvision.models.optical_flow import Raft_Large_Weights, raft_large

from .checkpoints import read_flow_checkpoint
from .network import (
    FLOW_MAX_AREA,
    FLOW_TOLERANCE,
    NetworkFlow,
    has_flow_converged,
    make_cell_grid,
    sample_cost_windows,
    upsample_convex,
)

RAFT_LARGE_URL = Raft_Large_Weights.DEFAULT.url
RAFT_DOWNLOAD_HINT = (
    "Download the file manually and pass `flow=RaftFlow.from_torchvision(path)`, use a local FlowFormer checkpoint "
    "with `--flow PATH` (in Python, `flow=FlowFormer.from_checkpoint(path)`), "
    'or choose `--flow dis` (`from_template(..., flow="dis")`), which needs no download.'
)


class RaftFlow(NetworkFlow):
    """Load trained weights with `from_torchvision` or `from_pretrained`. `NetworkFlow` describes the arguments.

    The refinement loop is reimplemented because torchvision's fails in half precision, upsamples at every step and
    retains its cost pyramid on the module.
    """

    min_side = 128  # two cells at the coarsest level of the cost pyramid

    @register_to_config
    def __init__(
        self,
        iterations: int = 12,
        tolerance: float = FLOW_TOLERANCE,
        max_area: int | None = FLOW_MAX_AREA,
        half_precision: bool = False,
    ) -> None:
        super().__init__()
        self.network = raft_large(weights=None)
        self.eval()  # the context encoder has batch norms

    @classmethod
    def from_torchvision(cls, path_or_url: str | Path = RAFT_LARGE_URL, **config: Any) -> Self:
        """Load torchvision's `raft_large` weights, with the caching and errors of `FlowFormer.from_checkpoint`."""
        with torch.device("meta"):  # skips random initialization, which would advance the caller's RNG state
            model = cls(**config)
        weights = read_flow_checkpoint(path_or_url, download_hint=RAFT_DOWNLOAD_HINT)
        try:
            model.to_empty(device="cpu").network.load_state_dict(weights)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{path_or_url} does not contain the weights of torchvision's raft_large.") from error
        return model

    def _encode_features(self, frames: Tensor) -> Tensor:
        return self.network.feature_encoder(frames)

    def _encode_context(self, frames: Tensor) -> Tensor:
        return self.network.context_encoder(frames)

    def _decode(self, costs: Tensor, context: Tensor, iterations: int) -> Tensor:
        pyramid = [costs]
        while len(pyramid) < self.network.corr_block.num_levels:
            pyramid.append(F.avg_pool2d(pyramid[-1], 2))
        state, static = context.chunk(2, dim=1)
        state, static = state.tanh(), static.relu()
        cells = make_cell_grid(costs.shape[-2:], costs.device)
        flow = costs.new_zeros(len(context), 2, *costs.shape[-2:])
        for _ in range(iterations):
            matches = cells + flow.permute(0, 2, 3, 1)
            levels = [sample_cost_windows(maps, matches / 2**level) for level, maps in enumerate(pyramid)]
            windows = torch.cat(levels, dim=1) / 16  # sqrt(feature channels); scaling the maps would copy them
            state, update = self.network.update_block(state, static, windows.to(state.dtype), flow.to(state.dtype))
            flow = flow + update
            if has_flow_converged(update, self.config.tolerance):
                break
        return upsample_convex(flow, self.network.mask_predictor(state))
