"""Named parameter sets. Every preset runs the same stages."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self


@dataclass(frozen=True)
class Preset:
    """Derive one with `dataclasses.replace`. docs/method.md describes the mechanisms."""

    # Keyframes
    min_gop_size: int
    max_gop_size: int
    stale_share: float  # the unpredictable fraction of a frame at which it becomes a keyframe
    repair: float | None  # a cap on the mean fraction of each frame that is inpainted between keyframes
    # Motion
    chain_flows: bool  # compose the flows between consecutive frames, instead of estimating across the GoP
    flow_limits: tuple[float, int] | None  # a flow network's scale and maximum iterations; None uses its config
    refinements: int  # passes that refine a composed flow against the source; a second pass gains little
    # Prediction
    sharp_warps: bool
    older_references: int  # keyframes retained in the reference buffer besides the latest
    track_source_changes: bool  # measure errors against the source at generation time, and compensate illumination
    seam_feather: int  # the feather radius around an inpainted region, in pixels
    # Defaults for the components' settings that are None
    masker: Mapping[str, float]
    fusion: Mapping[str, float]
    # Diffusion
    solver_steps: int | None  # of DPM-Solver++, replacing DDIM's 20; None keeps DDIM
    use_lcm: bool  # if the model has an LCM-LoRA
    overscan: int  # pixels generated outside the frame, since a pan would move the model's border artifacts inward
    fresh_noise: bool  # seed each partially generated frame differently
    tolerance: float = 1.0  # multiplies the error threshold for repairs of visible pixels
    blind_painter: bool = False  # whether the painter is illumination-invariant; the pipeline sets this itself


PRESETS = {
    "paper": Preset(
        min_gop_size=10,
        max_gop_size=10,
        stale_share=1.0,
        repair=0.0,
        chain_flows=False,
        flow_limits=None,
        refinements=0,
        sharp_warps=False,
        older_references=0,
        track_source_changes=False,
        seam_feather=0,
        masker={"alpha": 5.0, "threshold": 0.5, "occlusion_blur": 2.0, "residual_blur": 0.0, "sheen": 0.0},
        fusion={"beta": 10.0, "temperature": 20.0, "time_weight": 0.0, "fit": 0.0},
        solver_steps=None,
        use_lcm=False,
        overscan=0,
        fresh_noise=False,
    ),
    "balanced": Preset(
        min_gop_size=2,
        max_gop_size=36,
        stale_share=0.6,
        repair=None,
        chain_flows=True,
        flow_limits=(0.5, 12),
        refinements=1,
        sharp_warps=True,
        older_references=3,
        track_source_changes=True,
        seam_feather=4,
        masker={"alpha": 120.0, "threshold": 0.5, "occlusion_blur": 1.0, "residual_blur": 1.5, "sheen": 0.1},
        fusion={"beta": 0.0, "temperature": 0.2, "time_weight": 1.0, "fit": 1.0},
        solver_steps=14,
        use_lcm=False,
        overscan=24,
        fresh_noise=True,
    ),
}
PRESETS["fast"] = replace(
    PRESETS["balanced"],
    min_gop_size=4,
    stale_share=0.7,
    tolerance=2.0,
    flow_limits=(0.375, 6),
    older_references=1,
    solver_steps=6,
    use_lcm=True,
)


def get_preset(preset: str | Preset) -> Preset:
    if isinstance(preset, Preset):
        return preset
    if preset not in PRESETS:
        raise ValueError(f"`preset` must be one of {', '.join(PRESETS)}, got {preset!r}.")
    return PRESETS[preset]


class PresetComponent:
    """A stage without weights. Each setting that is None or absent in `config` takes the preset's value."""

    def __init__(self, **config: float | None) -> None:
        self.config: Mapping[str, Any] = config

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        # A saved configuration may hold keys of other versions, so only those in `defaults` are read.
        overrides = {name: self.config[name] for name in defaults if self.config.get(name) is not None}
        return type(self)(**{**defaults, **overrides})
