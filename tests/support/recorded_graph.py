"""A CPU mock of CUDA graphs. It replays the recorded operations on the same memory, and runs no Python code."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from videocontrolnet.components.diffusion import step_graphs


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert not isinstance(result, bool | int | float), f"{operation} synchronizes, which a graph cannot do"
        if not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for destination, source in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                destination.copy_(source)

    def pool(self):
        return None


def mock_cuda_graphs(monkeypatch):
    monkeypatch.setattr(step_graphs, "GRAPH_DEVICE", "cpu")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_, **__: graph)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
