import pytest
import torch

from videocontrolnet.components.ops.filters import filter_with_conv2d, filter_with_opencv


@pytest.mark.parametrize("shape", [(1, 9, 14), (3, 2, 1)])
def test_conv2d_filter_matches_opencv_filter(shape):
    planes, taps = torch.rand(shape, generator=torch.manual_seed(0)), ((0.1, 0.2, 0.3, 0.4), (0.2, 0.3, 0.5))
    assert torch.allclose(filter_with_conv2d(planes, *taps), filter_with_opencv(planes, *taps), atol=1e-6)
