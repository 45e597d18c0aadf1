"""A contact sheet of the intermediate images of a keyframe or repaired frame, like the paper's Figure 7."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw
from torchvision.utils import flow_to_image

from .components.ops.images import as_rgb, resize_image, scale_to_area, to_image, to_tensor
from .components.ops.warping import compute_residual
from .components.propagation.output import KeyframeRecord, OutputFrame
from .components.propagation.painter import PaintRequest
from .components.propagation.warped_frame import FrameWarper
from .components.storage.atomic_write import open_atomic_file
from .media.numbering import format_frame_name

PANEL_NAMES = ("source", "condition", "flow", "occlusion", "residual", "mask", "warped", "result")
COLUMN_COUNT = 4
PANEL_AREA = 640 * 360
MIN_COLUMN_WIDTH = 320  # pixels; fits the longest label
LABEL_HEIGHT = 28
PANEL_GAP = 6
BACKGROUND_COLOR = (48, 52, 64)
WHITE_ERROR = 0.25  # the RMS residual that is drawn as white


class Panel(NamedTuple):
    image: np.ndarray | None  # uint8 [H,W,3]; None if the panel does not apply
    caption: str


def write_debug_picture(directory: str | Path, frame: OutputFrame) -> Path:
    """Write the contact sheet of a frame with a record as `directory`/00012.png, and return its path."""
    path = Path(directory) / format_frame_name(frame.index)
    sheet = _draw_contact_sheet(build_debug_panels(frame), scale_to_area(frame.image.shape, PANEL_AREA))
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic_file(path, purpose="debug sheet", clean_up=False) as temporary_path:
        sheet.save(temporary_path, compress_level=1)
    return path


def build_debug_panels(frame: OutputFrame) -> dict[str, Panel]:
    if frame.repairs:
        return _build_repair_panels(frame)
    if frame.record is None:
        raise ValueError(f"Frame {frame.index} has no record. Keyframes and repairs have one with `records=True`.")
    return {
        "source": Panel(frame.record.source, f"frame {frame.index}, shot {frame.shot}"),
        **_build_motion_panels(frame.record),
        **_build_painter_panels([] if frame.record.request is None else [frame.record.request]),
        "result": Panel(frame.image, f"{frame.kind}-frame"),
    }


def _build_repair_panels(frame: OutputFrame) -> dict[str, Panel]:
    first, holes = frame.repairs[0], np.any([request.holes for request in frame.repairs], axis=0)
    return {
        "source": Panel(first.source, f"frame {frame.index}, shot {frame.shot}"),
        **dict.fromkeys(("flow", "occlusion"), Panel(None, "none in a repair")),
        "residual": Panel(as_rgb(holes), "white is where prediction failed"),
        "warped": Panel(first.canvas, "the prediction"),
        **_build_painter_panels(frame.repairs),
        "result": Panel(frame.image, f"B-frame, repairs: {len(frame.repairs)}"),
    }


def _build_motion_panels(record: KeyframeRecord) -> dict[str, Panel]:
    if record.field is None or record.previous_buffer is None:
        return dict.fromkeys(("flow", "occlusion", "residual", "warped"), Panel(None, "none in an I-frame"))
    flow, visibility = record.field
    warped = FrameWarper(record.previous_buffer.references[-1].frame, sharp=True)(record.field)
    error = compute_residual(to_tensor(record.source, flow.device), warped.warped_source)
    return {
        "flow": Panel(as_rgb(flow_to_image(flow[0].cpu())), f"up to {flow.norm(dim=1).max():.1f} px"),
        "occlusion": Panel(as_rgb(to_image(1 - visibility)), "white is disoccluded"),
        "residual": Panel(as_rgb(to_image(error.sqrt() / WHITE_ERROR)), f"white is an error of {WHITE_ERROR}"),
        "warped": Panel(to_image(warped.stylized), "the previous keyframe"),
    }


def _build_painter_panels(requests: Sequence[PaintRequest]) -> dict[str, Panel]:
    if not requests:
        return dict.fromkeys(("condition", "mask"), Panel(None, "nothing was generated"))
    conditions = [as_rgb(request.notes["condition"]) for request in requests if "condition" in request.notes]
    mask = np.any([request.mask for request in requests], axis=0)
    return {
        "condition": Panel(np.max(conditions, axis=0), "") if conditions else Panel(None, "not set by the painter"),
        "mask": Panel(as_rgb(mask), f"white is generated, {mask.mean():.1%}"),
    }


def _draw_contact_sheet(panels: dict[str, Panel], shape: tuple[int, int]) -> Image.Image:
    height, width = shape
    cell_width, cell_height = max(width, MIN_COLUMN_WIDTH) + PANEL_GAP, LABEL_HEIGHT + height + PANEL_GAP
    size = PANEL_GAP + COLUMN_COUNT * cell_width, len(PANEL_NAMES) // COLUMN_COUNT * cell_height
    sheet = Image.new("RGB", size, BACKGROUND_COLOR)
    draw = ImageDraw.Draw(sheet)
    for index, name in enumerate(PANEL_NAMES):
        (image, caption), (row, column) = panels[name], divmod(index, COLUMN_COUNT)
        left, top = PANEL_GAP + column * cell_width, LABEL_HEIGHT + row * cell_height
        draw.text((left, top - 8), f"{name}: {caption}" if caption else name, "white", anchor="ls", font_size=17)
        if image is None:
            right, bottom = left + width - 1, top + height - 1
            draw.line([(left, top), (right, bottom), (right, top), (left, bottom), (left, top), (right, top)], "gray")
            draw.line([(left, bottom), (right, bottom)], "gray")
        else:
            sheet.paste(Image.fromarray(resize_image(image, shape, cv2.INTER_NEAREST)), (left, top))
    return sheet
