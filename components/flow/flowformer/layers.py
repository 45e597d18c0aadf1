"""Transformer layers common to FlowFormer's backbone, cost memory and decoder.

Token maps are [B,h,w,C]. Submodule names throughout FlowFormer match the keys of the published checkpoints.
"""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TWINS_WINDOW_SIZE = 7  # cells


def compute_position_encoding(positions: Tensor, channels: int) -> Tensor:
    """Encode float32 (x, y) [...,2] in cells as float32 [...,channels]: sin x, cos x, sin y, cos y."""
    frequencies = torch.arange(channels // 4, dtype=torch.float32, device=positions.device)
    angles = 3.14 * positions[..., None] * frequencies / 200  # the weights were trained with 3.14, not π
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def apply_multihead_attention(queries: Tensor, keys: Tensor, values: Tensor, head_count: int) -> Tensor:
    """Apply fused attention to `queries`, `keys` and `values`, all [B,...,C]. The result is shaped like `queries`."""
    heads = (part.flatten(1, -2).unflatten(-1, (head_count, -1)).transpose(1, 2) for part in (queries, keys, values))
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(queries.shape)


def convolve_tokens(convolution: nn.Module, tokens: Tensor) -> Tensor:
    """Apply a channels-first `convolution` to `tokens` [B,h,w,C]."""
    return convolution(tokens.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def pad_tokens(tokens: Tensor, multiple: int) -> Tensor:
    """Zero-pad [B,h,w,C] at the right and bottom to a `multiple` of tokens."""
    return F.pad(tokens, (0, 0, 0, -tokens.shape[2] % multiple, 0, -tokens.shape[1] % multiple))


def split_token_windows(tokens: Tensor) -> Tensor:
    """Split [B,h,w,C] into [B·windows,7,7,C]. The zero padding of the last windows is not masked in attention."""
    tokens = pad_tokens(tokens, TWINS_WINDOW_SIZE).unflatten(2, (-1, TWINS_WINDOW_SIZE))
    return tokens.unflatten(1, (-1, TWINS_WINDOW_SIZE)).transpose(2, 3).flatten(0, 2)


def merge_token_windows(windows: Tensor, height: int, width: int) -> Tensor:
    """The inverse of `split_token_windows`."""
    rows, columns = (-(-side // TWINS_WINDOW_SIZE) for side in (height, width))
    tokens = windows.unflatten(0, (-1, rows, columns)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return tokens[:, :height, :width]


def build_flowformer_mlp(channels: int) -> nn.Sequential:
    # The identity replaces a dropout layer, so that layer indices match the checkpoint keys.
    return nn.Sequential(nn.Linear(channels, channels), nn.GELU(), nn.Identity(), nn.Linear(channels, channels))


class TwinsBlock(nn.Module):
    """A pre-norm transformer block that passes extra `forward` arguments to `attention`."""

    def __init__(self, attention: nn.Module, channels: int, *, eps: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(channels, eps)
        self.attn = attention
        self.norm2 = nn.LayerNorm(channels, eps)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(channels, 4 * channels), gelu=nn.GELU(), fc2=nn.Linear(4 * channels, channels))
        )

    def forward(self, tokens: Tensor, *context: Tensor) -> Tensor:
        tokens = tokens + self.attn(self.norm1(tokens), *context)
        return tokens + self.mlp(self.norm2(tokens))
