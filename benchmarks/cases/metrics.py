"""Image metrics and engine wrappers that the quality cases have in common."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from videocontrolnet.components.engine.propagate import propagate
from videocontrolnet.components.propagation.output import OutputFrame

from ..oracle import Oracle


class CaseResult(NamedTuple):
    passed: bool | np.bool_
    summary: str  # the measured values and their thresholds
    videos: Sequence[np.ndarray]  # the rows of a contact sheet


def stack_images(frames: Iterable[OutputFrame]) -> np.ndarray:
    return np.stack([frame.image for frame in frames])


def propagate_with_oracle(source: Any, target: Any, **options: Any) -> np.ndarray:
    return stack_images(propagate(source, painter=Oracle(target), **options))


def translate_with_demo(rng: np.random.Generator, source: np.ndarray, prompt: str, **options: Any) -> np.ndarray:
    from videocontrolnet import VideoControlNetPipeline  # imports diffusers, which the other cases do not need

    pipe = VideoControlNetPipeline.from_template("demo")
    pipe.set_progress_bar_config(disable=True)
    return stack_images(pipe.stream(source, prompt, generator=torch.manual_seed(int(rng.integers(1000))), **options))


def compute_banding(image: np.ndarray) -> float:
    """The fraction of the chroma variance that the row means explain."""
    chroma = cv2.cvtColor(image.astype(np.float32) / 255, cv2.COLOR_RGB2LAB)[..., 1:]
    return float(chroma.mean(axis=1).var(axis=0).sum() / chroma.var(axis=(0, 1)).sum())


def compute_straightness(image: np.ndarray) -> np.ndarray:
    """Structure tensor coherence, [H,W]: near 1 where lines are straight and have high contrast within 10 px."""
    gray = image.astype(np.float32).mean(axis=2)
    dx, dy = cv2.Sobel(gray, -1, 1, 0), cv2.Sobel(gray, -1, 0, 1)
    xx, xy, yy = (cv2.GaussianBlur(product, (0, 0), 5) for product in (dx * dx, dx * dy, dy * dy))
    return np.hypot(xx - yy, 2 * xy) / (xx + yy + 2000)


def compute_flicker(source: np.ndarray, *videos: np.ndarray) -> np.ndarray:
    """Per video, the mean absolute difference of consecutive frames after compensating for the motion of `source`."""
    y, x = np.mgrid[: source.shape[1], : source.shape[2]].astype(np.float32)
    gray, errors = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in source], []
    for t in range(1, len(source)):
        flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(gray[t], gray[t - 1], None)  # type: ignore[call-overload]
        for video in videos:
            previous = video[t - 1].astype(np.float32)
            warped = cv2.remap(previous, x + flow[..., 0], y + flow[..., 1], 1, borderMode=cv2.BORDER_REPLICATE)
            errors.append(abs(warped - video[t]).mean())
    return np.reshape(errors, (-1, len(videos))).mean(axis=0)
