"""The Gradio components of the web page."""

from collections.abc import Collection
from typing import Any

import gradio as gr

from ..jobs.settings import PRESET_NAMES
from .form import LABELS, NUMERIC_FIELDS, SIZES
from .session_store import SESSION_TTL_HOURS
from .widgets import build_editor_value, make_uploader, make_widget

VIDEO_HEIGHT, IMAGE_HEIGHT = 290, 224  # #workspace then fits a 1280×800 viewport
IMAGE_OPTIONS: dict[str, Any] = {"interactive": False, "buttons": ["download", "fullscreen"]}

# Gradio's default hints, primary button and checkbox fail the WCAG contrast ratios: 4.5:1 for text, 3:1 for borders.
THEME = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]).set(
    body_text_color_subdued="*neutral_600",
    body_text_color_subdued_dark="*neutral_300",
    block_label_text_color="*neutral_600",
    block_title_text_color="*neutral_700",
    input_placeholder_color="*neutral_500",
    input_placeholder_color_dark="*neutral_400",
    checkbox_border_color="*neutral_500",
    checkbox_border_color_dark="*neutral_400",
    checkbox_border_color_hover="*neutral_500",
    checkbox_border_color_hover_dark="*neutral_400",
    button_primary_background_fill="*primary_700",
    button_primary_background_fill_dark="*primary_700",
    button_primary_background_fill_hover="*primary_800",
    button_primary_background_fill_hover_dark="*primary_800",
)


class Layout:
    """Construct inside a `gr.Blocks` context. Components are empty and disabled until the first refresh."""

    def __init__(self, prompt_hint: str, unsupported_fields: Collection[str]) -> None:
        self.fields: dict[str, Any] = {}
        self._unsupported_fields = unsupported_fields
        gr.Markdown("## VideoControlNet\nRestyle a video, or one object in it, from a prompt.")
        with gr.Column(elem_id="workspace"):
            self._build_workspace(prompt_hint)
        with gr.Accordion(LABELS["mask"], open=False, visible=False) as self.mask_section:
            gr.Markdown("Cover the whole object, up to its outline. The mask is tracked through the first shot.")
            # `gr.ImageEditor` returns only pixels, so its strokes could not be undone after a page reload.
            self.fields["mask"] = make_widget("brush", build_editor_value(None, []), "mask")
            self._add_field("invert_mask", gr.Checkbox)
        with gr.Accordion("Retouch keyframes", open=False, visible=False, elem_id="retouch") as self.retouch_section:
            self._build_retouch_section()
        with gr.Accordion("Advanced settings", open=False):
            self._build_settings_section()
        self.renders = gr.File(label="Your renders", interactive=False, visible=False, elem_id="renders")
        with gr.Row():
            with gr.Column(min_width=300):
                gr.Markdown(f"Your data is deleted after {SESSION_TTL_HOURS} inactive hours, or when the server stops.")
            self.delete_button = gr.Button("Delete my data", scale=0, min_width=190, elem_id="delete")
        # The poller's value is the client's state revision. It fires `stale` while the server's revision differs.
        self.poller = make_widget("poller", {"revision": "", "versions": {}}, "poller")

    def _build_workspace(self, prompt_hint: str) -> None:
        player: dict[str, Any] = {"interactive": False, "height": VIDEO_HEIGHT, "buttons": ["download"], "loop": True}
        with gr.Row(elem_id="source"):
            with gr.Column(min_width=140):
                self.clip_uploader = make_uploader("Upload a clip", "frames", "#input, #source")
            with gr.Column(min_width=140):
                self.sample_button = _make_button("Use the sample")
        self.input = gr.Video(label="Input: drop a clip here", elem_id="input", **player)
        with gr.Column(elem_id="prompt"):
            self._add_field("prompt", gr.Textbox, placeholder="Describe a style", info=prompt_hint or None, max_lines=4)
            with gr.Row():
                self.preview_button = _make_button("Preview first frame")
                self.reseed_button = _make_button("Try another seed")
        self.preview = gr.Image(label="Preview", elem_id="preview", height=IMAGE_HEIGHT, **IMAGE_OPTIONS)
        # Notes and status are text boxes, because Gradio's toasts and Markdown would interpret a file name as HTML.
        self.notes = gr.Textbox(label="Notes", container=False, interactive=False, visible=False, elem_id="notes")
        with gr.Row(elem_id="actions"):
            self.render_button, self.cancel_button = _make_button("Render", variant="primary"), _make_button("Cancel")
        self.result = gr.Video(label="Result", elem_id="result", autoplay=True, **player)
        self.timeline = gr.HTML(elem_id="timeline")
        self.status = gr.Textbox(label="Status", container=False, interactive=False, elem_id="status")

    def _build_retouch_section(self) -> None:
        gr.Markdown(
            "Download the keyframes, paint over any of them, and upload those under the same file names. "
            "The next render changes only the neighboring frames."
        )
        self.keyframes = gr.Gallery(label="Keyframes", object_fit="contain", elem_id="keyframes", **IMAGE_OPTIONS)
        with gr.Row():
            self.archive_button = gr.DownloadButton("Download keyframes", interactive=False, min_width=220)
            with gr.Column(min_width=220):
                self.keyframe_uploader = make_uploader("Upload retouched frames", "keyframes", "#retouch")
            self.remove_keyframes_button = _make_button("Remove my keyframes", min_width=220)

    def _build_settings_section(self) -> None:
        with gr.Row():
            self._add_field("preset", gr.Dropdown, choices=PRESET_NAMES)
            self._add_field("size", gr.Dropdown, choices=list(SIZES))
            self._add_field("negative_prompt", gr.Textbox, max_lines=1)
        with gr.Row():
            for name, field in NUMERIC_FIELDS.items():
                self._add_field(name, gr.Textbox, placeholder=field.placeholder, max_lines=1, min_width=150)

    def _add_field(self, name: str, component_class: Any, **options: Any) -> None:
        if name not in self._unsupported_fields:
            self.fields[name] = component_class(label=LABELS[name], interactive=False, **options)


def _make_button(text: str, min_width: int = 140, **options: Any) -> gr.Button:
    return gr.Button(text, interactive=False, min_width=min_width, **options)
