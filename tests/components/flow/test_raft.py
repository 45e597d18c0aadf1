"""Parity of RaftFlow with torchvision. test_flowformer.py covers the behavior common to both networks."""

import pytest
import torch
from torchvision.models.optical_flow import raft_large, raft_small

from videocontrolnet import RaftFlow


def test_flow_matches_torchvision(tmp_path):
    torch.manual_seed(0)
    original = raft_large(weights=None)
    on, into = torch.rand(2, 1, 3, 136, 168)
    with torch.no_grad():
        original.context_encoder(on)  # updates the batch norm statistics, which must be loaded too
        expected = original.eval()(2 * on - 1, 2 * into - 1)[-1]
    torch.save(original.state_dict(), tmp_path / "raft.pth")

    flow = RaftFlow.from_torchvision(tmp_path / "raft.pth").estimate(on, into)

    error = (flow - expected).abs().max() / expected.abs().max()
    print(f"error {error:.1e}")
    assert error < 1e-4


def test_frames_below_torchvision_minimum_size_are_padded():
    flow = RaftFlow(iterations=1).estimate(*torch.rand(2, 1, 3, 5, 9))
    assert flow.shape == (1, 2, 5, 9)
    assert flow.isfinite().all()


@pytest.mark.parametrize("make_contents", [lambda: raft_small(weights=None).state_dict(), lambda: [1, 2]])
def test_other_weights_are_rejected(tmp_path, make_contents):
    torch.save(make_contents(), tmp_path / "other.pth")
    with pytest.raises(ValueError, match="raft_large"):
        RaftFlow.from_torchvision(tmp_path / "other.pth")
