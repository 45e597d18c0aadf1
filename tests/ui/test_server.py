import signal
import socket
from contextlib import nullcontext
from types import SimpleNamespace

import gradio as gr
import pytest

from videocontrolnet import cli
from videocontrolnet.ui import server


@pytest.fixture
def signal_handlers(monkeypatch):
    """The handlers that the server registers. They are not installed in the test process."""
    handlers = {}
    monkeypatch.setattr(signal, "getsignal", lambda _: signal.SIG_DFL)
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    return handlers


@pytest.mark.parametrize("name", [name for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)])
def test_stop_signal_raises_keyboard_interrupt_so_that_cleanup_runs(name, signal_handlers, monkeypatch):
    def block_thread():
        signal_handlers[signal.Signals[name]](signal.Signals[name], None)

    page = SimpleNamespace(blocks=SimpleNamespace(local_url="", block_thread=block_thread))
    monkeypatch.setattr(server, "open_server", lambda *_: nullcontext(page))
    assert cli.main(["ui"]) == 130


@pytest.mark.usefixtures("signal_handlers")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:gradio")
def test_server_defaults_to_loopback_without_analytics_or_share_link(monkeypatch):
    observed = []

    def record_server_state(blocks):
        hosts = {listener.getsockname()[0] for instance in blocks.server.servers for listener in instance.sockets}
        observed.append((hosts, blocks.analytics_enabled, blocks.share_url))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        free_port = listener.getsockname()[1]
    monkeypatch.setenv("GRADIO_TEMP_DIR", "")  # the server sets it; monkeypatch restores it
    monkeypatch.setattr(gr.Blocks, "block_thread", record_server_state)
    assert cli.main(["ui", "--template", "demo", "--port", str(free_port)]) == 0
    assert observed == [({"127.0.0.1"}, False, None)]


def test_port_in_use_raises_before_models_load():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(OSError, match="another --port"),
        server.open_server("nonexistent-template", listener.getsockname()[1], "127.0.0.1"),
    ):
        pass
