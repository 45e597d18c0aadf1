"""The `demo` command: the sample clip and its translation by the built-in model, side by side."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..components.storage.overwrite_policy import check_replaceable
from ..jobs.provenance import compute_content_digest, get_record_path, read_json, write_json
from ..jobs.settings import Job
from ..reading import open_video
from ..runner import run_job
from ..sample import FRAME_RATE, make_sample_clip
from ..writing import check_output, write_video
from .terminal import log_message, open_progress_bar


def run_demo(
    output: Path = Path("demo.mp4"), overwrite: bool = False, prompt: str = "ink sketch", seed: int = 0, **options: Any
) -> None:
    settings, record_path = {"prompt": prompt, "seed": seed, **options}, get_record_path(output)
    # The checksum trailer cannot distinguish a demo from another output, which must require --overwrite.
    if (digest := read_json(record_path).get("demo")) and output.exists():
        overwrite = overwrite or digest == compute_content_digest(output)
    check_output(output, inputs=(), overwrite=overwrite)
    check_replaceable(record_path)
    with TemporaryDirectory() as directory, open_progress_bar() as update_progress:
        job, clip = Job(Path(directory, "in"), Path(directory, "out"), template="demo", **settings), make_sample_clip()
        write_video(job.source, clip)
        run_job(job, on_progress=update_progress, on_note=lambda text: None if directory in text else log_message(text))
        pairs = map(np.hstack, zip(clip, open_video(job.output), strict=True))
        write_video(output, pairs, rate=FRAME_RATE, overwrite=overwrite)
    write_json(record_path, {"settings": settings, "demo": compute_content_digest(output)})
    log_message(f"Wrote {output}: the input on the left, and the output of a small demonstration model on the right.")
