"""Parses a template: a JSON file in model_index_templates/ or a user's file. docs/hub.md describes the format."""

import inspect
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
from diffusers import SchedulerMixin

TEMPLATE_DTYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class PipelineTemplate:
    """Models are specified by Hub id or path."""

    base: str
    controlnets: list[dict[str, str]] = field(default_factory=list)
    depth: str | None = None
    flow: str = "flowformer"
    guidance_scale: float | None = None
    dtype: str | None = None  # the default of the CLI and the web UI on a GPU
    scheduler: dict[str, Any] | None = None  # overrides of the scheduler's config; "class" selects another scheduler
    description: str = ""  # documentation only
    # The diffusers pipeline class that replaces VideoControlNetPipeline, and its settings.
    pipeline: str | None = None
    steps: int | None = None
    control_scale: float | None = None
    repair: float | None = None  # the default cap, for a model that can only generate full frames


def list_template_files() -> dict[str, Path]:
    """Return the built-in templates by name. The flattened copy of this code on the Hub has none."""
    directory = Path(__file__).parents[2] / "model_index_templates"
    return dict(sorted((path.stem, path) for path in directory.glob("*.json")))


def read_template(template: str | os.PathLike[str]) -> PipelineTemplate:
    builtin_paths = list_template_files()
    path = builtin_paths.get(str(template), Path(template).expanduser())
    if not path.is_file():
        names = ", ".join(builtin_paths) or "the templates of the videocontrolnet package"
        raise ValueError(f"Unknown template {str(template)!r}. Choose from {names}, or pass the path of a JSON file.")
    try:
        fields = json.loads(path.read_bytes(), object_pairs_hook=_build_unique_key_dict)
        return _parse_template(fields, path.absolute().parent)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not a valid template: expected JSON encoded as UTF-8.") from error
    except json.JSONDecodeError as error:
        reason = f"JSON syntax error at line {error.lineno} ({error.msg}). JSON allows no comments or trailing commas"
        raise ValueError(f"{path} is not a valid template: {reason}.") from error
    except ValueError as error:
        raise ValueError(f"{path} is not a valid template: {error}.") from error


def _parse_template(fields: Any, directory: Path) -> PipelineTemplate:
    def resolve_source(value: Any) -> str:
        source = _parse_template_string(value)
        return str(directory / Path(source.replace("\\", "/")).expanduser()) if source[0] in ".~" else source

    def parse_controlnets(value: Any) -> list[dict[str, str]]:
        parsers: dict[str, Any] = {"id": resolve_source, "condition": lambda name: _parse_template_string(name).lower()}
        entries = value if isinstance(value, list) else [value]
        return [_parse_template_fields(entry, parsers, required=list(parsers)) for entry in entries]

    parsers: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(("base", "depth"), resolve_source),
        "flow": lambda name: name.lower() if _parse_template_string(name).isalpha() else resolve_source(name),
        **dict.fromkeys(("guidance_scale", "control_scale"), _parse_template_number),
        "controlnets": parse_controlnets,
        "repair": lambda value: _parse_template_number(value, maximum=1),
        "steps": _parse_template_count,
        "dtype": _parse_template_dtype,
        "pipeline": lambda name: _parse_diffusers_class_name(name, "Pipeline"),
        "scheduler": _parse_template_scheduler,
        "description": str,
    }
    template = PipelineTemplate(**_parse_template_fields(fields, parsers, required=["base"]))
    if template.pipeline is None and not template.controlnets:
        raise ValueError('"controlnets" is required unless "pipeline" names a class without ControlNets')
    if template.pipeline is None and {template.steps, template.control_scale, template.repair} != {None}:
        raise ValueError('"steps", "control_scale" and "repair" require "pipeline"')
    return template


def _parse_template_fields(
    fields: Any, parsers: dict[str, Callable[[Any], Any]], required: list[str]
) -> dict[str, Any]:
    """A null or empty field is treated as omitted."""
    if not isinstance(fields, dict):
        raise ValueError(f"expected an object with {' and '.join(map(json.dumps, required))}")
    values: dict[str, Any] = {}
    for name, value in fields.items():
        if name not in parsers:
            raise ValueError(f"unknown field {json.dumps(name)}; choose from {', '.join(parsers)}")
        try:
            values |= {} if value in (None, "") else {name: parsers[name](value)}
        except ValueError as error:
            raise ValueError(f'in "{name}", {error}') from error
    if missing := [name for name in required if name not in values]:
        raise ValueError(f'"{missing[0]}" is missing')
    return values


def _build_unique_key_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if duplicates := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"duplicate key {json.dumps(duplicates[0])}")
    return dict(pairs)


def _parse_template_string(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected a non-empty string, got {json.dumps(value)}")
    return value.strip()


def _parse_template_number(value: Any, maximum: float = math.inf) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"expected a finite number >= 0, such as 2.5, got {json.dumps(value)}")
    if number > maximum:
        raise ValueError(f"expected a number in [0, {maximum}], got {json.dumps(value)}")
    return number


def _parse_template_count(value: Any) -> int:
    number = _parse_template_number(value)
    if number < 1 or not number.is_integer():
        raise ValueError(f"expected an integer >= 1, got {json.dumps(value)}")
    return int(number)


def _parse_template_dtype(value: Any) -> str:
    if value not in TEMPLATE_DTYPES:
        raise ValueError(f"expected one of {', '.join(TEMPLATE_DTYPES)}, got {json.dumps(value)}")
    return value


def _parse_diffusers_class_name(value: Any, suffix: str) -> str:
    name = _parse_template_string(value)
    if not name.endswith(suffix) or name not in dir(diffusers):
        raise ValueError(f"diffusers has no {suffix.lower()} {json.dumps(name)}")
    return name


def _parse_template_scheduler(value: Any) -> dict[str, Any]:
    settings = value if isinstance(value, dict) else {"class": value}
    if settings.get("class") is None:
        return settings
    return settings | {"class": _parse_diffusers_class_name(settings["class"], "Scheduler")}


def reconfigure_scheduler(scheduler: SchedulerMixin, overrides: dict[str, Any]) -> SchedulerMixin:
    """Return a new scheduler with a template's "scheduler" field applied."""
    settings = dict(overrides)
    scheduler_class = getattr(diffusers, name) if (name := settings.pop("class", None)) else type(scheduler)
    if unknown := settings.keys() - inspect.signature(scheduler_class).parameters.keys():  # diffusers ignores these
        raise ValueError(f"{scheduler_class.__name__} has no setting {json.dumps(min(unknown))}.")
    return scheduler_class.from_config(scheduler.config, **settings)
