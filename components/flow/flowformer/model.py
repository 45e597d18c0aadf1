"""FlowFormer (Huang et al., ECCV 2022), the paper's flow network, compatible with the published checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from ..checkpoints import read_flow_checkpoint
from ..network import FLOW_MAX_AREA, FLOW_TOLERANCE, NetworkFlow
from .backbone import TwinsBackbone
from .cost_memory import CostMemoryEncoder
from .decoder import FlowFormerDecoder

FLOWFORMER_SINTEL_URL = (
    "https://github.com/hmorimitsu/ptlflow/releases/download/weights1/flowformer-sintel-cce498f8.ckpt"
)
FLOWFORMER_DOWNLOAD_HINT = (
    "Download the file manually and pass `--flow PATH` (in Python, `flow=FlowFormer.from_checkpoint(path)`), "
    'or choose another estimator: `--flow raft`, or `--flow dis` (`from_template(..., flow="dis")`), '
    "which needs no download."
)
FLOWFORMER_UNUSED_KEYS = {
    "context_encoder.svt.norm.bias",
    "context_encoder.svt.norm.weight",
    "memory_encoder.feat_encoder.svt.norm.bias",
    "memory_encoder.feat_encoder.svt.norm.weight",
    "memory_decoder.att.pos_emb.rel_height.weight",
    "memory_decoder.att.pos_emb.rel_ind",
    "memory_decoder.att.pos_emb.rel_width.weight",
}
FLOWFORMER_LATENTS_KEY = "memory_encoder.cost_perceiver_encoder.latent_tokens"


class FlowFormer(NetworkFlow):
    """Load trained weights with `from_checkpoint` or `from_pretrained`. `NetworkFlow` describes the arguments."""

    min_side = 32

    @register_to_config
    def __init__(
        self,
        iterations: int = 32,
        tolerance: float = FLOW_TOLERANCE,
        max_area: int | None = FLOW_MAX_AREA,
        half_precision: bool = False,
    ) -> None:
        super().__init__()
        self.context_encoder: Any = nn.ModuleDict({"svt": TwinsBackbone()})
        self.memory_encoder: Any = nn.ModuleDict(
            {
                "feat_encoder": nn.ModuleDict({"svt": TwinsBackbone()}),
                "channel_convertor": nn.Conv2d(256, 256, 1, bias=False),
                "cost_perceiver_encoder": CostMemoryEncoder(),
            }
        )
        self.memory_decoder = FlowFormerDecoder()

    @classmethod
    def from_checkpoint(cls, path_or_url: str | Path = FLOWFORMER_SINTEL_URL, **config: Any) -> Self:
        """Load an official `.pth` or a ptlflow `.ckpt` file. A URL is downloaded once, into torch.hub's cache.

        Raises:
            ValueError: The file is corrupt, or contains a different network.
            OSError: The file is missing, or the download failed.
        """
        with torch.device("meta"):  # skips random initialization, which would advance the caller's RNG state
            model = cls(**config)
        checkpoint = read_flow_checkpoint(path_or_url, download_hint=FLOWFORMER_DOWNLOAD_HINT)
        weights = _extract_flowformer_weights(checkpoint, model.state_dict(), path_or_url)
        model.to_empty(device="cpu").load_state_dict(weights)
        return model.eval()

    def _encode_features(self, frames: Tensor) -> Tensor:
        return self.memory_encoder.channel_convertor(self.memory_encoder.feat_encoder.svt(frames))

    def _encode_context(self, frames: Tensor) -> Tensor:
        return self.context_encoder.svt(frames)

    def _decode(self, costs: Tensor, context: Tensor, iterations: int) -> Tensor:
        memory = self.memory_encoder.cost_perceiver_encoder(costs, context)
        return self.memory_decoder(costs, memory, context, iterations, self.config.tolerance)


def _extract_flowformer_weights(checkpoint: Any, expected: Mapping[str, Tensor], path: str | Path) -> dict[str, Tensor]:
    """Return the weights of an official or ptlflow checkpoint, which must have the keys and shapes of `expected`."""
    state = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, Mapping) else None
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError(f"{path} is not a FlowFormer checkpoint: it contains no state dict.")
    state = {str(key).removeprefix("module."): value for key, value in state.items()}
    state = {key: value for key, value in state.items() if key not in FLOWFORMER_UNUSED_KEYS}
    if FLOWFORMER_LATENTS_KEY in state and state[FLOWFORMER_LATENTS_KEY].shape[-2:] == (4, 32):
        raise ValueError(
            f"{path} is FlowFormer's small variant, a different architecture that is not supported. "
            "Use the sintel, things, things_kitti, kitti or chairs checkpoint."
        )
    errors = {
        "missing": expected.keys() - state.keys(),
        "unexpected": state.keys() - expected.keys(),
        "with the wrong shape": {key for key in state if key in expected and state[key].shape != expected[key].shape},
        "not finite": {key for key, value in state.items() if not value.isfinite().all()},
    }
    if any(errors.values()):
        summary = "; ".join(f"{len(keys)} {reason}, such as {min(keys)}" for reason, keys in errors.items() if keys)
        raise ValueError(f"{path} is not a valid checkpoint of the full-size FlowFormer. Tensors: {summary}.")
    return state
