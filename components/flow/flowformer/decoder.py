"""FlowFormer's recurrent decoder, which refines a flow by querying the cost memory at every cell's current match.

Shapes: B grids have N = h·w cells per grid. Flow and positions are float32 in cells, regardless of the weights' dtype.
"""

from collections import OrderedDict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..network import has_flow_converged, make_cell_grid, sample_cost_windows, upsample_convex
from .layers import apply_multihead_attention, build_flowformer_mlp, compute_position_encoding

FLOWFORMER_QUERY_WIDTH = 64
FLOWFORMER_STATE_WIDTH = 128


class CostReadout(nn.Module):
    """Cross-attention from a cell's query to the 8 latents of that cell."""

    def __init__(self) -> None:
        super().__init__()
        width = FLOWFORMER_QUERY_WIDTH
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q = nn.Linear(width, width)
        self.k, self.v, self.proj = (nn.Linear(2 * width, width) for _ in range(3))
        self.ffn = build_flowformer_mlp(width)

    def forward(self, query: Tensor, matches: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Map `query` [B,64,h,w] at `matches` [B,h,w,2], with `keys` and `values` [B·N,8,64], to [B,64,h,w]."""
        tokens = query.permute(0, 2, 3, 1).reshape(-1, 1, FLOWFORMER_QUERY_WIDTH)
        encoding = compute_position_encoding(matches, FLOWFORMER_QUERY_WIDTH).view(tokens.shape).to(tokens.dtype)
        attended = apply_multihead_attention(self.q(self.norm1(tokens) + encoding), keys, values, head_count=8)
        tokens = tokens + self.proj(torch.cat([attended, tokens], dim=-1))
        tokens = tokens + self.ffn(self.norm2(tokens))
        return tokens.reshape(*matches.shape[:3], -1).permute(0, 3, 1, 2)


class FlowFormerMotionEncoder(nn.Module):
    """Maps cost features [B,145,h,w] and flow [B,2,h,w] to motion features [B,128,h,w]."""

    def __init__(self) -> None:
        super().__init__()
        self.convc1 = nn.Conv2d(FLOWFORMER_QUERY_WIDTH + 81, 256, 1)
        self.convc2 = nn.Conv2d(256, 192, 3, padding=1)
        self.convf1 = nn.Conv2d(2, 128, 7, padding=3)
        self.convf2 = nn.Conv2d(128, 64, 3, padding=1)
        self.conv = nn.Conv2d(192 + 64, FLOWFORMER_STATE_WIDTH - 2, 3, padding=1)

    def forward(self, costs: Tensor, flow: Tensor) -> Tensor:
        branches = self.convc2(self.convc1(costs).relu()), self.convf2(self.convf1(flow).relu())
        return torch.cat([self.conv(torch.cat(branches, dim=1).relu()).relu(), flow], dim=1)


class FlowFormerAffinity(nn.Module):
    """Maps static features [B,128,h,w] to an appearance affinity matrix [B,N,N], whose rows sum to 1.

    The matrix is materialized because fused attention would recompute it in every iteration.
    """

    def __init__(self) -> None:
        super().__init__()
        self.to_qk = nn.Conv2d(FLOWFORMER_STATE_WIDTH, 2 * FLOWFORMER_STATE_WIDTH, 1, bias=False)

    def forward(self, static: Tensor) -> Tensor:
        queries, keys = self.to_qk(static).flatten(2).chunk(2, dim=1)
        return ((queries.mT * FLOWFORMER_STATE_WIDTH**-0.5) @ keys).softmax(dim=-1)


class FlowFormerGlobalMotion(nn.Module):
    """Aggregates motion features [B,128,h,w] over cells of similar appearance, to infer motion in occlusions."""

    def __init__(self) -> None:
        super().__init__()
        self.to_v = nn.Conv2d(FLOWFORMER_STATE_WIDTH, FLOWFORMER_STATE_WIDTH, 1, bias=False)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, motion: Tensor, affinity: Tensor) -> Tensor:
        return motion.addcmul(self.gamma, (affinity @ self.to_v(motion).flatten(2).mT).mT.view(motion.shape))


class FlowFormerGate(nn.Conv2d):
    """A GRU convolution over the concatenation (state, static, motion). The static term is computed once per pair."""

    def __init__(self, kernel: tuple[int, int]) -> None:
        padding = kernel[0] // 2, kernel[1] // 2
        super().__init__(4 * FLOWFORMER_STATE_WIDTH, FLOWFORMER_STATE_WIDTH, kernel, padding=padding)

    def forward(self, static: Tensor) -> Callable[[Tensor], Tensor]:  # type: ignore[override]
        """Bind `static` [B,128,h,w], and return the convolution as a function of (state, motion) [B,384,h,w]."""
        state_weight, static_weight, *motion_weights = self.weight.split(FLOWFORMER_STATE_WIDTH, dim=1)
        constant = F.conv2d(static, static_weight, self.bias, padding=self.padding)
        weight = torch.cat([state_weight, *motion_weights], dim=1)
        return lambda dynamic: F.conv2d(dynamic, weight, padding=self.padding) + constant


class FlowFormerGru(nn.Module):
    """A convolutional GRU that runs along rows and then along columns."""

    def __init__(self) -> None:
        super().__init__()
        self.convz1, self.convr1, self.convq1 = (FlowFormerGate((1, 5)) for _ in range(3))
        self.convz2, self.convr2, self.convq2 = (FlowFormerGate((5, 1)) for _ in range(3))

    def forward(self, static: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Bind `static` [B,128,h,w], and return the update function of state [B,128,h,w] and motion [B,256,h,w]."""
        horizontal_gates = [gate(static) for gate in (self.convz1, self.convr1, self.convq1)]
        vertical_gates = [gate(static) for gate in (self.convz2, self.convr2, self.convq2)]

        def update_state(state: Tensor, motion: Tensor) -> Tensor:
            for update_gate, reset_gate, candidate in (horizontal_gates, vertical_gates):
                inputs = torch.cat([state, motion], dim=1)
                proposal = candidate(torch.cat([reset_gate(inputs).sigmoid() * state, motion], dim=1)).tanh()
                state = state.lerp(proposal, update_gate(inputs).sigmoid())
            return state

        return update_state


class FlowFormerUpdateBlock(nn.Module):
    """The layers that map cost features to a flow update."""

    def __init__(self) -> None:
        super().__init__()
        width = FLOWFORMER_STATE_WIDTH
        self.encoder = FlowFormerMotionEncoder()
        self.aggregator = FlowFormerGlobalMotion()
        self.gru = FlowFormerGru()
        self.flow_head = nn.Sequential(
            OrderedDict(
                conv1=nn.Conv2d(width, 256, 3, padding=1), relu=nn.ReLU(), conv2=nn.Conv2d(256, 2, 3, padding=1)
            )
        )
        self.mask = nn.Sequential(nn.Conv2d(width, 256, 3, padding=1), nn.ReLU(), nn.Conv2d(256, 576, 1))


class FlowFormerDecoder(nn.Module):
    """Maps `costs` [B·N,1,h,w], `memory` [B·N,8,128] and `context` [B,256,h,w] to flow [B,2,8h,8w] in pixels."""

    def __init__(self) -> None:
        super().__init__()
        width = FLOWFORMER_QUERY_WIDTH
        self.proj = nn.Conv2d(256, 2 * FLOWFORMER_STATE_WIDTH, 1)
        self.att = FlowFormerAffinity()
        self.flow_token_encoder = nn.Sequential(nn.Conv2d(81, width, 1), nn.GELU(), nn.Conv2d(width, width, 1))
        self.decoder_layer = nn.ModuleDict({"cross_attend": CostReadout()})
        self.update_block = FlowFormerUpdateBlock()

    def forward(self, costs: Tensor, memory: Tensor, context: Tensor, iterations: int, tolerance: float) -> Tensor:
        cross_attention, block = self.decoder_layer["cross_attend"], self.update_block
        state, static = self.proj(context).chunk(2, dim=1)
        state, static = state.tanh(), static.relu()
        affinity, update_state = self.att(static), block.gru(static)
        keys, values = cross_attention.k(memory), cross_attention.v(memory)  # type: ignore[operator]
        cells = make_cell_grid(costs.shape[-2:], costs.device)
        flow = costs.new_zeros(len(context), 2, *costs.shape[-2:])
        for _ in range(iterations):
            matches = cells + flow.permute(0, 2, 3, 1)
            windows = sample_cost_windows(costs, matches).to(state.dtype)
            readout = cross_attention(self.flow_token_encoder(windows), matches, keys, values)
            flow_input = flow.to(state.dtype, memory_format=torch.channels_last)
            motion = block.encoder(torch.cat([readout, windows], dim=1), flow_input)
            state = update_state(state, torch.cat([motion, block.aggregator(motion, affinity)], dim=1))
            update = block.flow_head(state)
            flow = flow + update
            if has_flow_converged(update, tolerance):
                break
        return upsample_convex(flow, 0.25 * block.mask(state))
