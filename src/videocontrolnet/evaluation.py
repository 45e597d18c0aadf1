"""Quality metrics of an output video relative to its source. docs/evaluation.md defines them."""

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import groupby
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from .components.flow.dis import DisEstimator
from .components.footage.scene_detection import mark_shots
from .components.footage.source_frames import DEFAULT_MAX_AREA, SourceFrame, check_video, read_frames
from .components.ops.images import as_rgb, match_size, to_tensor
from .components.ops.warping import compute_residual, is_in_bounds, oversample_map, warp_backward, warp_oversampled
from .learned_metrics import LEARNED_METRICS, Device, load_metric

DEFAULT_METRICS = (
    "flow_error",
    "warp_error",
    "source_warp_error",
    "sharpness",
    "source_sharpness",
    "sharpness_pulse",
    "source_sharpness_pulse",
)
SHARPNESS_TREND_SIGMA = 8.0  # frames; the σ of the running mean that `sharpness_pulse` subtracts
SHARPNESS_OFFSET = 1.0  # added before the logarithm, so that noise in blank frames does not raise `sharpness_pulse`


class FrameScore(NamedTuple):
    """Per-frame metrics. The three errors need the previous frame, so they are NaN on the first frame of a shot."""

    frame: int
    shot: int
    sharpness: float  # variance of the Laplacian of the 8-bit grayscale frame
    source_sharpness: float
    flow_error: float = math.nan  # pixels at the processing resolution
    warp_error: float = math.nan  # mean squared error of pixel values in [0, 1]
    source_warp_error: float = math.nan


class _FramePair(NamedTuple):
    source: SourceFrame
    output: np.ndarray  # uint8 [H,W,3] at the source's processing resolution


def evaluate(
    source: Iterable[Any],
    output: Iterable[Any],
    *,
    prompt: str | None = None,
    metrics: Iterable[str] | None = None,
    device: Device = "cpu",
) -> dict[str, float]:
    """Score `output` against `source` in a single pass. A metric with no valid samples is NaN.

    Args:
        source, output: Videos with the same frame count, in any form that `propagate` accepts.
        prompt: The text that "clipsim" compares the output with.
        metrics: Keys of LEARNED_METRICS to report in addition to DEFAULT_METRICS. These download weights.
        device: The device for warping and for the metric networks.
    """
    pairs = _read_frame_pairs(source, output)
    learned = {name: load_metric(name, prompt or "", device) for name in _select_learned_metrics(metrics, prompt)}
    scores = []
    with torch.no_grad():
        for pair, score in _score_frame_pairs(pairs, device):
            scores.append(score)
            for metric in learned.values():
                metric.update(to_tensor(pair.source.image, device), to_tensor(pair.output, device))
        return _summarize_scores(scores) | {name: metric.compute() for name, metric in learned.items()}


def frame_scores(source: Iterable[Any], output: Iterable[Any], *, device: Device = "cpu") -> Iterator[FrameScore]:
    """Lazily yield the per-frame metrics that `evaluate` aggregates."""
    return (score for _, score in _score_frame_pairs(_read_frame_pairs(source, output), device))


def _select_learned_metrics(metrics: Iterable[str] | None, prompt: str | None) -> list[str]:
    names = dict.fromkeys(name.lower() for name in ([metrics] if isinstance(metrics, str) else metrics or ()))
    for name in names:
        if name not in (*DEFAULT_METRICS, *LEARNED_METRICS):
            raise ValueError(f"Unknown metric {name!r} in `metrics`. Choose from {', '.join(LEARNED_METRICS)}.")
    if "clipsim" in names and not prompt:
        raise ValueError(f"The metric clipsim requires a non-empty `prompt`, got {prompt!r}.")
    return [name for name in names if name in LEARNED_METRICS]


def _read_frame_pairs(source: Iterable[Any], output: Iterable[Any]) -> Iterator[_FramePair]:
    check_video(source)
    check_video(output)
    if isinstance(source, Sized) and isinstance(output, Sized) and len(source) != len(output):
        raise ValueError(f"The source has {len(source)} frames but the output has {len(output)}.")
    return _zip_frames(mark_shots(read_frames(source, None, feather=0, max_area=DEFAULT_MAX_AREA)), iter(output))


def _zip_frames(source_frames: Iterable[SourceFrame], output_images: Iterator[Any]) -> Iterator[_FramePair]:
    for frame in source_frames:
        if (image := next(output_images, None)) is None:
            raise ValueError(f"The output has {frame.index} frames but the source has more.")
        yield _FramePair(frame, match_size(as_rgb(image), frame.image.shape, f"Frame {frame.index} of the output"))
    if next(output_images, None) is not None:
        raise ValueError(f"The source has {frame.index + 1} frames but the output has more.")


def _score_frame_pairs(pairs: Iterable[_FramePair], device: Device) -> Iterator[tuple[_FramePair, FrameScore]]:
    previous = None
    for pair in pairs:
        frame = pair.source
        current = torch.cat([to_tensor(frame.image, device), to_tensor(pair.output, device)])
        errors = () if previous is None else _compute_motion_errors(current, previous)
        sharpness = _compute_sharpness(pair.output), _compute_sharpness(frame.image)
        yield pair, FrameScore(frame.index, frame.shot.number, *sharpness, *errors)
        previous = None if frame.ends_shot else current


def _compute_motion_errors(current: Tensor, previous: Tensor) -> tuple[float, float, float]:
    """Return the three errors of FrameScore. Both arguments are [2,3,H,W] in [0, 1]: the source, then the output."""
    flow, output_flow = DisEstimator().estimate(current, previous).split(1)
    is_visible = _is_flow_consistent(flow, DisEstimator().estimate(previous[:1], current[:1]))[0]
    # A bilinear warp blurs, which would penalize sharp outputs.
    warped = warp_oversampled(oversample_map(previous), flow.expand(2, -1, -1, -1)).clamp_(0, 1)
    source_warp_error, warp_error = (float(error[is_visible].mean()) for error in compute_residual(current, warped))
    return float(torch.hypot(*(flow - output_flow)[0]).mean()), warp_error, source_warp_error


def _is_flow_consistent(flow: Tensor, reverse_flow: Tensor) -> Tensor:
    """Return bool [B,1,H,W]: the forward-backward check of Sundaram et al. (2010), which is False at occlusions."""
    reverse = warp_backward(reverse_flow, flow)
    error, norm, reverse_norm = (vector.square().sum(dim=1, keepdim=True) for vector in (flow + reverse, flow, reverse))
    return (error < 0.01 * (norm + reverse_norm) + 0.5) & is_in_bounds(flow)


def _compute_sharpness(image: np.ndarray) -> float:
    return float(cv2.Laplacian(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.CV_32F).var())


def _summarize_scores(scores: Sequence[FrameScore]) -> dict[str, float]:
    shots = [list(shot) for _, shot in groupby(scores, lambda score: score.shot)]
    summary = {}
    for name in DEFAULT_METRICS:
        series = [np.array([getattr(score, name.removesuffix("_pulse")) for score in shot]) for shot in shots]
        if name.endswith("_pulse"):
            summary[name] = _compute_log_deviation(series)
        else:
            valid = np.concatenate([values[~np.isnan(values)] for values in series])
            summary[name] = float(valid.mean()) if valid.size else math.nan
    return summary


def _compute_log_deviation(shots: Sequence[np.ndarray]) -> float:
    """Return the RMS deviation of log sharpness from its running mean, which is computed per shot."""
    logs = [np.log(sharpness + SHARPNESS_OFFSET)[None] for sharpness in shots]
    trends = [cv2.GaussianBlur(log, (0, 0), SHARPNESS_TREND_SIGMA, borderType=cv2.BORDER_REFLECT) for log in logs]
    return float(np.sqrt(np.square(np.hstack(logs) - np.hstack(trends)).mean()))
