"""Previews, renders and retouched keyframes."""

from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.ui.browser.tab import FRAME_COUNT, RETOUCH_SECTION, SETTINGS_SECTION, forbid_generation, pause_generation
from videocontrolnet.jobs.settings import DEMO_PROMPTS_MESSAGE

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:gradio")


def test_render_continues_through_reload_and_plays_beside_input(tab, server):
    tab.save_screenshots("empty")
    tab.click_button("Use the sample")
    tab.expect_status("sample.mp4: 48 frames")
    tab.get_field("Prompt").fill("ink sketch")
    tab.expand_section(SETTINGS_SECTION)
    tab.get_field("Steps").fill("1")
    tab.get_field("Max processing resolution").click()
    tab.page.get_by_role("option", name="640×360").click()
    tab.get_field("End time").fill("0.25")
    seed = tab.get_field("Seed").input_value()
    with pause_generation(server, after_frames=1):
        tab.click_button("Render")
        tab.expect_status("Rendering: 1 of 4 frames")
        tab.page.reload()
        tab.expect_status(r"Rendering: 1 of 4 frames, \d\d:\d\d elapsed")
        expect(tab.get_button("Render")).to_be_disabled()
    tab.expect_status(f"Done: 4 of 48 frames with seed {seed}")
    for video in ("#input video", "#result video"):
        has_played_script = "video => video.played.length && video.videoWidth == 384"
        tab.page.wait_for_function(has_played_script, arg=tab.page.locator(video).element_handle())
    tab.expect_in_viewport("#input", "#result", "#status")
    tab.save_screenshots("result")
    expect(tab.page.locator("#input video")).to_have_js_property("paused", True)  # the result has ended
    tab.expand_section(SETTINGS_SECTION)
    expected_values = {"Prompt": "ink sketch", "Steps": "1", "Seed": seed, "Max processing resolution": "640×360"}
    for label, value in expected_values.items():
        expect(tab.get_field(label)).to_have_value(value)


def test_render_starts_with_previewed_frame_after_double_click(tab, clip):
    tab.prepare_render(clip)
    tab.save_screenshots("uploaded")
    tab.click_button("Preview first frame")
    tab.expect_status("Preview with seed")
    expect(tab.page.locator("#notes")).to_be_hidden()
    first_preview, first_status = tab.read_preview(), tab.status.input_value()
    tab.get_button("Try another seed").dblclick()
    tab.expect_status(f"^(?!{first_status})Preview with seed")
    tab.save_screenshots("preview")
    tab.get_field("End time").fill("0.1")
    tab.click_button("Render")
    tab.expect_status(f"Done.* with seed {tab.get_field('Seed').input_value()}[.]")
    assert not np.array_equal(tab.read_preview(), first_preview)
    assert np.array_equal(tab.read_preview(), Image.open(tab.session.result.keyframes[0]))


def test_unsupported_demo_prompt_shows_note(tab, clip):
    tab.prepare_render(clip)
    tab.get_field("Prompt").fill("a cyberpunk city")
    tab.click_button("Preview first frame")
    expect(tab.page.locator("#notes textarea")).to_have_value(DEMO_PROMPTS_MESSAGE)
    tab.save_screenshots("note")


def test_keyframes_are_downloaded_retouched_and_rendered_again(tab, clip, tmp_path):
    tab.prepare_render(clip)
    tab.click_button("Render")
    tab.expect_status("Done")
    original = tab.read_result(tmp_path)
    tab.expand_section(RETOUCH_SECTION)
    with tab.page.expect_download() as download:
        tab.page.get_by_text("Download keyframes", exact=True).click()
    with ZipFile(download.value.path()) as archive:
        assert {"00000.png", "00003.png", "00006.png"} <= set(archive.namelist())
        expect(tab.page.locator("#keyframes img")).to_have_count(len(archive.namelist()))
        archive.extractall(directory := tmp_path / "keyframes")
    image = Image.open(directory / "00006.png")
    image.paste((255, 0, 0), (30, 20, 60, 44))
    for path in (directory / "00006.png", tmp_path / "00099.png"):
        image.save(path)
    tab.upload_files([directory / "00006.png", tmp_path / "00099.png"], "Upload retouched frames")
    tab.expect_status("^Error: .*99")
    tab.upload_files(directory / "00003.png", "Upload retouched frames")
    tab.expect_status("identical to the generated ones")
    tab.drop_path(directory, "#keyframes")
    tab.expect_status("Render again to use your 1 keyframe[.]")
    tab.save_screenshots("retouch", "#retouch")
    with forbid_generation(tab.server):
        tab.click_button("Render")
        tab.expect_status("Done.* using 1 retouched keyframe")
    difference = np.abs(tab.read_result(tmp_path) - original)[:, 24:40, 36:54].mean(axis=(1, 2, 3))
    assert difference[:4].max() < 5
    assert difference[5:].min() > 30
    tab.get_field("End time").fill("0.1")  # excludes the retouched keyframe
    tab.click_button("Render")
    tab.expect_status(rf"Done: 1 of {FRAME_COUNT} frames with seed \d+[.]")
    tab.get_field("End time").fill("")
    tab.click_button("Remove my keyframes")
    tab.expect_status("removed")
    tab.click_button("Render")
    tab.expect_status("Done")
    assert np.array_equal(tab.read_result(tmp_path), original)
