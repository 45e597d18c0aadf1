"""FlowFormer's cost memory: every cell's cost map is encoded as 8 latent tokens, followed by attention layers.

Shapes: B grids have N = h·w cells per grid, and a chunk has n of the B·N cells.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..network import make_cell_grid
from .layers import (
    TwinsBlock,
    apply_multihead_attention,
    build_flowformer_mlp,
    compute_position_encoding,
    convolve_tokens,
    merge_token_windows,
    pad_tokens,
    split_token_windows,
)

COST_LATENT_COUNT = 8
COST_LATENT_WIDTH = 128
COST_CONTEXT_WIDTH = 64
COST_GUIDED_WIDTH = COST_LATENT_WIDTH + COST_CONTEXT_WIDTH
COST_HEAD_COUNT = 8
COST_PATCH_SIZE = 8  # cells
COST_KEY_STRIDE = 4  # cells; the subsampling of keys and values in global attention
COSTS_PER_CHUNK = 10_000_000  # embedding all maps at once would dominate peak memory


def _encode_grid_positions(like: Tensor, channels: int, *, stride: int = 1, offset: int = 0) -> Tensor:
    """Return the position encoding [h,w,channels] for the tokens `like` [B,h,w,C], which are `stride` cells apart."""
    positions = stride * make_cell_grid(like.shape[1:3], like.device) + offset
    return compute_position_encoding(positions, channels).to(like.dtype)


def _concatenate_broadcast(tokens: Tensor, extra: Tensor) -> Tensor:
    """Concatenate `tokens` [B·M,h,w,C] with `extra` [B,h,w,D], repeated for M consecutive maps: [B·M,h,w,C+D]."""
    tokens = tokens.unflatten(0, (len(extra), -1))
    return torch.cat([tokens, extra[:, None].expand(*tokens.shape[:-1], -1)], dim=-1).flatten(0, 1)


class CostPatchEmbedding(nn.Module):
    """Embeds cost maps [n,1,h,w] as one token per 8×8 patch, [n,patches,128]."""

    def __init__(self) -> None:
        super().__init__()
        self.proj = nn.Sequential(
            nn.Conv2d(1, 16, 6, stride=2, padding=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 32, 6, stride=2, padding=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, 6, stride=2, padding=2),
        )
        self.ffn_with_coord = nn.Sequential(nn.Conv2d(128, 128, 1), nn.ReLU(inplace=True), nn.Conv2d(128, 128, 1))
        self.norm = nn.LayerNorm(COST_LATENT_WIDTH)

    def forward(self, costs: Tensor) -> Tensor:
        height, width = costs.shape[-2:]
        padded = F.pad(costs, (0, -width % COST_PATCH_SIZE, 0, -height % COST_PATCH_SIZE))
        patches = self.proj(padded).permute(0, 2, 3, 1)
        encoding = _encode_grid_positions(patches, 64, stride=COST_PATCH_SIZE, offset=COST_PATCH_SIZE // 2)
        tokens = _concatenate_broadcast(patches, encoding[None])
        return self.norm(convolve_tokens(self.ffn_with_coord, tokens)).flatten(1, 2)


class CostLatentLayer(nn.Module):
    """Cross-attention from `latents` [n or 1,8,128] to `patches` [n,patches,128], or self-attention without them."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(COST_LATENT_WIDTH), nn.LayerNorm(COST_LATENT_WIDTH)
        self.q, self.k, self.v, self.proj = (nn.Linear(COST_LATENT_WIDTH, COST_LATENT_WIDTH) for _ in range(4))
        self.ffn = build_flowformer_mlp(COST_LATENT_WIDTH)

    def forward(self, latents: Tensor, patches: Tensor | None = None) -> Tensor:
        normed = self.norm1(latents)
        source = normed if patches is None else patches
        queries = self.q(normed).expand(len(source), -1, -1)
        attended = apply_multihead_attention(queries, self.k(source), self.v(source), COST_HEAD_COUNT)
        latents = latents + self.proj(attended)
        return latents + self.ffn(self.norm2(latents))


class CostWindowAttention(nn.Module):
    """Local attention within 7×7 windows of the latent `maps` [B·8,h,w,128], guided by `context` [B,h,w,256]."""

    def __init__(self) -> None:
        super().__init__()
        self.context_proj = nn.Linear(256, COST_CONTEXT_WIDTH)
        self.q, self.k = (nn.Linear(COST_GUIDED_WIDTH, COST_LATENT_WIDTH) for _ in range(2))
        self.v, self.proj = (nn.Linear(COST_LATENT_WIDTH, COST_LATENT_WIDTH) for _ in range(2))

    def forward(self, maps: Tensor, context: Tensor) -> Tensor:
        windows = split_token_windows(_concatenate_broadcast(maps, self.context_proj(context)))
        values = self.v(windows[..., :COST_LATENT_WIDTH])
        windows = windows + _encode_grid_positions(windows, COST_GUIDED_WIDTH)
        attended = apply_multihead_attention(self.q(windows), self.k(windows), values, COST_HEAD_COUNT)
        return self.proj(merge_token_windows(attended, *maps.shape[1:3]))


class CostGlobalAttention(nn.Module):
    """Global subsampled attention within the latent `maps` [B·8,h,w,128], guided by `context` [B,h,w,256]."""

    def __init__(self) -> None:
        super().__init__()
        self.context_proj = nn.Linear(256, COST_CONTEXT_WIDTH)
        self.sr_key = nn.Conv2d(COST_GUIDED_WIDTH, COST_LATENT_WIDTH, COST_KEY_STRIDE, COST_KEY_STRIDE)
        self.sr_value = nn.Conv2d(COST_LATENT_WIDTH, COST_LATENT_WIDTH, COST_KEY_STRIDE, COST_KEY_STRIDE)
        self.norm = nn.LayerNorm(COST_LATENT_WIDTH)
        self.q = nn.Linear(COST_GUIDED_WIDTH, COST_LATENT_WIDTH)
        self.k, self.v, self.proj = (nn.Linear(COST_LATENT_WIDTH, COST_LATENT_WIDTH) for _ in range(3))

    def forward(self, maps: Tensor, context: Tensor) -> Tensor:
        guided = _concatenate_broadcast(maps, self.context_proj(context))
        queries = self.q(guided + _encode_grid_positions(guided, COST_GUIDED_WIDTH))
        subsampled = self._subsample_tokens(self.sr_key, guided)
        keys = self.k(subsampled + _encode_grid_positions(subsampled, COST_LATENT_WIDTH, stride=COST_KEY_STRIDE))
        values = self.v(self._subsample_tokens(self.sr_value, maps))
        return self.proj(apply_multihead_attention(queries, keys, values, COST_HEAD_COUNT))

    def _subsample_tokens(self, convolution: nn.Conv2d, maps: Tensor) -> Tensor:
        return self.norm(convolve_tokens(convolution, pad_tokens(maps, COST_KEY_STRIDE)))


class CostSpatialLayer(nn.Module):
    """Attention across cells between `latents` [B·N,8,128] of the same index. `context` is [B,h,w,256]."""

    def __init__(self) -> None:
        super().__init__()
        self.local_block = TwinsBlock(CostWindowAttention(), COST_LATENT_WIDTH, eps=1e-5)
        self.global_block = TwinsBlock(CostGlobalAttention(), COST_LATENT_WIDTH, eps=1e-5)

    def forward(self, latents: Tensor, context: Tensor) -> Tensor:
        maps = latents.unflatten(0, context.shape[:3]).permute(0, 3, 1, 2, 4).flatten(0, 1)
        maps = self.global_block(self.local_block(maps, context), context)
        return maps.unflatten(0, (-1, COST_LATENT_COUNT)).permute(0, 2, 3, 1, 4).flatten(0, 2)


class CostMemoryEncoder(nn.Module):
    """Encodes `costs` [B·N,1,h,w] and `context` [B,256,h,w] as the cost memory [B·N,8,128]."""

    def __init__(self) -> None:
        super().__init__()
        self.latent_tokens = nn.Parameter(torch.randn(1, COST_LATENT_COUNT, COST_LATENT_WIDTH))
        self.patch_embed = CostPatchEmbedding()
        self.input_layer = CostLatentLayer()
        self.encoder_layers = nn.ModuleList(CostLatentLayer() for _ in range(3))
        self.vertical_encoder_layers = nn.ModuleList(CostSpatialLayer() for _ in range(3))

    def forward(self, costs: Tensor, context: Tensor) -> Tensor:
        chunks = costs.split(max(1, COSTS_PER_CHUNK // costs[0].numel()))
        patches = (self.patch_embed(chunk.to(context.dtype)) for chunk in chunks)
        latents = initial = torch.cat([self.input_layer(self.latent_tokens, chunk) for chunk in patches])
        for latent_layer, spatial_layer in zip(self.encoder_layers, self.vertical_encoder_layers, strict=True):
            latents = spatial_layer(latent_layer(latents), context.permute(0, 2, 3, 1))
        return latents + initial
