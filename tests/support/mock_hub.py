"""A loopback Hub server for the real `huggingface_hub` client, and processes that can reach no other host."""

import atexit
import base64
import hashlib
import json
import os
import pickle
import re
import shutil
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import cache, cached_property, lru_cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch
from urllib.parse import unquote, urlparse

from tests.support.paths import CHECKOUT
from tests.support.system import CAN_FORK, disable_mps

REPO_PATTERN = r"(?P<repo>(?:datasets/)?[^/]+/[^/]+)"


@lru_cache(maxsize=512)
def compute_etag(data):
    return hashlib.sha1(data).hexdigest()


class MockHub(ThreadingHTTPServer):
    """`repos` maps an id to {path: bytes}. `downloads` lists the (id, path) of every complete download."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.lfs_files, self.downloads = {}, {}, []
        self.truncated_files = set()  # of (id, path) whose download is cut off by a closed connection
        self.request_count = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def compute_commit_hash(self, repo):
        return compute_etag(repr([(path, hash(data)) for path, data in self.repos[repo].items()]).encode())

    def get_downloaded_weights(self):
        return {f"{repo}/{path}" for repo, path in self.downloads if not path.endswith((".json", ".txt", ".py", ".md"))}


class HubRequestHandler(BaseHTTPRequestHandler):
    def route_request(self):
        self.server.request_count += 1
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        routes = {
            "/api/repos/create": self.create_repo,
            "/api/validate-yaml": lambda: self.send_content({}),
            f"/api/models/{REPO_PATTERN}/tree/.+": self.send_tree,
            f"/api/models/{REPO_PATTERN}/preupload/main": self.send_upload_modes,
            f"/api/models/{REPO_PATTERN}/commit/main": self.create_commit,
            f"/api/models/{REPO_PATTERN}(?:/revision/.+)?": self.send_repo_info,
            f"/{REPO_PATTERN}.git/info/lfs/objects/batch": self.send_lfs_batch,
            "/lfs/(?P<digest>.+)": self.store_lfs_file,
            f"/{REPO_PATTERN}/resolve/[^/]+/(?P<path>.+)": self.send_file,
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, unquote(urlparse(self.path).path)):
                if "repo" in match.groupdict() and match["repo"] not in self.server.repos:
                    return self.send_content({}, 404, {"X-Error-Code": "RepoNotFound"})
                return handler(**match.groupdict())
        return self.send_content({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route_request

    def send_content(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def send_repo_info(self, repo):
        siblings = [{"rfilename": path} for path in self.server.repos[repo]]
        self.send_content({"id": repo, "sha": self.server.compute_commit_hash(repo), "siblings": siblings})

    def send_tree(self, repo):
        self.send_content(
            [
                {"type": "file", "path": path, "size": len(data), "oid": compute_etag(data)}
                for path, data in self.server.repos[repo].items()
            ]
        )

    def send_file(self, repo, path):
        headers = {"X-Repo-Commit": self.server.compute_commit_hash(repo)}
        if path not in self.server.repos[repo]:
            return self.send_content({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        data = self.server.repos[repo][path]
        headers["ETag"] = f'"{compute_etag(data)}"'
        if self.command == "GET" and (repo, path) in self.server.truncated_files:
            return self.send_content(b"", 200, headers | {"Content-Length": len(data)})
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send_content(data[int(byte_range[1]) : int(byte_range[2]) + 1], 206, headers)
        if self.command == "GET":
            self.server.downloads.append((repo, path))
        return self.send_content(data, 200, headers)

    def create_repo(self):
        repo = "{organization}/{name}".format(**json.loads(self.body))
        self.server.repos.setdefault(repo, {})
        self.send_content({"url": f"{self.server.url}/{repo}"})

    def send_upload_modes(self, repo):
        modes = [
            {"path": path, "uploadMode": "lfs" if path.endswith(".safetensors") else "regular", "shouldIgnore": False}
            for path in (file["path"] for file in json.loads(self.body)["files"])
        ]
        self.send_content({"files": modes})

    def send_lfs_batch(self, repo):
        objects = [
            file | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{file['oid']}"}}}
            for file in json.loads(self.body)["objects"]
        ]
        self.send_content({"objects": objects})

    def store_lfs_file(self, digest):
        self.server.lfs_files[digest] = self.body
        self.send_content({})

    def create_commit(self, repo):
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                self.server.repos[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                self.server.repos[repo][line["value"]["path"]] = self.server.lfs_files[line["value"]["oid"]]
        digest = self.server.compute_commit_hash(repo)
        self.send_content({"commitUrl": f"{self.server.url}/{repo}/commit/{digest}", "commitOid": digest})

    def log_message(self, *_):
        pass


class IsolatedProcessRunner:
    """Runs a function in a new process with an empty HF_HOME, and returns its result or raises its exception.

    Imports dominate a process's CPU time, so processes are forked from a server that has run mock_hub_preload.py.
    """

    def __init__(self):
        self.hub = MockHub()
        self.root = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, self.root, ignore_errors=True)
        self.hf_home, self.torch_home = self.root / "hf", self.root / "torch"
        inherited_variables = {
            name: value for name, value in os.environ.items() if not re.search("^HF_|proxy", name, re.I)
        }
        self.environment = inherited_variables | {
            "HF_ENDPOINT": self.hub.url,
            "HF_HOME": str(self.hf_home),
            "HF_TOKEN": "hf_mock",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_SYMLINKS_WARNING": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "TORCH_HOME": str(self.torch_home),
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join([str(CHECKOUT), *filter(None, [os.environ.get("PYTHONPATH")])]),
            # The mock rejects proxy requests, so a request for any other host fails.
            "https_proxy": self.hub.url,
            "http_proxy": self.hub.url,
            "no_proxy": "127.0.0.1",
        }

    @cached_property
    def _fork_server(self):
        return ProcessPoolExecutor(1, get_context("spawn"), import_module, ["tests.support.mock_hub_preload"])

    def run(self, function, *args, has_package=True, reuse_cache=False, spawn=False, offline=False, **options):
        """`has_package=False` makes videocontrolnet unimportable. `spawn=True` starts a new interpreter."""
        if not reuse_cache:
            shutil.rmtree(self.hf_home, ignore_errors=True)
        self.hub.downloads.clear()
        self.hub.request_count = 0
        # Pickled here, so that only the child imports the function's module.
        task = (
            pickle.dumps(partial(function, *args, **options)),
            tempfile.mkdtemp(dir=self.root),
            has_package,
            offline,
        )
        with patch.dict(os.environ, self.environment, clear=True):
            if CAN_FORK and not spawn:
                return pickle.loads(self._fork_server.submit(_run_in_child, "fork", *task).result())
            return pickle.loads(_run_in_child("spawn", *task))


def _run_in_child(start_method, *task):
    with ProcessPoolExecutor(1, get_context(start_method)) as executor:
        return executor.submit(_run_task, *task).result()


def _run_task(pickled_function, working_directory, has_package, offline):
    os.chdir(working_directory)
    disable_mps()
    if not has_package:
        for name in [name for name in sys.modules if name.startswith("videocontrolnet.")]:
            del sys.modules[name]
        sys.modules.update(dict.fromkeys(["videocontrolnet", "pipeline_videocontrolnet", "components"]))
    if offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
        for name, module in list(sys.modules.items()):  # preloaded libraries have already read the variable
            if name.startswith(("huggingface_hub", "diffusers", "transformers")) and "HF_HUB_OFFLINE" in vars(module):
                module.HF_HUB_OFFLINE = True
    return pickle.dumps(pickle.loads(pickled_function)())


@cache
def get_process_runner():
    """Return the shared runner, whose Hub has tiny versions of the Stable Diffusion templates' models."""
    from tests.support.tiny_hub_models import build_hub_repos

    runner = IsolatedProcessRunner()
    runner.hub.repos |= runner.run(build_hub_repos)
    return runner


@cache
def get_runner_with_diffusers_models():
    """Return the shared runner, with SDXL and the editing models added to its Hub."""
    from tests.support.tiny_diffusers_models import build_diffusers_repos

    runner = get_process_runner()
    runner.hub.repos |= runner.run(build_diffusers_repos)
    return runner
