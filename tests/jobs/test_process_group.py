"""Batches and multi-process runs."""

import json
import os
import shutil
import socket
import sys

import numpy as np
import pytest
import torch

from tests.support.command_line import make_fast_options, read_frames
from tests.support.mock_hub import get_process_runner
from tests.support.system import CAN_FORK
from videocontrolnet.jobs.devices import choose_device
from videocontrolnet.jobs.process_group import ProcessGroup

# Runs the command line and logs the frames that this rank saves.
WORKER_SCRIPT = """
import os, pytest
from tests.support.tiny import reduce_overscan
from videocontrolnet import cli
from videocontrolnet.jobs.journal import Journal
add = Journal.add_gop
def log_gop(journal, gop, exports):
    with open(f"rank{os.environ['RANK']}.log", "a") as log:
        for frame in gop:
            print(journal._source.path.name, frame.index, file=log)
    add(journal, gop, exports)
Journal.add_gop = log_gop
reduce_overscan(pytest.MonkeyPatch())
assert cli.main() == 0
"""


def run_torchrun(arguments, working_directory):
    """Runs in an isolated process, whose imports forked ranks inherit. Raises if a rank fails."""
    from torch.distributed import run

    os.chdir(working_directory)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    run.main([f"--start-method={'fork' if CAN_FORK else 'spawn'}", "--run-path", *map(str, arguments)])


@pytest.fixture
def single_thread():
    """Floating-point sums, and therefore pixels, depend on the thread count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs libuv, which torch's builds for Windows lack")
def test_two_processes_resume_single_process_run(
    translate, interrupted_translate, clip, fast_model, single_thread, tmp_path
):
    second_clip = shutil.copytree(clip, tmp_path / "second_clip", ignore=lambda _, names: sorted(names)[:4])
    interrupted_translate(sources=[clip, second_clip], output="distributed", seed=None, index=5)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    (tmp_path / "worker.py").write_text(WORKER_SCRIPT)
    launcher = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    arguments = ["translate", clip, second_clip, "-o", "distributed", *make_fast_options(fast_model)]
    arguments += ["--prompt", "ink sketch", "--device", choose_device(None).type]  # the same device as this process
    get_process_runner().run(run_torchrun, [*launcher, tmp_path / "worker.py", *arguments], tmp_path)

    first, second = ((tmp_path / f"rank{rank}.log").read_text().splitlines() for rank in range(2))
    expected = [*(f"clip {index}" for index in range(4, 12)), *(f"second_clip {index}" for index in range(8))]
    assert (len(first), len(second)) == (8, 8) and sorted(first + second) == sorted(expected)
    seed = json.loads((tmp_path / "distributed" / "clip.mp4.videocontrolnet.json").read_text())["settings"]["seed"]
    translate(sources=[clip, second_clip], output="single", seed=seed)
    for name in ("clip.mp4", "second_clip.mp4"):
        assert np.array_equal(read_frames(tmp_path / "distributed" / name), read_frames(tmp_path / "single" / name))
    assert not list(tmp_path.glob("distributed/*.unfinished"))


def test_tasks_are_assigned_by_descending_cost():
    costs = {"a": 2, "b": 9, "c": 3, "d": 4}
    assert [ProcessGroup(rank, 2).assign_tasks(costs) for rank in range(2)] == [["b"], ["d", "c", "a"]]


def test_batch_is_validated_before_any_output_is_written(translate, clip, tmp_path):
    (tmp_path / "duplicate").mkdir()
    duplicate = shutil.copytree(clip, tmp_path / "duplicate" / "Clip")
    assert "would both be written" in translate(sources=[clip, duplicate], status=1).lines[0]
    assert "must be a directory" in translate(sources=[clip, duplicate], output="out.mp4", status=1).lines[0]
    assert "absent.mp4" in translate(sources=[clip, tmp_path / "absent.mp4"], status=1).lines[0]
    assert not list(tmp_path.glob("out*"))
