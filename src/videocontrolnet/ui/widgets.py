"""Custom HTML components. No user-supplied text is interpolated into their markup."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

import gradio as gr
from PIL import Image, ImageDraw

from .clip import Clip
from .upload import MAX_UPLOAD_BYTES, TOO_LARGE_MESSAGE

FILE_ROUTE = "gradio_api/file"
MIN_LABELED_FRACTION = 0.02  # of the timeline width; a narrower cell cannot fit its label

LEGEND = """<div class="legend">
<span><b class="type-I">I</b> fully generated</span>
<span><b class="type-P">P</b> warped, with occlusions inpainted</span>
<span><b class="type-B">B</b> interpolated between two keyframes</span>
</div>"""


class Stroke(TypedDict):
    """A brush stroke, in pixel coordinates of the clip."""

    width: float
    points: list[tuple[int, int]]


def read_asset(name: str) -> str:
    return (Path(__file__).parent / "assets" / name).read_text("utf-8")


def make_widget(name: str, value: Any, elem_id: str, **parameters: Any) -> gr.HTML:
    """`parameters` are substituted here, because Gradio drops custom props when it updates a collapsed component."""
    template = read_asset(f"{name}.html").format(**parameters) if parameters else read_asset(f"{name}.html")
    return gr.HTML(value, html_template=template, js_on_load=read_asset(f"{name}.js"), elem_id=elem_id)


def make_uploader(text: str, route: str, drop_selector: str) -> gr.HTML:
    """A button that posts files to /session/`route`, as does a drop on `drop_selector`. A true value enables it."""
    limits = {"max_bytes": MAX_UPLOAD_BYTES, "too_large_message": TOO_LARGE_MESSAGE}
    return make_widget("upload", False, f"upload-{route}", text=text, route=route, selector=drop_selector, **limits)


def build_editor_value(clip: Clip | None, strokes: Sequence[Stroke]) -> dict[str, Any]:
    url = f"{FILE_ROUTE}={quote(clip.thumbnail_path.as_posix())}" if clip else ""
    width, height = (clip.video.width, clip.video.height) if clip else (1, 1)
    return {"imageUrl": url, "width": width, "height": height, "brushSize": 7, "strokes": strokes}


def rasterize_strokes(strokes: Sequence[Stroke], width: int, height: int) -> Image.Image:
    mask = Image.new("L", (width, height))
    draw = ImageDraw.Draw(mask)
    for stroke in strokes:
        points = [(x, y) for x, y in stroke["points"]]
        draw.line(points, fill=255, width=round(stroke["width"]))
        for point in points:
            draw.circle(point, stroke["width"] / 2, fill=255)
    return mask


def render_timeline(frame_types: Mapping[int, str], frame_count: int) -> str:
    """Return HTML with one cell per run of frames of the same type. Pending frames are blank."""
    groups = groupby(range(frame_count), lambda index: frame_types.get(index, ""))
    cells = "".join(
        f'<span class="type-{frame_type}" style="flex-grow: {len(run)}" title="From frame {run[0]}">'
        f"{frame_type if len(run) >= MIN_LABELED_FRACTION * frame_count else ''}</span>"
        for frame_type, run in [(frame_type, list(indices)) for frame_type, indices in groups]
    )
    return f'<div class="timeline">{cells}</div>{LEGEND}'
