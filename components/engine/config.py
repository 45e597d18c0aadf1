"""The options shared by `propagate`, `plan` and the pipeline's `stream`."""

import inspect
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Concatenate

import torch

from ..flow.estimator import FlowEstimator
from ..footage.source_frames import DEFAULT_MAX_AREA, MAX_FEATHER
from ..propagation.fusion import FusionWeighting
from ..propagation.inpaint_mask import InpaintMasker
from ..propagation.output import Checkpoint
from ..propagation.painter import Painter
from ..propagation.presets import Preset, get_preset
from ..user_keyframes.roles import Role


@dataclass(frozen=True, kw_only=True, eq=False)
class PropagationConfig:
    """
    Args:
        keyframes: Finished images by frame index. They are reproduced exactly and propagated in both directions. An
            image with transparency is a layer, composited over the output, or over the source if nothing is generated.
        roles: The `role` of each exported frame of an earlier run. With those frames as `keyframes`, that video is
            reproduced without calling the painter, and a retouch affects only the frames up to the adjacent keyframes.
        layer_only: Yield only the layers, as uint8 [H,W,4].
        painter: The frame generator, called with a `PaintRequest` for pixels that no keyframe predicts. None
            synthesizes them from patches of `keyframes`.
        preset: "balanced", "fast", "paper" or a `Preset`.
        gop_size: The keyframe interval within a shot, in frames. None selects the preset's adaptive interval.
        repair: A cap on the mean fraction of each frame that is inpainted between keyframes, spent on the worst
            errors first. 0 disables repairs. By default there is no cap.
        mask: One image, or one per frame. White is edited and black keeps the source.
        mask_feather: The feather radius of the mask's edge, in pixels.
        repaint_at: Indices of frames that are regenerated entirely, each with a cross-fade over the previous 12.
        max_area: The processing resolution, in pixels. Larger frames are downsampled for flow and generation.
        flow: The flow estimator; DIS by default.
        masker: A `RepaintMasker` that overrides the preset's values.
        fusion: A `FrameFusion` that overrides the preset's values.
        device: The device for warping, masks and fusion; by default, that of `flow`.
        shots: The numbers of the shots to yield, from 0; all by default.
        records: Attach a `record` to each keyframe, which holds several copies of it, and `repairs` to each B-frame.
        resume: A keyframe's `checkpoint()`. Only the frames after it are yielded.
    """

    keyframes: Mapping[int, Any] | None = None
    roles: Mapping[int, Role] | None = None
    layer_only: bool = False
    painter: Painter | None = None
    preset: str | Preset = "balanced"
    gop_size: int | None = None
    repair: float | None = None
    mask: Any = None
    mask_feather: int = 1
    repaint_at: Collection[int] = ()
    max_area: int = DEFAULT_MAX_AREA
    flow: FlowEstimator | None = None
    masker: InpaintMasker | None = None
    fusion: FusionWeighting | None = None
    device: torch.device | str | None = None
    shots: Collection[int] | None = None
    records: bool = False
    resume: Checkpoint | None = None

    def __post_init__(self) -> None:
        if self.gop_size is not None and not (isinstance(self.gop_size, numbers.Integral) and self.gop_size >= 1):
            raise ValueError(f"`gop_size` must be an integer of at least 1, got {self.gop_size!r}.")
        if self.repair is not None and not (isinstance(self.repair, numbers.Real) and 0 <= self.repair <= 1):
            raise ValueError(f"`repair` must be a number in [0, 1], got {self.repair!r}.")
        if self.mask_feather not in range(MAX_FEATHER + 1):
            raise ValueError(f"`mask_feather` must be an integer in [0, {MAX_FEATHER}], got {self.mask_feather!r}.")

    def resolve_preset(self) -> Preset:
        """Return the preset with `gop_size` and `repair` applied."""
        preset = get_preset(self.preset)
        if self.gop_size is not None:
            preset = replace(preset, min_gop_size=self.gop_size, max_gop_size=self.gop_size)
        return preset if self.repair is None else replace(preset, repair=self.repair)


def accept_config_options[**Options, Result](
    function: Callable[[Iterable[Any], PropagationConfig], Result], config_class: Callable[Options, PropagationConfig]
) -> Callable[Concatenate[Iterable[Any], Options], Result]:
    """Turn `function(video, config)` into `function(video, **options)`, with the signature and docs of the fields."""

    def call_with_options(video: Iterable[Any], *args: Options.args, **options: Options.kwargs) -> Result:
        return function(video, config_class(*args, **options))

    signature = inspect.signature(function)
    parameters = [signature.parameters["video"], *inspect.signature(config_class).parameters.values()]
    call_with_options.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    call_with_options.__name__ = call_with_options.__qualname__ = function.__name__.removesuffix("_with_config")
    call_with_options.__module__ = function.__module__
    call_with_options.__doc__ = f"{inspect.getdoc(function)}\n\n{inspect.getdoc(config_class)}"
    return call_with_options
