"""CUDA-specific behavior: half precision, offloading and kernels."""

import numpy as np
import pytest
import torch

from benchmarks.paired_clips import make_paired_clips
from tests.support.tiny import make_tiny_pipeline
from videocontrolnet import FlowFormer, RaftFlow, propagate
from videocontrolnet.components.ops.filters import apply_separable_filter
from videocontrolnet.components.ops.images import to_tensor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CLIP = make_paired_clips(13, size=(192, 128), pan=(-3, 0))[0]
CLIP[2, 50:74, 80:104] = CLIP[9, 10:34, 20:44] = 255  # these trigger repairs


def stream_clip(pipe, **options):
    return pipe.stream(CLIP, {0: "ink", 12: "oil"}, gop_size=4, generator=torch.manual_seed(0), **options)


def stack_images(frames):
    return np.stack([frame.image for frame in frames]).astype(int)


@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_offloading_does_not_change_output(offload):
    baseline, offloaded = (make_tiny_pipeline().to(dtype=torch.float16) for _ in range(2))
    getattr(offloaded, offload)()
    difference = stack_images(stream_clip(baseline.to("cuda"))) - stack_images(stream_clip(offloaded))
    assert np.abs(difference).mean() < 0.5


def test_resumed_run_matches_uninterrupted_run():
    pipe = make_tiny_pipeline().to("cuda", torch.float16)
    uninterrupted = list(pipe.stream(CLIP, "ink", gop_size=4, generator=torch.manual_seed(0), records=True))
    resumed = pipe.stream(CLIP, "ink", gop_size=4, generator=torch.manual_seed(0), resume=uninterrupted[4].checkpoint())
    assert np.array_equal(stack_images(uninterrupted[5:]), stack_images(resumed))


@pytest.mark.parametrize("channel_count", [1, 3])
def test_separable_filter_matches_cpu(channel_count):
    maps, taps = (
        torch.rand(1, channel_count, 9, 14, generator=torch.manual_seed(0)),
        ((0.1, 0.2, 0.3, 0.4), (0.2, 0.3, 0.5)),
    )
    assert torch.allclose(
        apply_separable_filter(maps.cuda(), *taps).cpu(), apply_separable_filter(maps, *taps), atol=1e-6
    )


@pytest.mark.parametrize("has_painter", [True, False])
def test_propagation_error_matches_cpu(has_painter):
    source, expected = make_paired_clips(13, size=(192, 128), pan=(-1.5, 0))[:2]
    options = {"painter": lambda request: expected[request.index]} if has_painter else {"keyframes": {0: expected[0]}}
    cpu, cuda = (
        np.abs(stack_images(propagate(source, device=device, **options)) - expected).mean()
        for device in ("cpu", "cuda")
    )
    assert cuda < 1.1 * cpu


@pytest.mark.parametrize("network", [FlowFormer, RaftFlow])
def test_half_precision_flow_matches_float32(network):
    torch.manual_seed(0)
    flow, frames = (
        network(iterations=3, half_precision=True).cuda().eval(),
        torch.cat([to_tensor(frame, "cuda") for frame in CLIP[:3]]),
    )
    half, full = (
        torch.cat(estimator.estimate_pairs(frames, [(0, 1), (1, 2)]))
        for estimator in (flow.with_limits(max_area=192 * 128, iterations=3), flow)
    )
    assert 0 < (half - full).abs().mean() < 0.02 * full.abs().mean() and flow.dtype == torch.float32
