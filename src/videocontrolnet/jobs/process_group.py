"""Distributing shots among the processes that `torchrun` or `accelerate launch` starts."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

COLLECTIVE_TIMEOUT = timedelta(days=14)  # one process may have a much longer shot than the others


@dataclass(frozen=True)
class ProcessGroup:
    """Processes exchange only metadata. Frames are exchanged through the resume store."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        if "LOCAL_RANK" not in os.environ:
            return cls()
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def connect_processes(self, stack: ExitStack) -> None:
        """The processes remain connected until `stack` exits."""
        import torch.distributed

        if self.size > 1:
            torch.distributed.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
            stack.callback(torch.distributed.destroy_process_group)

    def all_gather(self, value: Any = None) -> list[Any]:
        """Wait for all processes, and return their values in rank order."""
        import torch.distributed

        values = [value] * self.size
        if self.size > 1:
            try:
                torch.distributed.all_gather_object(values, value)
            except RuntimeError as error:
                raise ConnectionError(f"rank {self.rank}: another process of this run has exited") from error
        return values

    def assign_tasks[Task](self, costs: Mapping[Task, int]) -> list[Task]:
        """Return this rank's tasks. Tasks are assigned by descending cost to the rank with the lowest load."""
        loads, assigned = [0] * self.size, []
        for task in sorted(costs, key=lambda task: -costs[task]):
            rank = loads.index(min(loads))
            loads[rank] += costs[task]
            if rank == self.rank:
                assigned.append(task)
        return assigned
