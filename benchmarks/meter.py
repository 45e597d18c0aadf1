"""Profiling of time per stage, peak memory and tensor operation counts."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SYNC_OPERATIONS = ("_local_scalar_dense", "equal", "is_nonzero", "nonzero")  # these block the host on the device
Stages = Mapping[str, Iterable[tuple[Any, str]]]  # stage name -> (object, method name) pairs


class Cost(NamedTuple):
    stage_seconds: dict[str, float]
    peak_bytes: int
    operation_count: float = 0

    def scale(self, factor: float) -> "Cost":
        stage_seconds = {stage: factor * seconds for stage, seconds in self.stage_seconds.items()}
        return Cost(stage_seconds, self.peak_bytes, factor * self.operation_count)

    def add(self, other: "Cost") -> "Cost":
        first, second = self.stage_seconds, other.stage_seconds
        stage_seconds = {stage: first.get(stage, 0) + second.get(stage, 0) for stage in first | second}
        return Cost(stage_seconds, max(self.peak_bytes, other.peak_bytes), self.operation_count + other.operation_count)


class OperationCounter(TorchDispatchMode):
    """Counts the tensor operations of the current thread, excluding views and CUDA graph replays."""

    def __init__(self) -> None:
        super().__init__()
        self.counts_by_name: Counter[str] = Counter()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts_by_name[operation.overloadpacket.__name__] += not operation.is_view
        return operation(*args, **kwargs or {})

    @property
    def sync_count(self) -> int:
        return sum(self.counts_by_name[name] for name in SYNC_OPERATIONS)


class _CpuEvent:
    """The subset of `torch.cuda.Event` that `profile_call` uses."""

    def record(self) -> None:
        self.time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_CpuEvent") -> float:
        return 1000 * (end.time - self.time)


def profile_call(function: Callable[[], object], stages: Stages, default_stage: str, device: str) -> Cost:
    """Time `function` with device events, which add no synchronization. Nested stages report exclusive time."""
    events: list[tuple[str, Any]] = []  # one per start or resumption of a stage

    def enter_stage(stage: str) -> None:
        event = torch.cuda.Event(enable_timing=True) if device == "cuda" else _CpuEvent()
        event.record()
        events.append((stage, event))

    def wrap_method(method: Callable[..., Any], stage: str) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            outer_stage = events[-1][0]
            enter_stage(stage)
            result = method(*args, **kwargs)
            enter_stage(outer_stage)
            return result

        return wrapper

    _reset_peak_memory(device)
    with ExitStack() as patches:
        for stage, methods in stages.items():
            for instance, name in methods:
                patches.enter_context(patch.object(instance, name, wrap_method(getattr(instance, name), stage)))
        enter_stage(default_stage)
        function()
        enter_stage(default_stage)
    events[-1][1].synchronize()
    stage_seconds = dict.fromkeys([*stages, default_stage], 0.0)
    for (stage, start), (_, end) in pairwise(events):
        stage_seconds[stage] += start.elapsed_time(end) / 1000
    return Cost(stage_seconds, _read_peak_bytes(device))


def _reset_peak_memory(device: str) -> None:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident set size on Linux


def _read_peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
