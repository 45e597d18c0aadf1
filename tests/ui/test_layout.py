"""The page with a diffusers backend, tested without a browser."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image

from tests.support.tiny_diffusers_models import make_tiny_klein
from videocontrolnet.job import Job
from videocontrolnet.jobs.models import load_pipeline
from videocontrolnet.ui.form import LABELS
from videocontrolnet.ui.page import Page
from videocontrolnet.ui.session import AppContext
from videocontrolnet.ui.upload import Upload


def test_unsupported_fields_are_omitted_and_render_succeeds(tmp_path):
    make_tiny_klein().save_pretrained(tmp_path / "klein")
    settings = {"template": "flux-klein", "model": tmp_path / "klein", "flow": "dis", "dtype": "float32"}
    pipe = load_pipeline(Job(tmp_path, tmp_path, prompt="", **settings), torch.device("cpu"))
    with ThreadPoolExecutor(1) as executor:
        page = Page(AppContext(pipe, settings, executor, tmp_path))
        assert LABELS.keys() - page.fields == {"negative_prompt", "guidance_scale", "control_scale"}
        session = page.sessions.get_or_create("token")
        upload = Upload(session.create_subdirectory() / "frames")
        upload.directory.mkdir()
        for number in (1001, 1002):
            Image.fromarray(np.full((48, 80, 3), 128, np.uint8)).save(upload.directory / f"shot.{number}.png")
        session.load_clip(upload)
        session.start_task({name: session.form[name] for name in page.fields} | {"prompt": "snow"}, preview=False)
    assert session.status.message.startswith("Done: 2 frames")
    assert [path.name for path in session.result.keyframes.values()] == ["01001.png", "01002.png"]
