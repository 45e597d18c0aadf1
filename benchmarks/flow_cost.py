"""Measure the FLOPs and peak activation memory of the flow networks, without early termination.

    python benchmarks/flow_cost.py [--size 960 544] [--real]

Neither metric depends on the weights or the input values, so fake tensors are used by default.
"""

import argparse
import math
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from videocontrolnet import FlowFormer, RaftFlow


class Cost(NamedTuple):
    gflop: float  # convolutions, matrix products and attention; a multiply-add counts as 2
    peak_gb: float  # live tensors, excluding weights, input frames and kernel workspaces


class PeakMemoryTracker(TorchDispatchMode):
    """Tracks the storage of every tensor that an operation creates."""

    def __init__(self) -> None:
        super().__init__()
        self.live_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.live_storages |= collect_storages(result) - collect_storages((args, kwargs))
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self.live_storages))
        return result


def collect_storages(tree: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


def count_attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (key[-1] + value[-1])


def measure_cost(function: Callable[[], Any]) -> Cost:
    # FlopCounterMode has no formula for fused attention on the CPU and would count 0.
    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: count_attention_flops}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter, PeakMemoryTracker() as memory_tracker:
        function()
    return Cost(counter.get_total_flops() / 1e9, memory_tracker.peak_bytes / 1e9)


def measure_flow_cost(
    network_class: type, width: int, height: int, *, bidirectional: bool = False, real: bool = False, **config: Any
) -> Cost:
    """The cost of `estimate`, or of `estimate_both_ways` and one `encode`: the marginal cost of a video frame."""
    with nullcontext() if real else FakeTensorMode():
        model = network_class(tolerance=0, **config)
        first_frame, second_frame = torch.rand(2, 1, 3, height, width)
        if not bidirectional:
            return measure_cost(lambda: model.estimate(first_frame, second_frame))
        first_features = model.encode(first_frame)
        return measure_cost(lambda: model.estimate_both_ways(first_features, model.encode(second_frame)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, nargs=2, default=(960, 544), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--real", action="store_true", help="compute with random weights on the CPU, which is slow")
    options = parser.parse_args()
    print("| Network | Iterations | Unidirectional, GFLOP | Peak, GB | Bidirectional, GFLOP | Peak, GB |")
    print("|---|---|---|---|---|---|")
    for network, iterations in (FlowFormer, 32), (FlowFormer, 12), (RaftFlow, 12):
        costs = [
            measure_flow_cost(network, *options.size, bidirectional=flag, real=options.real, iterations=iterations)
            for flag in (False, True)
        ]
        columns = " | ".join(f"{cost.gflop:.0f} | {cost.peak_gb:.2f}" for cost in costs)
        print(f"| {network.__name__} | {iterations} | {columns} |", flush=True)


if __name__ == "__main__":
    main()
