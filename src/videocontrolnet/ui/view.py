"""Component properties as a pure function of the session, so that any browser tab can be rebuilt at any time."""

from typing import Any

from .form import LABELS
from .layout import Layout
from .messages import format_count, format_message
from .session import Session
from .task import Task
from .widgets import build_editor_value, render_timeline

type View = dict[Any, dict[str, Any]]  # properties by component


def build_view(page: Layout, session: Session) -> View:
    """Return the properties of all components except the form fields."""
    task, is_idle = session.task, not session.is_busy  # read first: a task stores its result before `task` is cleared
    message, is_error, notes = session.status
    clip, result, stroke_count = session.clip, session.result, len(session.form["mask"])
    latest_render = task if task and not task.job.preview else result
    timeline = render_timeline(latest_render.frame_types, latest_render.frame_count) if latest_render else ""
    outputs = [str(render.job.output) for render in reversed(session.renders) if render.is_finished]
    start_buttons = page.sample_button, page.preview_button, page.reseed_button, page.render_button
    notes = [format_message(note, session.directory) for note in notes]
    return {
        **{button: {"interactive": is_idle} for button in start_buttons},
        page.clip_uploader: {"value": is_idle},
        page.cancel_button: {"interactive": not is_idle},
        page.status: {"value": message, "elem_classes": ["failed"] if is_error else []},
        page.notes: {"value": "\n".join(notes), "visible": bool(notes)},
        page.input: {"value": clip and clip.proxy_path, "label": "Input" if clip else "Input: drop a clip here"},
        page.preview: _build_preview_properties(session, task),
        page.result: {"value": result and result.job.output},
        page.timeline: {"value": timeline},
        page.mask_section: {"visible": bool(clip), "label": _append_count(LABELS["mask"], stroke_count, "stroke")},
        page.renders: {"value": outputs, "visible": bool(outputs)},
        **_build_retouch_view(page, session, is_idle),
    }


def build_field_properties(session: Session, name: str) -> dict[str, Any]:
    if name == "mask":
        return {"value": build_editor_value(session.clip, session.form[name])}
    return {"value": session.form[name], "interactive": True}


def _build_preview_properties(session: Session, task: Task | None) -> dict[str, Any]:
    if task and (keyframe := task.latest_keyframe):
        return {"value": keyframe[0], "label": f"Frame {keyframe[1]}"}
    if preview := session.preview:
        return {"value": min(preview.job.output.glob("*.png"), default=None), "label": "Preview"}
    if session.result and (keyframes := session.result.keyframes):
        return {"value": keyframes[min(keyframes)], "label": f"Frame {min(keyframes)}"}
    return {"value": None, "label": "Preview"}


def _build_retouch_view(page: Layout, session: Session, is_idle: bool) -> View:
    clip, result = session.clip, session.result
    uploads = clip.user_keyframes if clip else {}
    paths, repaired = (result.keyframes | uploads, result.repaired_numbers) if result else (uploads, set())
    suffixes = dict.fromkeys(repaired, " (repair)") | dict.fromkeys(uploads, " (retouched)")
    numbers = sorted(paths, key=lambda number: (number in repaired, number))
    gallery = [(str(paths[number]), paths[number].name + suffixes.get(number, "")) for number in numbers]
    label = _append_count("Retouch keyframes", len(uploads), "upload")
    return {
        page.retouch_section: {"visible": bool(clip), "label": label},
        page.keyframes: {"value": gallery, "visible": bool(gallery)},
        page.archive_button: {"value": result and result.archive_path, "interactive": result is not None},
        page.keyframe_uploader: {"value": is_idle},
        page.remove_keyframes_button: {"interactive": is_idle and bool(uploads)},
    }


def _append_count(label: str, count: int, noun: str) -> str:
    """The count shows that a collapsed section has active settings."""
    return f"{label} ({format_count(count, noun)})" if count else label
