"""Commands import only the libraries that they use."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support.command_line import HEIGHT, WIDTH, read_frames, save_image
from videocontrolnet import PRESETS
from videocontrolnet.jobs.settings import PRESET_NAMES


def run_and_list_imports(*arguments):
    code = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import videocontrolnet.__main__"
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    return process, {"torch", "av", "cv2", "diffusers", "transformers"} & set(process.stdout.splitlines()[-1].split())


def test_help_imports_no_large_library():
    process, libraries = run_and_list_imports("translate", "--help")
    assert (process.returncode, libraries) == (0, set())
    assert process.stdout.index("main options") < process.stdout.index("--lora")
    assert sorted(PRESET_NAMES) == sorted(PRESETS)


@pytest.mark.parametrize("name", ["propagate", "plan"])
def test_commands_with_dis_flow_import_no_model_library(name, clip, tmp_path):
    keyframes = save_image(tmp_path / "keyframes" / "0.png", 255 - read_frames(clip)[0]).parent
    options = ["--keyframes", keyframes, "--end", "0.1", "--flow-cache", tmp_path / "cache"]
    options += ["--mask", save_image(tmp_path / "mask.png", np.full((HEIGHT, WIDTH), 255, np.uint8)), "--track-mask"]
    options += ["-o", tmp_path / "out.mp4"] if name == "propagate" else ["--flow", "dis"]  # explicit or default
    process, libraries = run_and_list_imports(name, clip, *options)
    assert (process.returncode, libraries) == (0, {"torch", "av", "cv2"}), process.stderr


def test_invalid_input_fails_before_torch_is_imported(tmp_path):
    (tmp_path / "in.mp4").touch()
    process, libraries = run_and_list_imports(
        "translate", tmp_path / "in.mp4", "-o", tmp_path / "out.mp4", "--prompt", "ink"
    )
    assert process.returncode == 1 and "torch" not in libraries
    assert process.stderr == f"error: {tmp_path / 'in.mp4'}: empty file\n"
