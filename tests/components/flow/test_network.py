import pytest
import torch
import torch.nn.functional as F
from diffusers.configuration_utils import register_to_config

from videocontrolnet.components.flow.network import NetworkFlow


class ScalingFlow(NetworkFlow):
    """Returns the scaled input image as flow. A real network takes minutes in float16 on a CPU."""

    min_side = 8

    @register_to_config
    def __init__(self, gain, iterations=1, tolerance=0, max_area=None, half_precision=True):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(gain))

    def _encode_features(self, frames):
        return self.weight * frames[:, :2, ::8, ::8]

    _encode_context = _encode_features

    def _decode(self, costs, context, iterations):
        return F.interpolate(context.float(), scale_factor=8)


@pytest.mark.parametrize(("gain", "overflows"), [(3.0, False), (1e6, True)])
def test_half_precision_falls_back_to_float32_on_overflow(gain, overflows):
    flow, frames = ScalingFlow(gain), torch.rand(2, 3, 16, 16, generator=torch.manual_seed(0))
    half, full = (
        model.estimate_pairs(frames, [(0, 1)])[0] for model in (flow.with_limits(max_area=256, iterations=1), flow)
    )
    assert torch.allclose(half, full, rtol=2e-3) and torch.equal(half, full) == overflows
    assert flow.dtype == torch.float32
