"""Startup and shutdown of the web server."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..components.compat import stop_gradio_queue
from ..job import Job
from ..jobs.devices import choose_device, describe_device
from ..jobs.models import load_pipeline
from .layout import THEME
from .page import Page
from .routes import build_app_options
from .session import AppContext
from .session_store import SessionStore
from .widgets import read_asset

CLEANUP_INTERVAL_SECONDS = 60
STOP_SIGNALS = {"SIGTERM", "SIGHUP"}  # sent by a service manager and by a closed terminal


def run_server(template: str = "canny", port: int = 7860, host: str = "127.0.0.1", **model_settings: Any) -> None:
    """Load the template's models and serve the page until Ctrl-C. `model_settings` are Job fields."""
    for signum in signal.Signals:
        if signum.name in STOP_SIGNALS and signal.getsignal(signum) == signal.SIG_DFL:  # `nohup` sets SIG_IGN
            signal.signal(signum, signal.default_int_handler)  # KeyboardInterrupt deletes the session files
    with open_server(template, port, host, **model_settings) as page:
        print(f"Open {page.blocks.local_url} in a browser. Ctrl-C stops the server and deletes its files.", flush=True)
        page.blocks.block_thread()


@contextmanager
def open_server(template: str, port: int | None, host: str, **model_settings: Any) -> Iterator[Page]:
    job = Job(Path(), Path(), template=template, prompt="", **model_settings)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host.strip("[]"), port or 0), family=family).close()  # fail before loading models
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port} ({error}); choose another --port or --host") from error
    device = choose_device(job.device)
    print(describe_device(device), flush=True)
    pipe = load_pipeline(job, device)
    with TemporaryDirectory(prefix="videocontrolnet-") as directory, ThreadPoolExecutor(1) as executor:
        # Gradio serves files under GRADIO_TEMP_DIR directly. It copies other files to a cache common to all sessions.
        os.environ["GRADIO_TEMP_DIR"] = str(root_directory := Path(directory).resolve())
        page = Page(AppContext(pipe, {"template": template, **model_settings}, executor, root_directory))
        stop_event = threading.Event()
        threading.Thread(target=_run_cleanup_loop, args=(page.sessions, stop_event), daemon=True).start()
        try:
            page.blocks.launch(
                server_name=host,
                server_port=port,
                share=False,
                prevent_thread_lock=True,
                quiet=True,
                ssr_mode=False,
                enable_monitoring=False,
                run_history=False,
                footer_links=[],
                max_file_size=1,  # limits Gradio's built-in upload route, which the page does not use
                app_kwargs=build_app_options(page),
                theme=THEME,
                css=read_asset("page.css"),
                head=read_asset("head.html"),
            )
            stop_gradio_queue(page.blocks)
            yield page
        finally:
            stop_event.set()
            for session in list(page.sessions.by_token.values()):
                session.cancel_task()
            page.blocks.close(verbose=False)


def _run_cleanup_loop(sessions: SessionStore, stop_event: threading.Event) -> None:
    while not stop_event.wait(CLEANUP_INTERVAL_SECONDS):
        sessions.delete_expired()
