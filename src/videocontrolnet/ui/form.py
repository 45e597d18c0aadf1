"""The form fields of the web page, and their conversion to Job settings."""

import re
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from ..jobs.settings import PRESET_NAMES, format_option

type Form = dict[str, Any]  # unparsed field values, by Job field name

SIZES = {"640×360": (640, 360), "960×540": (960, 540), "1280×720": (1280, 720), "1920×1080": (1920, 1080)}


class NumericField(NamedTuple):
    """Rendered as a text input, because a browser's number input silently coerces invalid text."""

    parse: Callable[[str], float]
    placeholder: str | None = None  # describes the default; None if the field is required


NUMERIC_FIELDS = {
    "seed": NumericField(int),
    "strength": NumericField(float),
    "guidance_scale": NumericField(float, "Model default"),
    "control_scale": NumericField(float, "Model default"),
    "steps": NumericField(int, "Model default"),
    "gop_size": NumericField(int, "Preset default"),
    "end": NumericField(float, "End of clip"),
}
LABELS = {
    "prompt": "Prompt",
    "negative_prompt": "Negative prompt",
    "mask": "Edit one object",
    "invert_mask": "Invert mask",
    "preset": "Preset",
    "size": "Max processing resolution",
    "seed": "Seed",
    "strength": "Strength",
    "guidance_scale": "Guidance scale",
    "control_scale": "ControlNet weight",
    "steps": "Steps",
    "gop_size": "Keyframe interval",
    "end": "End time (seconds)",
}


def generate_seed() -> str:
    return str(secrets.randbelow(1_000_000))


def make_default_form(pipe: Any = None) -> Form:
    strength = 1 if pipe is None else pipe.default_strength
    defaults = {"preset": PRESET_NAMES[0], "size": "960×540", "seed": generate_seed(), "strength": f"{strength:g}"}
    return dict.fromkeys(LABELS, "") | defaults | {"mask": [], "invert_mask": False}


def parse_form(form: Form) -> dict[str, Any]:
    """Return Job settings, except that `mask` is a list of brush strokes. Job validates the ranges."""
    settings: dict[str, Any] = {
        name: _parse_number(name, value) if name in NUMERIC_FIELDS else value or None for name, value in form.items()
    }
    if not (settings["prompt"] or "").strip():
        raise ValueError(f"{_quote_label('prompt')} must not be empty.")
    if settings.get("invert_mask") and not settings["mask"]:
        raise ValueError(f"{_quote_label('invert_mask')} requires a mask. Draw one, or clear the checkbox.")
    settings["size"] = SIZES[settings["size"]]
    if settings.get("control_scale") is not None:
        settings["control_scale"] = [settings["control_scale"]]
    return {name: value for name, value in settings.items() if value is not None}


def replace_options_with_labels(message: str) -> str:
    for name in LABELS:
        message = re.sub(rf"(?<![\w-]){format_option(name)}(?![\w-])", _quote_label(name), message)
    return message


def _parse_number(name: str, text: str | None) -> float | None:
    field, text = NUMERIC_FIELDS[name], (text or "").strip()
    if not text and field.placeholder:
        return None
    try:
        return field.parse(text.replace("−", "-"))
    except ValueError:
        expected = "an integer" if field.parse is int else "a number such as 0.5"
        raise ValueError(f"{_quote_label(name)} must be {expected}, got {text or 'an empty value'}") from None


def _quote_label(name: str) -> str:
    return f"“{LABELS[name]}”"
