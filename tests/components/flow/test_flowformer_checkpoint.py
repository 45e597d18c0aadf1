"""Checkpoint validation, and downloads from a loopback HTTP server."""

import hashlib
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch

from tests.support.flowformer_weights import make_reference_weights, write_checkpoint
from videocontrolnet import FlowFormer, RaftFlow
from videocontrolnet.components.flow.checkpoints import read_flow_checkpoint
from videocontrolnet.components.flow.flowformer.model import FLOWFORMER_LATENTS_KEY

BIAS_KEY = "memory_decoder.proj.bias"


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path not in self.server.files:
            return self.send_error(404)
        body = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(self.server.corrupt(body))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), FileRequestHandler) as server:
        server.files, server.requests, server.corrupt = {}, [], lambda body: body
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def publish_file(server, file, *, hashed=True, directory=""):
    body = file.read_bytes()
    name = f"{directory}/weights-{hashlib.sha256(body).hexdigest()[:8]}.ckpt" if hashed else f"{directory}/weights.ckpt"
    server.files[name] = body
    return server.url + name


def write_small_checkpoint(tmp_path, value=1.0):
    torch.save({"weight": torch.full([10_000], value)}, tmp_path / "small.pth")
    return tmp_path / "small.pth"


def list_cached_files():
    return list(Path(torch.hub.get_dir(), "checkpoints").iterdir())


def truncate_body(body):
    return body[: len(body) // 2]


def flip_bit(body):
    middle = len(body) // 2
    return body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]


def replace_with_html(_):
    return b"<html>Please sign in</html>"


def test_checkpoint_is_downloaded_once(server, tmp_path, capsys):
    url = publish_file(server, write_checkpoint(tmp_path / "weights.ckpt"))
    rng_state = torch.get_rng_state()
    for _ in range(2):
        model = FlowFormer.from_checkpoint(url, iterations=7)
        assert torch.equal(model.state_dict()[BIAS_KEY], make_reference_weights()[BIAS_KEY])
    assert (len(server.requests), model.config.iterations) == (1, 7)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("hashed", [True, False])
@pytest.mark.parametrize("corrupt", [truncate_body, flip_bit, replace_with_html])
def test_corrupt_download_is_not_cached(server, tmp_path, corrupt, hashed):
    url = publish_file(server, write_small_checkpoint(tmp_path), hashed=hashed)
    server.corrupt = corrupt
    with pytest.raises(OSError, match="Could not download"):
        FlowFormer.from_checkpoint(url)
    assert list_cached_files() == []


def test_valid_file_with_wrong_hash_is_rejected(server, tmp_path):
    server.files["/weights-01234567.ckpt"] = write_small_checkpoint(tmp_path).read_bytes()
    with pytest.raises(OSError, match="invalid hash"):
        FlowFormer.from_checkpoint(f"{server.url}/weights-01234567.ckpt")


def test_corrupt_cache_entry_is_downloaded_again(server, tmp_path):
    url = publish_file(server, write_small_checkpoint(tmp_path))
    read_flow_checkpoint(url)
    (cached,) = list_cached_files()
    cached.write_bytes(flip_bit(cached.read_bytes()))
    assert read_flow_checkpoint(url)["weight"].eq(1).all()


def test_failed_download_preserves_existing_cache_entry(server, tmp_path):
    url = publish_file(server, write_small_checkpoint(tmp_path))
    read_flow_checkpoint(url)
    (cached,), server.corrupt = list_cached_files(), replace_with_html
    cached.write_text("written by another program")
    with pytest.raises(OSError, match="Could not download"):
        read_flow_checkpoint(url)
    assert list_cached_files() == [cached] and cached.read_text() == "written by another program"


def test_urls_with_same_file_name_have_separate_cache_entries(server, tmp_path):
    for value in 1.0, 2.0:
        url = publish_file(server, write_small_checkpoint(tmp_path, value), hashed=False, directory=f"/{value}")
        assert read_flow_checkpoint(url)["weight"][0] == value


@pytest.mark.parametrize("load", [FlowFormer.from_checkpoint, RaftFlow.from_torchvision])
def test_download_error_lists_alternatives(server, load):
    with pytest.raises(OSError, match="404") as error_info:
        load(f"{server.url}/absent-01234567.ckpt")
    for hint in "--flow PATH", "FlowFormer.from_checkpoint(path)", "--flow dis", 'flow="dis"':
        assert hint in str(error_info.value)


@pytest.mark.parametrize("corrupt", [truncate_body, flip_bit, replace_with_html, lambda _: b""])
def test_corrupt_file_is_rejected_and_not_deleted(tmp_path, corrupt):
    path = write_small_checkpoint(tmp_path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match="is corrupt"):
        FlowFormer.from_checkpoint(path)
    assert path.exists()


def test_missing_file_error_names_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pth"):
        FlowFormer.from_checkpoint(tmp_path / "absent.pth")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"state_dict": {}, "directory": Path("runs")}, "weights_only=True"),  # loads only without weights_only
        ([1, 2], "no state dict"),
        ({"epoch": 3}, "no state dict"),
        ({"module.fnet.conv1.weight": torch.ones(1)}, "403 missing.*1 unexpected"),
        ({f"module.{FLOWFORMER_LATENTS_KEY}": torch.ones(1, 4, 32)}, "small variant"),
    ],
)
def test_unrelated_checkpoint_is_rejected(tmp_path, contents, message):
    torch.save(contents, tmp_path / "other.pth")
    with pytest.raises(ValueError, match=message):
        FlowFormer.from_checkpoint(tmp_path / "other.pth")


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        (BIAS_KEY, None, "missing"),
        ("context_encoder.svt.head.bias", torch.ones(1), "unexpected"),
        (BIAS_KEY, torch.ones(255), "with the wrong shape"),
        (BIAS_KEY, torch.full([256], torch.nan), "not finite"),
    ],
)
def test_error_names_invalid_tensor(tmp_path, key, value, reason):
    # Expanded zeros have the shapes of a full checkpoint without its file size.
    weights = {name: torch.zeros(()).expand_as(tensor) for name, tensor in make_reference_weights().items()}
    weights = {name: tensor for name, tensor in (weights | {key: value}).items() if tensor is not None}
    with pytest.raises(ValueError, match=f"1 {reason}, such as {key}"):
        FlowFormer.from_checkpoint(write_checkpoint(tmp_path / "weights.pth", weights))


def test_legacy_format_loads_or_error_explains_conversion(tmp_path):
    torch.save({"weight": torch.ones(3)}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    try:
        torch.load(tmp_path / "old.pth", weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(ValueError, match=r"before PyTorch 1\.6"):
            read_flow_checkpoint(tmp_path / "old.pth")
    else:
        assert read_flow_checkpoint(tmp_path / "old.pth")["weight"].tolist() == [1, 1, 1]
