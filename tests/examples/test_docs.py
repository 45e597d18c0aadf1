"""Runs every ```python block of a page, in order and in one namespace, against the mock Hub."""

import re
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from tests.support import tiny_hub_models as models
from tests.support.mock_hub import get_process_runner, get_runner_with_diffusers_models
from tests.support.paths import CHECKOUT


def extract_python_blocks(page):
    """Prefix every block with blank lines, so that tracebacks show the page's line numbers."""
    return [
        "\n" * page.count("\n", 0, block.start("code")) + re.sub(f"(?m)^{block['indent']}", "", block["code"])
        for block in re.finditer(r"(?ms)^(?P<indent> *)```(?:python|py)\n(?P<code>.*?)^ *```$", page)
    ]


def run_page(page, name, files):
    """`files` maps filenames in the working directory to contents. Return the frame count of every video there."""
    import imageio.v3 as iio

    for filename, contents in files.items():
        Path(filename).write_bytes(contents)
    iio.imwrite("input.mp4", models.make_tiny_clip(), plugin="pyav", codec="libx264", fps=24)
    shutil.copy(CHECKOUT / "pipeline_videocontrolnet.py", ".")
    namespace = {"__name__": "__main__"}
    for block in extract_python_blocks(page):
        exec(compile(block, name, "exec"), namespace)
    return {path.name: len(iio.imread(path, plugin="pyav")) for path in Path().glob("*.mp4")}


def apply_fast_settings():
    """Two denoising steps, one flow iteration and no upsampling suffice to show that an example runs."""
    from videocontrolnet import PRESETS, FlowFormer
    from videocontrolnet.components.diffusion import crop

    PRESETS["balanced"] = replace(PRESETS["balanced"], solver_steps=2, overscan=0)
    crop.MIN_NATIVE_AREA_FRACTION = 0
    FlowFormer.from_checkpoint = partial(FlowFormer.from_checkpoint, iterations=1)


def run_page_with_fast_settings(*arguments):
    apply_fast_settings()
    return run_page(*arguments)


@pytest.mark.parametrize("name", ["README.md", "docs/hub.md", "docs/recipes.md", "docs/models.md"])
def test_page_examples_run(name):
    page = (CHECKOUT / name).read_text("utf-8")
    runner = get_runner_with_diffusers_models() if "models" in name else get_process_runner()
    page = page.replace('"make it winter", seed=1', '"make it winter", seed=1, max_area=64 * 48')  # no upsampling
    assert len(extract_python_blocks(page)) == page.count("```py") > 0
    files = {"model.safetensors": runner.hub.repos[models.SD][models.SINGLE_FILE]}
    runner.run(run_page_with_fast_settings, page, str(CHECKOUT / name), files)


def run_docstring(method):
    from videocontrolnet import VideoControlNetPipeline

    page = re.sub(">>> ", "", getattr(VideoControlNetPipeline, method).__doc__)
    run_page_with_fast_settings(page, method, {})
    return {path.name for path in Path().iterdir()}


@pytest.mark.parametrize(("method", "output_name"), [("__call__", "last.png"), ("stream", "output.mp4")])
def test_docstring_example_runs(method, output_name):
    assert output_name in get_process_runner().run(run_docstring, method)


def run_command(line):
    from videocontrolnet import cli, open_video, write_video

    apply_fast_settings()
    write_video("input.mp4", models.make_tiny_clip())
    return cli.main(shlex.split(line)[1:]), len(open_video("output.mp4"))


def test_readme_command_runs():
    (line,) = re.findall(r"(?m)^videocontrolnet .*", (CHECKOUT / "README.md").read_text("utf-8"))
    assert get_process_runner().run(run_command, line) == (0, 3)


def push_canny_template():
    from videocontrolnet import VideoControlNetPipeline

    VideoControlNetPipeline.from_template("canny", flow="dis").push_to_hub("me/with-card")


def test_model_card_example_runs_without_package():
    runner = get_process_runner()
    runner.run(push_canny_template)
    card = runner.hub.repos["me/with-card"]["README.md"].decode()
    assert runner.run(run_page, card, "model card", {}, has_package=False) == {"input.mp4": 3, "output.mp4": 3}
