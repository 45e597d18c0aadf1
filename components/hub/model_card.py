"""The README.md of a saved pipeline: usage, component licenses and limitations."""

import json
import re
from pathlib import Path

from diffusers import DiffusionPipeline

from ..diffusion.denoiser import get_controlnets
from .fetching import choose_variant, is_hub_id, list_model_files

CARD_START = "<!-- videocontrolnet: rewritten on every save, from here -->"
CARD_END = "<!-- videocontrolnet: to here -->"
CARD_TRAILER_PATTERN = r"\n<!-- Made by VideoControlNet \w+ -->\n"
CARD_METADATA = """\
---
library_name: diffusers
pipeline_tag: video-to-video
tags:
- videocontrolnet
- controlnet
- stable-diffusion
---
"""
PUBLISHED_LICENSES = {
    "stable-diffusion-v1-5/stable-diffusion-v1-5": "CreativeML OpenRAIL-M",
    "stable-diffusion-v1-5/stable-diffusion-inpainting": "CreativeML OpenRAIL-M",
    "lllyasviel/control_v11p_sd15_canny": "CreativeML OpenRAIL-M",
    "lllyasviel/control_v11f1p_sd15_depth": "CreativeML OpenRAIL-M",
    "lllyasviel/control_v11p_sd15_inpaint": "CreativeML OpenRAIL-M",
    "lllyasviel/sd-controlnet-canny": "CreativeML OpenRAIL-M",
    "lllyasviel/sd-controlnet-depth": "CreativeML OpenRAIL-M",
    "depth-anything/Depth-Anything-V2-Small-hf": "Apache-2.0",
}
FLOW_LICENSE_ROWS = {
    "DisFlow": ("OpenCV's DIS, which has no weights", "Apache-2.0"),
    "FlowFormer": ("FlowFormer", "Its code is Apache-2.0; its authors state no license for the weights"),
    "RaftFlow": ("torchvision's RAFT", "Its code is BSD-3-Clause; the weights may carry their training data's terms"),
}
CARD_BODY = """\
# VideoControlNet

Restyles a video from a prompt, by the method of [Hu and Xu, 2023](https://arxiv.org/abs/2307.14073). A diffusion \
model with ControlNet generates keyframes, and optical flow propagates them to the other frames. This is an \
independent implementation.

Conditions: {conditions}.

## Usage

```sh
pip install "diffusers>=0.44,<0.45" "transformers>=5.21,<6" "peft>=0.22" accelerate torchvision controlnet-aux \
opencv-python-headless av imageio
```

```python
import av
import imageio.v3 as iio
import numpy as np
import torch
from diffusers import DiffusionPipeline

source = {source}  # this pipeline's Hub id or directory
pipe = DiffusionPipeline.from_pretrained(source, trust_remote_code=True, dtype=torch.float32{variant})
pipe.to("cuda" if torch.cuda.is_available() else "cpu")

with av.open("input.mp4") as file:
    frame_rate = float(file.streams.video[0].average_rate)
    video = [np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90) for frame in file.decode(video=0)]
frames = [frame.image for frame in pipe.stream(video, "ink sketch", generator=torch.manual_seed(0))]
iio.imwrite("output.mp4", frames, plugin="pyav", codec="libx264", fps=frame_rate)
```

This example drops the audio. The package `videocontrolnet` preserves audio, timestamps and color metadata: see its \
`open_video` and `write_video`.

`trust_remote_code=True` runs `videocontrolnet.py` and its copies in this repository, so read them first.

## Licenses

Every component retains its license. OpenRAIL licenses restrict what a model may be used for, and apply to its copies.

| Component | Source | License |
|---|---|---|
{license_rows}

## Limitations

- Where optical flow fails (fast motion, water, smoke, reflections), regions are regenerated often and can flicker.
- It inherits the biases and weaknesses of its base model, such as poor faces, hands and text.
- Do not use it to present generated footage as real, or on people who have not consented.
- {safety}
"""


def write_model_card(pipe: DiffusionPipeline, directory: Path, source: str = ".") -> None:
    """Write the section of README.md between the markers, preserving the text around it."""
    variant = choose_variant(list_model_files(directory), pipe.components, prefer_fp16=False)
    safety = "It has no safety checker." if pipe.safety_checker is None else "Its safety checker checks keyframes only."
    body = CARD_BODY.format(
        conditions=_escape_markdown(pipe.config.conditions),
        source=json.dumps(source),
        variant=f', variant="{variant}"' if variant else "",
        license_rows="\n".join(f"| {' | '.join(row)} |" for row in _build_license_rows(pipe)),
        safety=safety,
    )
    path = directory / "README.md"
    prefix, _, remainder = (path.read_text("utf-8") if path.exists() else CARD_METADATA).partition(CARD_START)
    suffix = re.sub(CARD_TRAILER_PATTERN, "", remainder.partition(CARD_END)[2]) or "\n"
    path.write_text(f"{prefix.rstrip()}\n\n{CARD_START}\n\n{body}\n{CARD_END}{suffix}", "utf-8")


def _build_license_rows(pipe: DiffusionPipeline) -> list[tuple[str, str, str]]:
    models = [("Base model", pipe), *(("ControlNet", controlnet) for controlnet in get_controlnets(pipe))]
    if pipe.depth_estimator is not None:
        models.append(("Depth model", pipe.depth_estimator))
    rows = [("Code", "videocontrolnet", "Apache-2.0")]
    for label, model in models:
        if repo_id := _extract_hub_id(str(getattr(model.config, "_name_or_path", ""))):
            link = f"[{_escape_markdown(repo_id)}](https://huggingface.co/{repo_id})"
            rows.append((label, link, PUBLISHED_LICENSES.get(repo_id, "See its model card")))
        else:
            rows.append((label, "Local files", "Not recorded; ask the owner of this repository"))
    flow_class = str(pipe.config.flow[1] or "DisFlow")  # an estimator that cannot be saved is reloaded as DIS
    return [*rows, ("Optical flow", *FLOW_LICENSE_ROWS.get(flow_class, (_escape_markdown(flow_class), "Not recorded")))]


def _extract_hub_id(name_or_path: str) -> str | None:
    """Return the Hub id that a model was loaded from, directly or through the cache, or None for a local path."""
    if cache_match := re.search(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]", name_or_path):
        return f"{cache_match[1]}/{cache_match[2]}"
    return name_or_path if is_hub_id(name_or_path) else None


def _escape_markdown(text: object) -> str:
    """Escape `text` to one line of Markdown that cannot open a link, tag, table cell or code block."""
    return re.sub(r"[\\`*_\[\]<>|&~$:!#]", lambda match: f"&#{ord(match[0])};", " ".join(str(text).split()))
