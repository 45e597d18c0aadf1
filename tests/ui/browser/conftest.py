"""Headless Chromium fixtures. Page loads are slow, so all tests in this package use one server and one tab."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.system import require_program
from tests.support.tiny import reduce_overscan
from tests.ui.browser.tab import DESKTOP, FRAME_COUNT, TIMEOUT_SECONDS, list_sessions, open_tab
from videocontrolnet import write_video
from videocontrolnet.ui.clip import get_sample_frames
from videocontrolnet.ui.server import open_server

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
CHROMIUM_FLAGS += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="package")
def browser():
    chromium = require_program("chromium")
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="package")
def server(browser):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")  # the page must work without a system ffmpeg
        patch.setenv("GRADIO_TEMP_DIR", "")  # the server sets it; `patch` restores it
        reduce_overscan(patch)
        with open_server("demo", None, "127.0.0.1") as page:
            page.context.pipe.unet.register_to_config(sample_size=16)  # avoids upsampling the small test frames
            yield page
    assert not page.context.root_directory.exists()


@pytest.fixture(scope="package")
def frames():
    return [frame[::4, ::4] for frame in get_sample_frames()[:FRAME_COUNT]]


@pytest.fixture(scope="package")
def clip(frames, tmp_path_factory):
    """A GIF, which a <video> element cannot play."""
    path = tmp_path_factory.mktemp("clip") / "village.gif"
    write_video(path, frames, rate=10)
    return path


@pytest.fixture(scope="package")
def shared_tab(browser, server):
    with open_tab(browser, server) as tab:
        tab.expect_status("^Upload a clip")
        yield tab


@pytest.fixture
def tab(shared_tab, server):
    tab = shared_tab
    tab.page.set_viewport_size(DESKTOP)
    tab.session.delete_data()
    tab.trigger_poll()
    tab.expect_status("^Your data was deleted")
    yield tab
    assert tab.requested_hosts - {None} == {"127.0.0.1"}
    assert not tab.script_errors
    session_directories = {session.directory for session in list_sessions(server)}
    assert set(server.context.root_directory.iterdir()) <= session_directories  # Gradio cached no file


@pytest.fixture
def second_tab(browser, server):
    """A tab with a separate session."""
    with open_tab(browser, server) as tab:
        yield tab
        tab.session.delete_data()
