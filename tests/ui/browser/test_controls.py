"""Uploads, form fields, the mask editor and accessibility."""

import re
from pathlib import Path

import av
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.ui.browser.tab import CLIP_SUMMARY, FRAME_COUNT, MASK_SECTION, PHONE, RETOUCH_SECTION, SETTINGS_SECTION
from videocontrolnet import open_video, write_video
from videocontrolnet.jobs.settings import DEMO_PROMPTS_MESSAGE
from videocontrolnet.ui import upload

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:gradio")


def test_upload_accepts_drops_directories_and_mpeg_streams_and_shows_progress(tab, frames, tmp_path):
    for name, container, codec in [("a.mpeg", "mpeg", "mpeg2video"), ("b.m2ts", "mpegts", "libx264")]:
        with av.open(tmp_path / name, "w", format=container) as file:
            stream = file.add_stream(codec, 25, width=96, height=64)
            for frame in [*map(av.VideoFrame.from_ndarray, map(np.ascontiguousarray, frames)), None]:
                file.mux(stream.encode(frame))
    tab.drop_path(tmp_path / "a.mpeg", "#input")
    tab.expect_status(f"a.mpeg: {CLIP_SUMMARY}")
    tab.upload_files(tmp_path / "b.m2ts")
    tab.expect_status(f"b.m2ts: {CLIP_SUMMARY}")
    write_video(tmp_path / "images", frames)
    with tab.emulate_network(uploadThroughput=50_000):
        tab.drop_path(tmp_path / "images", "#input")
        expect(tab.page.locator("#upload-frames button")).to_have_text(re.compile(r"Uploading… [1-9]\d%"))
        tab.save_screenshots("uploading", "#source")
    tab.expect_status(f"frames: {CLIP_SUMMARY}")
    assert np.array_equal(list(tab.session.clip.video), frames)


def test_invalid_upload_shows_plain_text_error_and_preserves_files(tab, server, clip, monkeypatch):
    tab.click_button("Render")
    tab.expect_status("^Error: Upload a clip first")
    tab.prepare_render(clip)
    files = set(server.context.root_directory.rglob("*"))
    tab.upload_files({"name": "_my_ <i>clip.mp4", "mimeType": "video/mp4", "buffer": b"no video"})
    tab.expect_status(r"^Error: _my_ <i>clip.mp4: not a video")
    playlist = b"ffconcat version 1.0\nfile village.gif\n"
    tab.upload_files({"name": "list.mp4", "mimeType": "video/mp4", "buffer": playlist})
    tab.expect_status("^Error: list.mp4: playlists are not supported")
    monkeypatch.setattr(upload, "MAX_UPLOAD_BYTES", 100)
    tab.upload_files(clip)
    expect(tab.page.locator("#upload-frames p")).to_have_text(upload.TOO_LARGE_MESSAGE)
    assert set(server.context.root_directory.rglob("*")) == files

    def raise_markup_error(*_):
        raise ValueError("<b>bold</b>\n**bold** ${1 + 1}")

    with server.context.pipe.text_encoder.register_forward_pre_hook(raise_markup_error):
        tab.click_button("Preview first frame")
        tab.expect_status(r"^Error: .*<b>bold</b> \*\*bold\*\* \$\{1 \+ 1\}")
    tab.click_button("Preview first frame")
    tab.expect_status("Preview with seed")


def test_second_clip_resets_settings_and_retains_previous_renders(tab, clip):
    tab.prepare_render(clip)
    tab.expand_section(MASK_SECTION)
    tab.draw_stroke((0.2, 0.2), (0.2, 0.8))
    tab.get_field("Invert mask").check()
    tab.get_field("End time").fill("0.2")
    tab.click_button("Render")
    tab.expect_status(f"Done: 2 of {FRAME_COUNT} frames .* your inverted mask")
    tab.upload_files(clip)
    tab.expect_status(CLIP_SUMMARY)
    expect(tab.get_field("Invert mask")).not_to_be_checked()
    expect(tab.get_field("End time")).to_have_value("")
    expect(tab.page.locator("#mask polyline, #result video, #preview img")).to_have_count(0)
    with tab.page.expect_download() as download:
        tab.page.locator("#renders a").click()
    assert download.value.suggested_filename == "village-restyled.mp4"
    assert len(open_video(download.value.path())) == 2


def test_invalid_field_error_names_its_label(tab, clip):
    tab.prepare_render(clip)
    for label, text, expected_error in [
        ("Steps", "2.5", "must be an integer, got 2.5"),
        ("Guidance scale", "abc", "must be a number such as 0.5, got abc"),
        ("Seed", "abc", "must be an integer, got abc"),
        ("Strength", "", "must be a number such as 0.5, got an empty value"),
        ("Keyframe interval", "2.5", "must be an integer, got 2.5"),
        ("End time (seconds)", "-1", "must be finite and at least 0.001, got -1.0"),
    ]:
        valid_text = tab.get_field(label).input_value()
        tab.get_field(label).fill(text)
        tab.click_button("Render")
        expect(tab.status).to_have_value(f"Error: “{label}” {expected_error}")
        tab.get_field(label).fill(valid_text)
    tab.save_screenshots("error")
    assert not tab.session.tasks


def test_mouse_and_touch_strokes_define_the_mask(tab, clip, tmp_path):
    tab.prepare_render(clip)
    tab.expand_section(MASK_SECTION)
    strokes = tab.page.locator("#mask polyline")
    tab.get_field("Brush").fill("15")
    for index, x in enumerate((0.125, 0.25, 0.375, 0.75)):
        tab.draw_stroke((x, 0.25), (x, 0.75), use_touch=index > 1)
        column = round(96 * x)
        expect(strokes.nth(index)).to_have_attribute("points", re.compile(f"^{column},16,.*,{column},48$"))
    tab.click_button("Clear")
    expect(strokes).to_have_count(0)
    tab.click_button("Undo")
    expect(tab.page.get_by_role("button", name=f"{MASK_SECTION} (4 strokes)")).to_be_visible()
    tab.page.reload()
    tab.expand_section(MASK_SECTION)
    tab.click_button("Undo")
    expect(strokes).to_have_count(3)
    tab.get_field("Invert mask").check()
    tab.save_screenshots("mask", "#mask")
    tab.get_field("Invert mask").uncheck()
    tab.expand_section(SETTINGS_SECTION)
    tab.get_field("End time").fill("0.3")
    tab.click_button("Render")
    tab.expect_status("Done.* and your mask")
    difference = np.abs(tab.read_result(tmp_path) - np.array(list(open_video(clip, end=0.3)))).mean(axis=(0, 3))
    assert difference[20:44, 14:34].mean() > 3 * difference[20:44, 66:78].mean()


def compute_contrast_ratio(first, second):
    """Return the WCAG contrast ratio of two sRGB colors."""
    values = np.array([first, second]) / 255
    linear = np.where(values < 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    luminances = linear @ [0.2126, 0.7152, 0.0722]
    return (luminances.max() + 0.05) / (luminances.min() + 0.05)


def test_phone_layout_fits_and_both_themes_meet_wcag_contrast(tab, clip):
    tab.prepare_render(clip)
    tab.get_field("End time").fill("0.1")
    tab.page.set_viewport_size(PHONE)
    assert tab.status.evaluate("box => box.scrollHeight <= box.clientHeight")
    for button, status, selector in [("Preview first frame", "^Preview", "#preview"), ("Render", "Done", "#result")]:
        tab.get_button(button).evaluate("element => element.scrollIntoView({block: 'center'})")
        tab.get_button(button).tap()
        tab.expect_status(status)
        tab.expect_in_viewport(selector, "#status")
    tab.expand_section(MASK_SECTION)
    tab.expand_section(RETOUCH_SECTION)
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    tab.get_field("Steps").fill("0")
    tab.click_button("Render")
    tab.expect_status("Error")
    tab.save_screenshots("settings", "#renders")
    for theme in ("dark", "light"):
        tab.set_theme(theme)
        tab.page.evaluate("document.getAnimations().forEach(animation => animation.cancel())")
        samples = tab.page.evaluate(Path(__file__).with_name("contrast_samples.js").read_text())
        assert {"checkbox", "Describe a style", DEMO_PROMPTS_MESSAGE, "Render"} <= {
            name.strip() for name, *_ in samples
        }
        for name, foreground, background, min_ratio in samples:
            assert compute_contrast_ratio(foreground, background) >= min_ratio, (theme, name)
