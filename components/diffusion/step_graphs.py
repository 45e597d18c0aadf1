"""Replays the denoising step as a CUDA graph. Python launches its 1,700 operations slower than a GPU runs them."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from ..compat import clone_nested_tensors, copy_tensors, has_forward_hooks, list_nested_tensors
from .denoiser import predict_noise

GRAPH_DEVICE = "cuda"
# One per crop size and batch size: 14 at 960×540, more for smaller frames. A moving mask's crop sizes do not recur.
MAX_GRAPH_COUNT = 48
REPLAYABLE_LIBRARIES = ("torch", "diffusers", "peft")  # layers from other libraries may be stateful or synchronize
BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class StepGraphs:
    """A replacement for `predict_noise` during one video. A step is captured on its second occurrence."""

    def __init__(self) -> None:
        self._cache: dict[Hashable, _CapturedStep | None] = {}  # in order of last use
        self._snapshot: list[Any] | None = None

    def refresh_cache(self, pipe: DiffusionPipeline) -> bool:
        """Clear the cache if the models changed while the stream was paused. Return whether replay is possible."""
        snapshot = _snapshot_models(pipe)
        if snapshot != self._snapshot:
            self._cache, self._snapshot = {}, snapshot
        return snapshot is not None

    def __call__(self, pipe: DiffusionPipeline, *args: Tensor, scales: list[float], **kwargs: Any) -> Tensor:
        run_step, inputs = partial(predict_noise, pipe, scales=scales), list_nested_tensors((args, kwargs))
        key = (*scales, *((tensor.shape, tensor.dtype) for tensor in inputs))
        if key not in self._cache:  # the first run loads and selects kernels, which is impossible during capture
            self._cache = dict([*self._cache.items(), (key, None)][-MAX_GRAPH_COUNT:])
            return run_step(*args, **kwargs)
        with torch.cuda.device(inputs[0].device):
            captured = self._cache.pop(key) or self._capture_step(run_step, *clone_nested_tensors((args, kwargs)))
            self._cache[key] = captured
            copy_tensors(captured.inputs, inputs)
            captured.graph.replay()
        return captured.output.clone()

    def _capture_step(self, run_step: Callable[..., Tensor], args: Any, kwargs: Any) -> _CapturedStep:
        graph = torch.cuda.CUDAGraph()
        # Graphs never run concurrently, so they use one memory pool.
        pool = next((captured.graph.pool() for captured in self._cache.values() if captured), None)
        with torch.cuda.graph(graph, pool, torch.cuda.Stream(), capture_error_mode="thread_local"):
            output = run_step(*args, **kwargs)
        return _CapturedStep(graph, list_nested_tensors((args, kwargs)), output)


def _snapshot_models(pipe: DiffusionPipeline) -> list[Any] | None:
    """Return the layer attributes and weight addresses that a graph depends on, or None if Python code must run."""
    snapshot: list[Any] = [torch.is_inference_mode_enabled()]
    for layer in (*pipe.unet.modules(), *pipe.controlnet.modules()):
        attributes = {name: value for name, value in vars(layer).items() if name not in BASE_MODULE_ATTRIBUTES}
        weights = list(layer.parameters(recurse=False))
        classes = type(layer), type(attributes.get("processor", layer))
        if (
            "forward" in attributes  # set by offloading
            or has_forward_hooks(layer)
            or not all(cls.__module__.partition(".")[0] in REPLAYABLE_LIBRARIES for cls in classes)
            or not all(type(weight) is nn.Parameter and weight.device.type == GRAPH_DEVICE for weight in weights)
        ):
            return None
        snapshot += [repr(attributes), *(weight.data_ptr() for weight in weights)]
    return None if torch.is_autocast_enabled() else snapshot
