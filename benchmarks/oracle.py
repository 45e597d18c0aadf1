"""A painter that returns ground truth, so that every output error is due to the engine, and metrics for that error."""

from collections.abc import Sequence

import cv2
import numpy as np

from videocontrolnet.components.propagation.painter import PaintRequest


class Oracle:
    def __init__(self, target: Sequence[np.ndarray] | np.ndarray) -> None:
        self.target = target
        self.requests: list[PaintRequest] = []

    @property
    def keyframe_masks(self) -> dict[int, np.ndarray]:
        """The requested inpainting masks by keyframe index."""
        return {request.index: request.mask for request in self.requests if not request.is_repair}

    @property
    def repair_requests(self) -> list[PaintRequest]:
        return [request for request in self.requests if request.is_repair]

    def __call__(self, request: PaintRequest) -> np.ndarray:
        self.requests.append(request)
        return self.target[request.index]


def compute_psnr(actual: np.ndarray, expected: np.ndarray) -> float:
    """In dB for 8-bit values. The squared error is pooled over all frames, so exact frames cannot inflate it."""
    return float(10 * np.log10(255**2 / max(np.square(actual.astype(np.float32) - expected).mean(), 1e-6)))


def compute_detail_ratio(actual: np.ndarray, expected: np.ndarray) -> float:
    """The ratio of the Laplacian variances. Below 1 indicates blur, and above 1 seams or ringing."""
    actual_variance, expected_variance = (
        cv2.Laplacian(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.CV_32F).var() for image in (actual, expected)
    )
    return float(actual_variance / expected_variance)
