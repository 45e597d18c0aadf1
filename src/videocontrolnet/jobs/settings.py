"""The settings of a run, and the validation that needs no file access."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

HUB_PREFIX = "hf://"
PRESET_NAMES = ("balanced", "fast", "paper")
DTYPE_NAMES = ("float16", "bfloat16", "float32")
DEMO_STYLES = ("ink sketch", "neon lights", "blueprint", "watercolor", "oil painting", "stained glass")
DEMO_PROMPTS_MESSAGE = f"The demonstration model supports only these prompts: {', '.join(DEMO_STYLES)}."
MISSING_PROMPT_MESSAGE = 'the first frame requires a prompt, such as --prompt "ink sketch"'
# Both groups accept str or Path. A model field may also be a built-in name or a Hub id, so it is stored as str.
PATH_FIELDS = (
    *("source", "keyframes", "mask", "condition_frames", "reference_image"),
    *("output", "debug", "export_keyframes", "flow_cache"),
)
MODEL_FIELDS = ("template", "model", "vae", "flow", "controlnet", "lora", "textual_inversion", "ip_adapter")
OPTION_RANGES = {
    "start": (0, math.inf),
    "end": (0.001, math.inf),
    "seed": (0, 2**64 - 1),
    "steps": (1, 1000),
    "gop_size": (1, math.inf),
    "repair": (0, 1),
    "guidance_scale": (0, math.inf),
    "strength": (0.001, 1),
    "mask_feather": (0, 16),
    "track_mask": (0, math.inf),
    "control_scale": (0, math.inf),
    "control_start": (0, 1),
    "control_end": (0, 1),
    "lora_scale": (-math.inf, math.inf),
    "ip_adapter_scale": (0, math.inf),
}
DEPENDENCIES = {  # an option requires at least one of the listed options
    "invert_mask": ("mask", "click", "box"),
    "mask_feather": ("mask", "click", "box"),
    "track_mask": ("mask", "click", "box"),
    "lora_scale": ("lora",),
    "ip_adapter": ("reference_image",),
    "reference_image": ("ip_adapter",),
    "ip_adapter_scale": ("ip_adapter",),
}
CONFLICTS = (
    *(("click", "mask"), ("box", "mask"), ("preview", "export_keyframes")),
    *(("compile", "offload"), ("cuda_graphs", "offload")),  # CUDA graphs need weights at fixed addresses
)


@dataclass(frozen=True)
class Job:
    """One field per option in docs/commands.md. Field names are hashed into the resume fingerprint."""

    source: Path
    output: Path
    overwrite: bool = False
    preview: bool = False
    debug: Path | None = None
    export_keyframes: Path | None = None
    embed_settings: bool = False
    codec: str | None = None
    quality: str | None = None
    # Input
    start: float | None = None
    end: float | None = None
    fps: float | None = None
    size: tuple[int, int] | None = None
    # Motion
    preset: str = "balanced"
    gop_size: int | None = None
    repair: float | None = None
    flow: str | None = None
    flow_cache: Path | None = None
    keyframes: Path | None = None
    layer_only: bool = False
    # Masks
    mask: Path | None = None
    invert_mask: bool = False
    mask_feather: int | None = None
    track_mask: int | None = None
    click: Sequence[tuple[int, int]] = ()
    box: tuple[int, int, int, int] | None = None
    # Generation
    prompt: str | None = None
    prompt_at: Sequence[tuple[int, str]] = ()
    shot_prompt: Sequence[str] = ()
    negative_prompt: str | None = None
    seed: int | None = None
    steps: int | None = None
    guidance_scale: float | None = None
    strength: float | None = None
    condition: Sequence[str] = ()
    condition_frames: Sequence[Path | None] = ()
    control_scale: Sequence[float] = ()
    control_start: Sequence[float] = ()
    control_end: Sequence[float] = ()
    reference_image: Path | None = None
    # Model loading. With a preloaded pipeline, these are only recorded.
    template: str | None = "canny"  # None loads no model, as in `propagate`
    model: str | None = None
    vae: str | None = None
    controlnet: Sequence[tuple[str, str]] = ()  # (model, condition) pairs
    lora: Sequence[str] = ()
    lora_scale: Sequence[float] = ()
    textual_inversion: Sequence[str] = ()
    ip_adapter: str | None = None
    ip_adapter_scale: float | None = None
    no_safety_checker: bool = False
    device: str | None = None
    dtype: str | None = None
    offload: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    half_flow: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):  # a repeatable option also accepts a scalar
            if field.default == () and isinstance(value := getattr(self, field.name), str | os.PathLike | int | float):
                object.__setattr__(self, field.name, [value])
        for name in (*PATH_FIELDS, *MODEL_FIELDS):
            object.__setattr__(self, name, _normalize_paths(name, getattr(self, name)))
        for name, (minimum, maximum) in OPTION_RANGES.items():
            _check_range(name, getattr(self, name), minimum, maximum)
        for name, dependencies in DEPENDENCIES.items():
            has_dependency = any(is_option_set(getattr(self, other)) for other in dependencies)
            if is_option_set(getattr(self, name)) and not has_dependency:
                raise ValueError(f"{format_option(name)} requires {' or '.join(map(format_option, dependencies))}")
        for first, second in CONFLICTS:
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"{format_option(first)} cannot be combined with {format_option(second)}")
        if self.layer_only and self.template is not None:
            raise ValueError("--layer-only is supported only by `propagate`, because it discards generated pixels")
        if self.size and min(self.size) < 16:
            raise ValueError(f"--size must be at least 16x16, got {self.size[0]}x{self.size[1]}")
        if (scale_count := len(self.lora_scale)) not in (0, 1, len(self.lora)):
            raise ValueError(f"--lora-scale requires 1 value or 1 per --lora ({len(self.lora)}), got {scale_count}")
        if self.steps and self.strength and self.steps * self.strength < 1:
            raise ValueError(f"--steps times --strength must be at least 1, got {self.steps} × {self.strength}")
        for start, end in zip(self.control_start or [0], self.control_end or [1], strict=False):
            if start >= end:
                raise ValueError(f"--control-start must be less than --control-end, got {start} and {end}")
        if self.template is not None:
            self._check_prompts()
        elif self.keyframes is None:
            raise ValueError("--keyframes is required when `template` is None")

    @property
    def prompts_by_frame(self) -> dict[int, str]:
        return ({} if self.prompt is None else {0: self.prompt}) | dict(self.prompt_at)

    def _check_prompts(self) -> None:
        if self.shot_prompt and self.prompts_by_frame:
            raise ValueError("--shot-prompt cannot be combined with --prompt or --prompt-at")
        if not self.shot_prompt and not self.prompts_by_frame:
            raise ValueError(MISSING_PROMPT_MESSAGE)
        numbers = [number for number, _ in self.prompt_at] + ([] if self.prompt is None else [0])
        if duplicates := [number for number in numbers if numbers.count(number) > 1]:
            raise ValueError(f"--prompt-at sets a second prompt for frame {duplicates[0]} (--prompt sets frame 0)")


def format_option(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_option_set(value: Any) -> bool:
    """Whether an option is set. Zero and the empty string count as set."""
    return value is not None and value is not False and value not in ((), [])


def _normalize_paths(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_normalize_paths(name, element) for element in value)
    if value == "" and name in PATH_FIELDS:  # Path("") is the current directory
        raise ValueError(f"`{name}` must not be an empty path")
    return None if value is None else Path(value) if name in PATH_FIELDS else os.fspath(value)


def _check_range(name: str, values: Any, minimum: float, maximum: float) -> None:
    for value in values if isinstance(values, Sequence) else [values]:
        if value is not None and not (minimum <= value <= maximum and abs(value) < math.inf):
            bounds = f"in [{minimum}, {maximum}]" if maximum < math.inf else f"finite and at least {minimum}"
            requirement = bounds if minimum > -math.inf else "finite"
            raise ValueError(f"{format_option(name)} must be {requirement}, got {value}")
