"""FlowFormer's image encoder: the first two stages of Twins-SVT-Large (Chu et al., 2021)."""

from torch import Tensor, nn

from .layers import TwinsBlock, apply_multihead_attention, convolve_tokens, merge_token_windows, split_token_windows

TWINS_HEAD_WIDTH = 32


class TwinsWindowAttention(nn.Module):
    """Local self-attention within 7×7 windows of [B,h,w,C]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.head_count = channels // TWINS_HEAD_WIDTH
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)

    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys, values = self.qkv(split_token_windows(tokens)).chunk(3, dim=-1)
        attended = apply_multihead_attention(queries, keys, values, self.head_count)
        return self.proj(merge_token_windows(attended, *tokens.shape[1:3]))


class TwinsGlobalAttention(nn.Module):
    """Global attention on [B,h,w,C], with keys and values subsampled by `reduction` along both axes."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        self.head_count = channels // TWINS_HEAD_WIDTH
        self.q = nn.Linear(channels, channels)
        self.sr = nn.Conv2d(channels, channels, reduction, stride=reduction)
        self.norm = nn.LayerNorm(channels)
        self.kv = nn.Linear(channels, 2 * channels)
        self.proj = nn.Linear(channels, channels)

    def forward(self, tokens: Tensor) -> Tensor:
        keys, values = self.kv(self.norm(convolve_tokens(self.sr, tokens))).chunk(2, dim=-1)
        return self.proj(apply_multihead_attention(self.q(tokens), keys, values, self.head_count))


class TwinsBackbone(nn.Module):
    """Maps RGB [B,3,H,W] in [-1, 1] to [B,256,H/8,W/8]."""

    def __init__(self) -> None:
        super().__init__()
        self.patch_embeds, self.blocks, self.pos_block = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        self._add_stage(3, 128, patch_size=4, reduction=8)
        self._add_stage(128, 256, patch_size=2, reduction=4)

    def _add_stage(self, in_channels: int, channels: int, *, patch_size: int, reduction: int) -> None:
        embedding = nn.Conv2d(in_channels, channels, patch_size, stride=patch_size)
        attentions = TwinsWindowAttention(channels), TwinsGlobalAttention(channels, reduction)
        depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.patch_embeds.append(nn.ModuleDict({"proj": embedding, "norm": nn.LayerNorm(channels)}))
        self.blocks.append(nn.ModuleList(TwinsBlock(attention, channels, eps=1e-6) for attention in attentions))
        self.pos_block.append(nn.ModuleDict({"proj": nn.Sequential(depthwise)}))

    def forward(self, frames: Tensor) -> Tensor:
        tokens = frames.permute(0, 2, 3, 1)
        stages: list = [self.patch_embeds, self.blocks, self.pos_block]
        for embedding, (local_block, global_block), position in zip(*stages, strict=True):
            tokens = local_block(embedding.norm(convolve_tokens(embedding.proj, tokens)))
            tokens = global_block(tokens + convolve_tokens(position.proj, tokens))
        return tokens.permute(0, 3, 1, 2)
