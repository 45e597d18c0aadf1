"""Page object for the web page. Set UI_SCREENSHOTS to a directory to save screenshots of its states."""

import io
import os
import re
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from videocontrolnet import open_video

TIMEOUT_SECONDS = 60
FRAME_COUNT = 7  # of the `clip` fixture
CLIP_SUMMARY = f"{FRAME_COUNT} frames of 96×64"
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
MASK_SECTION, RETOUCH_SECTION, SETTINGS_SECTION = "Edit one object", "Retouch keyframes", "Advanced settings"

DISABLE_LOOP_SCRIPT = "addEventListener('playing', ({target}) => target.loop = !target.closest('#result'), true)"


class Tab:
    def __init__(self, context, server):
        self.page, self.server = context.new_page(), server
        self.devtools = context.new_cdp_session(self.page)  # dispatches trusted input events
        self.requested_hosts, self.script_errors = set(), []
        self.page.on("request", lambda request: self.requested_hosts.add(urlsplit(request.url).hostname))
        self.page.on("pageerror", lambda error: self.script_errors.append(error))
        self.page.add_init_script(DISABLE_LOOP_SCRIPT)  # looped playback uses half a CPU core
        self.page.goto(server.blocks.local_url)
        self.status = self.page.locator("#status textarea")

    @property
    def session(self):
        (cookie,) = self.page.context.cookies()
        return self.server.sessions.get_or_create(cookie["value"])

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def click_button(self, name):
        self.get_button(name).click()

    def get_field(self, label):
        return self.page.get_by_label(label).first

    def expand_section(self, name):
        header = self.page.get_by_role("button", name=name)
        if "open" not in header.get_attribute("class").split():
            header.click()

    def trigger_poll(self):
        self.page.keyboard.press("Shift")  # user activity resets the polling interval

    def expect_status(self, pattern):
        expect(self.status).to_have_value(re.compile(pattern))

    def expect_in_viewport(self, *selectors):
        for selector in selectors:
            expect(self.page.locator(selector)).to_be_in_viewport(ratio=0.99)

    def upload_files(self, files, button="Upload a clip"):
        with self.page.expect_file_chooser() as chooser:
            self.click_button(button)
        chooser.value.set_files(files)

    def fill_fast_settings(self):
        self.get_field("Prompt").fill("ink sketch")
        self.expand_section(SETTINGS_SECTION)
        self.get_field("Steps").fill("1")
        self.get_field("Keyframe interval").fill("3")

    def prepare_render(self, clip):
        self.upload_files(clip)
        self.expect_status(CLIP_SUMMARY)
        self.fill_fast_settings()

    def drop_path(self, path, selector):
        data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
        (point,) = self._to_viewport_points(selector, [(0.5, 0.5)])
        for event_type in ("dragEnter", "dragOver", "drop"):
            self.devtools.send("Input.dispatchDragEvent", {"type": event_type, "data": data, **point})

    def draw_stroke(self, start, end, *, use_touch=False):
        """`start` and `end` are (x, y) fractions of the image size."""
        first, *remaining = self._to_viewport_points("#mask svg", np.linspace(start, end, 5).tolist())
        if use_touch:
            for phase, points in [("Start", [first]), *(("Move", [point]) for point in remaining), ("End", [])]:
                self.devtools.send("Input.dispatchTouchEvent", {"type": f"touch{phase}", "touchPoints": points})
            return
        self.page.mouse.move(**first)
        self.page.mouse.down()
        for point in remaining:
            self.page.mouse.move(**point)
        self.page.mouse.up()

    def get_source_url(self, selector):
        return self.page.locator(selector).evaluate("element => element.src")

    def fetch_source(self, selector):
        response = self.page.request.get(self.get_source_url(selector))
        assert response.ok
        return response.body()

    def read_preview(self):
        return np.asarray(Image.open(io.BytesIO(self.fetch_source("#preview img"))), float)

    def read_result(self, directory):
        (directory / "result.mp4").write_bytes(self.fetch_source("#result video"))
        return np.array(list(open_video(directory / "result.mp4")), float)

    def set_theme(self, theme):
        self.page.emulate_media(color_scheme=theme)
        self.page.wait_for_function("dark => document.body.classList.contains('dark') == dark", arg=theme == "dark")

    def save_screenshots(self, state, selector="#workspace"):
        if not (directory := os.environ.get("UI_SCREENSHOTS")):
            return
        for device, size in {"phone": PHONE, "desktop": DESKTOP}.items():
            self.page.set_viewport_size(size)
            self.page.locator(selector).evaluate("element => element.scrollIntoView({block: 'center'})")
            for theme in ("dark", "light"):
                self.set_theme(theme)
                self.page.screenshot(path=Path(directory, f"{state}-{device}-{theme}.png"), animations="disabled")

    @contextmanager
    def emulate_network(self, **conditions):
        defaults = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
        self.devtools.send("Network.enable")
        self.devtools.send("Network.emulateNetworkConditions", defaults | conditions)
        try:
            yield
        finally:
            self.devtools.send("Network.emulateNetworkConditions", defaults)

    def _to_viewport_points(self, selector, fractions):
        self.page.locator(selector).evaluate("element => element.scrollIntoView({block: 'center'})")
        box = self.page.locator(selector).bounding_box()
        return [{"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]} for x, y in fractions]


@contextmanager
def open_tab(browser, server):
    with browser.new_context(viewport=DESKTOP, has_touch=True, reduced_motion="reduce") as context:
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        yield Tab(context, server)


def list_sessions(server):
    return list(server.sessions.by_token.values())


@contextmanager
def pause_generation(server, *, after_frames):
    """Block a task at its next UNet call once it has completed `after_frames` frames, to avoid races."""
    resume_event = threading.Event()

    def wait_for_resume(*_):
        if any((task := session.task) and task.completed_count >= after_frames for session in list_sessions(server)):
            resume_event.wait()

    with server.context.pipe.unet.register_forward_pre_hook(wait_for_resume):
        try:
            yield
        finally:
            resume_event.set()


def forbid_generation(server):
    """Return a context manager in which a UNet call raises."""
    return server.context.pipe.unet.register_forward_pre_hook(lambda *_: 1 / 0)
