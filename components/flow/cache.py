"""A disk cache of optical flow, so that rendering a clip with another prompt skips flow estimation."""

import copy
import hashlib
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..storage.atomic_write import open_atomic_file
from .dis import get_stored_class_name
from .estimator import FlowEstimator, get_flow_device


def _compute_cache_key(text: str, *tensors: Tensor) -> str:
    digest = hashlib.sha256(text.encode())
    for tensor in tensors:
        digest.update(str(tensor.shape).encode() + tensor.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def _compute_flow_checksum(flows: Tensor) -> Tensor:
    """A power failure can leave a file's data zeroed, which would otherwise load as zero motion."""
    return torch.tensor(zlib.crc32(flows.detach().view(torch.uint8).numpy().data))


class CachedFlow(FlowEstimator):
    """Caches the flows of `estimator` in the directory `folder`, keyed by its config, weights and both frames."""

    def __init__(self, estimator: Any, folder: str | os.PathLike[str]) -> None:
        self._estimator, self._directory = estimator, Path(folder)
        weights = estimator.state_dict().values() if isinstance(estimator, torch.nn.Module) else ()
        self._estimator_key = _compute_cache_key(get_stored_class_name(estimator), *weights)
        self._directory.mkdir(parents=True, exist_ok=True)

    @property
    def device(self) -> torch.device:
        return get_flow_device(self._estimator)

    def with_limits(self, *, max_area: int, iterations: int) -> Self:
        clone = copy.copy(self)
        clone._estimator = self._estimator.with_limits(max_area=max_area, iterations=iterations)
        return clone

    def estimate(self, on: Tensor, into: Tensor) -> Tensor:
        return self.estimate_pairs(torch.cat([on, into]), [(index, len(on) + index) for index in range(len(on))])[0]

    def estimate_pairs(self, frames: Tensor, pairs: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        settings = sorted(item for item in getattr(self._estimator, "config", {}).items() if item[0][0] != "_")
        frame_keys = [_compute_cache_key("", frame) for frame in frames.split(1)]
        paths, flows = {}, {}
        for first, second in pairs:
            key = _compute_cache_key(f"{self._estimator_key} {settings} {frame_keys[first]} {frame_keys[second]}")
            paths[first, second] = self._directory / f"{key}.safetensors"
        for pair, path in paths.items():
            with suppress(FileNotFoundError, SafetensorError, KeyError):
                entry = load_file(path)
                if torch.equal(entry["checksum"], _compute_flow_checksum(entry["flows"])):
                    flows[pair] = entry["flows"].to(frames.device)
        if missing := [pair for pair in paths if pair not in flows]:
            estimated = torch.stack(self._estimator.estimate_pairs(frames, missing))
            flows.update(zip(missing, estimated.split(1, dim=1), strict=True))
            for pair in missing:
                with open_atomic_file(paths[pair], overwrite=True, clean_up=False) as temporary_path:
                    stored = flows[pair].cpu().contiguous()
                    save_file({"flows": stored, "checksum": _compute_flow_checksum(stored)}, temporary_path)
        forward, backward = torch.cat([flows[pair] for pair in pairs], dim=1)
        return forward, backward
