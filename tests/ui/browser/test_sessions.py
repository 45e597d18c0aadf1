"""Session persistence, isolation and expiry."""

import re
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.ui.browser.tab import (
    CLIP_SUMMARY,
    FRAME_COUNT,
    TIMEOUT_SECONDS,
    forbid_generation,
    list_sessions,
    pause_generation,
)
from videocontrolnet.ui import session_store

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:gradio")


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_session_survives_disconnection_preview_and_reload(tab, server, clip):
    tab.prepare_render(clip)
    banner = tab.page.get_by_text("No connection")
    with pause_generation(server, after_frames=2):
        tab.click_button("Render")
        tab.expect_status(f"Rendering: 4 of {FRAME_COUNT} frames, about .* remaining")
        tab.save_screenshots("rendering")
        with tab.emulate_network(offline=True):
            expect(banner).to_be_visible()
            for _ in range(3):  # polling must continue after repeated failures
                with tab.page.expect_event("requestfailed", lambda request: request.url.endswith("/revision")):
                    tab.trigger_poll()
            tab.save_screenshots("offline")
    tab.expect_status("Done")
    expect(banner).to_be_hidden()
    expect(tab.page.locator(".timeline span")).to_have_text(list("IBPBP"))
    result = tab.fetch_source("#result video")

    with tab.page.expect_event("load"), tab.emulate_network(offline=True):
        tab.click_button("Preview first frame")  # the request fails, so Gradio reloads the page on reconnection
        expect(banner).to_be_visible()
        expect(tab.page.locator(".toast-body").first).to_be_attached()
        expect(tab.page.locator(".toast-body").first).to_be_hidden()
    tab.click_button("Preview first frame")
    tab.expect_status("Preview with seed")
    assert tab.fetch_source("#result video") == result
    with forbid_generation(server):  # equal settings reuse the result
        tab.click_button("Render")
        tab.expect_status("Done")
    tab.get_field("Prompt").fill("blueprint")
    tab.get_field("Prompt").press("Enter")
    tab.expect_status("Preview with seed")
    preview = tab.read_preview()
    tab.page.reload()
    tab.expect_status("Preview with seed")
    assert tab.fetch_source("#result video") == result
    assert np.array_equal(tab.read_preview(), preview)


def test_concurrent_sessions_are_isolated_and_renders_are_queued(tab, second_tab, server, clip):
    second_tab.get_field("Prompt").fill("blueprint")
    with tab.emulate_network(uploadThroughput=20_000), second_tab.emulate_network(uploadThroughput=20_000):
        tab.upload_files(clip)
        second_tab.upload_files(clip)
    tab.expect_status(CLIP_SUMMARY)
    second_tab.expect_status(CLIP_SUMMARY)
    assert tab.fetch_source("#input video")
    assert second_tab.page.request.get(tab.get_source_url("#input video")).status == 404

    tab.fill_fast_settings()
    with pause_generation(server, after_frames=2):
        tab.click_button("Render")
        tab.expect_status(f"Rendering: 4 of {FRAME_COUNT} frames")
        second_tab.click_button("Render")
        second_tab.expect_status("Waiting for another user")
        expect(second_tab.get_field("Prompt")).to_have_value("blueprint")
        expect(second_tab.page.locator("#preview img, .timeline .type-I")).to_have_count(0)
        second_tab.save_screenshots("waiting")
        second_tab.click_button("Cancel")
        second_tab.expect_status("Cancelled")
        tab.click_button("Cancel")
        tab.expect_status("Cancelling")
    tab.expect_status("Cancelled")
    tab.save_screenshots("cancelled")
    assert not list(server.context.root_directory.rglob("*-restyled.mp4"))
    tab.page.once("dialog", lambda dialog: dialog.dismiss())
    tab.click_button("Delete my data")
    tab.click_button("Render")
    tab.expect_status("Done")
    expect(tab.page.locator("#notes textarea")).to_have_value(re.compile(f"Resuming .* 4 of {FRAME_COUNT} frames"))
    expect(tab.page.locator(".timeline span")).to_have_text(list("IBPBP"))

    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.click_button("Delete my data")
    tab.expect_status("Your data was deleted")
    tab.save_screenshots("deleted")
    wait_until(lambda: not tab.session.directory.exists())
    assert second_tab.fetch_source("#input video")


def test_session_expires_after_ttl_unless_busy(tab, server, clip, monkeypatch):
    expect(tab.page.get_by_text(f"deleted after {session_store.SESSION_TTL_HOURS} inactive hours")).to_be_visible()
    tab.prepare_render(clip)
    directory = tab.session.directory
    server.sessions.delete_expired()
    monkeypatch.setattr(session_store, "SESSION_TTL_HOURS", 0)
    with pause_generation(server, after_frames=0):
        tab.click_button("Preview first frame")
        tab.expect_status("Generating")
        server.sessions.delete_expired()
    tab.expect_status("Preview with seed")
    server.sessions.delete_expired()
    assert not directory.exists()
    tab.expect_status("^Upload a clip")
    expect(tab.page.locator("#input video, #preview img")).to_have_count(0)


def test_request_without_cookie_is_rejected_and_creates_no_session(tab, server, clip):
    tab.upload_files(clip)
    tab.expect_status(CLIP_SUMMARY)
    sessions = list_sessions(server)
    for url, status in [(tab.get_source_url("#input video"), 404), (f"{server.blocks.local_url}session/revision", 401)]:
        with pytest.raises(HTTPError, match=str(status)):
            build_opener(ProxyHandler({})).open(url)
    assert list_sessions(server) == sessions
