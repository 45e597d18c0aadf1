"""FlowFormer and RAFT as flow estimators and as diffusers components."""

import copy

import pytest
import torch
from accelerate import cpu_offload
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.flow_cost import measure_cost, measure_flow_cost
from tests.support.flowformer_weights import write_checkpoint
from videocontrolnet import FlowFormer, RaftFlow
from videocontrolnet.components.flow.network import FlowPadding, has_flow_converged, sample_cost_windows


@pytest.fixture(scope="module", params=["flowformer", "raft"])
def loaded_model(request, tmp_path_factory):
    if request.param == "flowformer":
        return FlowFormer.from_checkpoint(write_checkpoint(tmp_path_factory.mktemp("flow") / "weights.pth"))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return RaftFlow()


@pytest.fixture
def model(loaded_model, monkeypatch):
    monkeypatch.setattr(RaftFlow, "min_side", 64)  # a quarter of the computation; half precision is slow on a CPU
    loaded_model.register_to_config(iterations=2, tolerance=0.01, max_area=960 * 544)
    return loaded_model


def make_noise_pair(batch=1, height=35, width=50):
    return torch.rand(2, batch, 3, height, width, generator=torch.Generator().manual_seed(0)).unbind()


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def test_batched_flow_equals_unbatched_flow(model):
    on, into = make_noise_pair(batch=2)
    model.register_to_config(tolerance=0)  # a nonzero tolerance disables batching
    unbatched = torch.cat([model.estimate(on[index, None], into[index, None]) for index in range(2)])
    assert compute_relative_error(model.estimate(on, into), unbatched) < 1e-5


def test_estimate_both_ways_equals_two_estimates_with_fewer_flops(model):
    first, second = make_noise_pair(batch=2)
    with FlopCounterMode(display=False) as shared_counter:
        forward, backward = model.estimate_both_ways(model.encode(first), model.encode(second))
    with FlopCounterMode(display=False) as separate_counter:
        assert compute_relative_error(forward, model.estimate(first, second)) < 1e-4
        assert compute_relative_error(backward, model.estimate(second, first)) < 1e-4
    assert shared_counter.get_total_flops() < separate_counter.get_total_flops()
    assert not forward.requires_grad


def test_tolerance_and_config_limit_iterations(model):
    frames = make_noise_pair()
    one_step = model.estimate(*frames, iterations=1)
    assert compute_relative_error(model.estimate(*frames), one_step) > 0.1
    for limit in {"iterations": 1}, {"iterations": 5, "tolerance": 1e6}:
        model.register_to_config(**limit)
        assert compute_relative_error(model.estimate_both_ways(*map(model.encode, frames))[0], one_step) < 1e-4


def test_single_unconverged_cell_prevents_early_stop():
    update = torch.zeros(1, 2, 68, 120)
    update[0, 1, 5, 5] = -0.02 / 8
    assert not has_flow_converged(update, tolerance=0.01)
    assert has_flow_converged(update, tolerance=0.03)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (3, 137), (301, 400)])
def test_flow_shape_matches_tiny_and_oversized_frames(model, height, width):
    model.register_to_config(max_area=128 * 144, iterations=1)
    flow = model.estimate(*make_noise_pair(1, height, width))
    assert flow.shape == (1, 2, height, width)
    assert flow.isfinite().all()


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([32, 128]), st.integers(128**2, 10**6))
@example(1, 100_000, 32, 960 * 544)
@example(129, 129, 128, 128**2)
def test_padded_size_is_bounded_and_valid(height, width, min_side, max_area):
    padding = FlowPadding.from_size(height, width, min_side=min_side, max_area=max_area)
    assert padding.padded[0] * padding.padded[1] <= max_area
    assert all(side % 8 == 0 and side >= min_side for side in padding.padded)
    assert min(padding.margins) >= 0


@pytest.mark.parametrize(
    ("size", "max_area", "scaled"),
    [
        ((540, 960), 960 * 544, (540, 960)),
        ((1080, 1920), 960 * 544, (544, 960)),
        ((3840, 2160), 960 * 544, (960, 544)),
        ((1080, 1920), None, (1080, 1920)),
    ],
)
def test_only_frames_above_max_area_are_downsampled(size, max_area, scaled):
    assert FlowPadding.from_size(*size, min_side=32, max_area=max_area).scaled == scaled


def test_restore_flow_rescales_vectors_to_original_pixels():
    padding = FlowPadding(original=(60, 256), scaled=(30, 64), padded=(32, 64))
    flow = padding.restore_flow(torch.ones(1, 2, 32, 64))
    torch.testing.assert_close(flow, torch.tensor([4.0, 2.0])[None, :, None, None].expand(1, 2, 60, 256))


def test_cost_window_is_centered_on_match_in_x_major_order():
    costs = torch.zeros(1, 1, 6, 10)
    costs[0, 0, 1, 7] = 1
    window = sample_cost_windows(costs, torch.tensor([[[[5.0, 2.25]]]])).view(9, 9)
    expected = torch.zeros(9, 9)
    expected[4 + 2, 2:4] = torch.tensor([0.25, 0.75])  # rows 0.25 and 1.25
    torch.testing.assert_close(window, expected)


def test_invalid_arguments_raise_value_error(model):
    on, into = make_noise_pair()
    with pytest.raises(ValueError, match="same shape"):
        model.estimate(on, into[..., 1:])
    with pytest.raises(ValueError, match="same shape"):
        model.estimate_both_ways(model.encode(on), model.encode(into[..., 1:]))
    with pytest.raises(ValueError, match="at least 1"):
        model.estimate(on, into, iterations=0)
    for frames in on[0], on[:, :1], on.byte(), on[:0]:
        with pytest.raises(ValueError, match="float RGB"):
            model.encode(frames)
    model.register_to_config(max_area=960)
    with pytest.raises(ValueError, match="max_area"):
        model.estimate(on, into)


def test_save_pretrained_preserves_weights_and_config_in_float32_and_float16(model, tmp_path):
    model.register_to_config(iterations=1)
    frames = make_noise_pair(1, 32, 32)
    expected = model.estimate(*frames)
    model.save_pretrained(tmp_path)
    assert compute_relative_error(type(model).from_pretrained(tmp_path).estimate(*frames), expected) < 1e-5

    copy.deepcopy(model).to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    half = type(model).from_pretrained(tmp_path, variant="fp16", torch_dtype=torch.float16)
    flow = half.estimate(*frames)
    assert (half.dtype, flow.dtype) == (torch.float16, torch.float32)
    assert compute_relative_error(flow, expected) < 0.02


def test_bfloat16_model_accumulates_flow_in_float32(model):
    """Every update is 1 + 2⁻⁷ cells, which bfloat16 represents exactly, unlike the sum of three updates."""
    half = copy.deepcopy(model).to(torch.bfloat16).requires_grad_(False)
    head = next(module for name, module in half.named_modules() if name.endswith("flow_head.conv2"))
    head.weight.zero_()
    head.bias.fill_(1 + 2**-7)
    flow = half.estimate(*make_noise_pair(1, 32, 32), iterations=3)
    torch.testing.assert_close(flow[0, :, 16, 16], torch.full([2], 24 * (1 + 2**-7)))


def test_offloaded_model_gives_same_flow(model):
    frames = make_noise_pair()
    offloaded = cpu_offload(copy.deepcopy(model), torch.device("cpu"))
    assert compute_relative_error(offloaded.estimate(*frames), model.estimate(*frames)) < 1e-5


def test_benchmark_counts_fused_attention_and_freed_memory():
    tokens = torch.ones(1, 2, 100, 8)
    attention = measure_cost(lambda: torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens))
    assert attention.gflop * 1e9 == pytest.approx(2 * 2 * 2 * 100 * 100 * 8)
    assert measure_cost(lambda: tokens.sin().cos().mT.exp()).peak_gb * 1e9 == pytest.approx(2 * tokens.nbytes)


def test_flowformer_flops_and_memory_are_within_budget_at_max_area():
    cost = measure_flow_cost(FlowFormer, 1920, 1080)  # estimated at 960×544
    assert 2500 < cost.gflop <= 3000
    assert 0.5 < cost.peak_gb < 1.2
