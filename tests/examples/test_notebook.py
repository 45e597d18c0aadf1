"""Runs the Colab notebook in a real kernel, with its form fields set, against the mock Hub."""

import os
import re
import zipfile

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from tests.support.mock_hub import IsolatedProcessRunner
from tests.support.paths import CHECKOUT
from videocontrolnet import open_video, sample, write_video

NOTEBOOK = CHECKOUT / "examples" / "colab.ipynb"
# The package is already installed, so the install cell installs a stub of `google.colab` instead.
WHEEL = "colab_stub-1-py3-none-any.whl"
WHEEL_FILES = {
    "google/colab/files.py": "import shutil\ndef download(name): shutil.copy(name, 'downloads')",
    "colab_stub-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: colab-stub\nVersion: 1",
    "colab_stub-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    "colab_stub-1.dist-info/RECORD": "",
}
FAST_SETTINGS_CELL = """
from dataclasses import replace
from videocontrolnet import PRESETS
PRESETS["balanced"] = replace(PRESETS["balanced"], overscan=4)
pipe.unet.register_to_config(sample_size=16)  # avoids upsampling the small test frames
"""


def load_notebook(**fields):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    for name, value in fields.items():
        field = re.compile(rf"(?m)^{name} = .*(?=  # @param)")
        (cell,) = (cell for cell in notebook.cells if field.search(cell.source))
        cell.source = field.sub(f"{name} = {value!r}", cell.source)
    return notebook


def test_all_cells_run_from_install_to_download_and_push(tmp_path, monkeypatch):
    packages, downloads = tmp_path / "packages", tmp_path / "downloads"
    packages.mkdir()
    downloads.mkdir()
    with zipfile.ZipFile(tmp_path / WHEEL, "w") as wheel:
        for name, text in WHEEL_FILES.items():
            wheel.writestr(name, text)
    monkeypatch.setattr(sample, "FRAME_COUNT", 4)
    write_video(tmp_path / "tiny.mp4", [frame[::4, ::4] for frame in sample.make_sample_clip()])
    runner = IsolatedProcessRunner()
    environment = runner.environment | {"PIP_NO_INDEX": "1", "PIP_TARGET": str(packages)}
    environment["PYTHONPATH"] = os.pathsep.join([str(packages), str(CHECKOUT / "src")])
    environment["IPYTHONDIR"] = str(tmp_path / "ipython")

    notebook = load_notebook(INSTALL_FROM=WHEEL, TEMPLATE="demo", CLIP="tiny.mp4", STEPS=1, REPOSITORY="me/from-colab")
    (load_index,) = (index for index, cell in enumerate(notebook.cells) if "pipe = load_pipeline(" in cell.source)
    notebook.cells.insert(load_index + 1, nbformat.v4.new_code_cell(FAST_SETTINGS_CELL))
    NotebookClient(notebook).execute(cwd=tmp_path, env=environment)

    clip, styled, edited = (
        np.array(list(open_video(path)), float)
        for path in (tmp_path / "tiny.mp4", downloads / "styled.mp4", downloads / "edited.mp4")
    )
    assert styled.shape == edited.shape == clip.shape
    balloon, background = np.s_[:, 17:29, 29:36], np.s_[:, :, 60:]
    assert np.abs(styled - clip)[background].mean() > 3 * np.abs(edited - clip)[background].mean()
    assert np.abs(edited - clip)[balloon].mean() > 3 * np.abs(edited - clip)[background].mean()
    assert {"model_index.json", "unet/diffusion_pytorch_model.safetensors"} <= set(runner.hub.repos["me/from-colab"])


@pytest.mark.parametrize(("source", "message"), [(" ", "Set INSTALL_FROM"), ("missing.whl", "Upload it")])
def test_install_cell_rejects_empty_or_missing_source(source, message):
    install_cell = next(cell for cell in load_notebook(INSTALL_FROM=source).cells if cell.cell_type == "code")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        exec(install_cell.source, {})


def test_notebook_is_valid_and_has_no_outputs():
    notebook = load_notebook()
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
