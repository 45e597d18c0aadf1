"""The interface through which jobs and the web UI use `VideoControlNetPipeline` and `DiffusersTranslator`."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch

from ..flow.estimator import FlowEstimator
from ..propagation.output import OutputFrame
from .prompts import VideoPrompt


class Backend(Protocol):
    flow: FlowEstimator

    @property
    def components(self) -> dict[str, Any]: ...

    @property
    def fingerprint_settings(self) -> list[Any]:
        """Hashed with `components` into the resume fingerprint, so any change invalidates stored resume state."""

    @property
    def pipeline_name(self) -> str: ...

    @property
    def execution_device(self) -> torch.device: ...

    @property
    def denoiser_dtype(self) -> torch.dtype: ...

    @property
    def controlnet_count(self) -> int: ...

    @property
    def default_strength(self) -> float: ...

    def supports_feature(self, feature: str) -> bool:
        """`feature` is the name of an argument of a diffusers pipeline's call, "lora", "compile" or "cuda_graphs"."""

    def set_progress_bar_config(self, **options: Any) -> None: ...

    def stream(self, video: Iterable[Any], prompt: VideoPrompt = None, **options: Any) -> Iterator[OutputFrame]: ...
