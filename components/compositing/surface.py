"""A mesh tracker for the surface under one connected component of a layer.

Dense flow distorts a logo under reflections, and drags it along with occluders. Here an affine transform and a few
radial basis functions (RBFs) deform the whole component, so it keeps its shape and has a position while occluded.
Images are float32 [H,W,3] in [0, 1], flows [H,W,2], and lengths are in pixels at the flow resolution.
"""

from typing import NamedTuple

import cv2
import numpy as np

from ..ops.images import compute_bounding_window
from .occluders import compute_occluder_matte, detect_occluders, dilate_array, erode_array, suppress_noise

MIN_SURFACE_MARGIN = 20  # of context around a component that is also fitted; half its radius, if that is more
SURFACE_CONTEXT_WEIGHT = 0.5  # relative to the component's, so that a small object outweighs its background
MAX_SURFACE_SAMPLES = 4000  # pixels per fit
RBF_GRID_SIZE = 4  # basis functions along each side
RBF_RETENTION = 0.9  # per frame, so that deformations decay where the image does not constrain them
SURFACE_FIT_ITERATIONS = 4
FLOW_INLIER_SCALE = 0.5  # the typical flow error on a correctly tracked surface
OCCLUDER_FLOW_RADIUS = 6  # how far an estimator smears an occluder's flow
DRIFT_SCALE, DRIFT_RETENTION = 2.0, 0.8  # a pixel whose decaying flow residual reaches this is on another surface
FLOW_FIT_REGULARIZATION = (0.001, 0.01, 0.03)  # of the translation, linear and RBF terms; the data weigh up to 1
IMAGE_FIT_REGULARIZATION = (1e-6, 4e-6, 4e-6)  # the same for alignment with the keyframe, in squared gradient
SHADING_SIGMA = 4.0  # lower frequencies are illumination, and are not aligned
TEXTURE_SIGMA = 1.5  # only higher frequencies localize a patch
SURFACE_OUTLIER_ERROR, SURFACE_NOISE_ERROR = 4e-4, 2e-5  # squared errors: of an outlier, and of sensor noise
INDEPENDENT_MOTION = 1.5  # per frame: a pixel that deviates more from the surface moves independently
COMPONENT_FLOW_RADIUS = 4  # around a component, where its flow is rendered
COMPONENT_VISIBLE_RADIUS = 2  # smaller, since upsampling dilates the visibility into other objects' flow


class SurfaceObservation(NamedTuple):
    image: np.ndarray  # the new frame, in the keyframe's illumination
    forward_flow: np.ndarray  # from the previous frame into it
    backward_flow: np.ndarray
    camera_flow: np.ndarray  # forward


class SurfaceTracker:
    def __init__(self, image: np.ndarray, component: np.ndarray, textureless_background: np.ndarray) -> None:
        """`image` is the keyframe's source. The other arguments are bool [H,W] masks."""
        rows, columns = np.nonzero(component)
        self._center = np.array([columns.mean(), rows.mean()], np.float32)
        self._radius = float(max(MIN_SURFACE_MARGIN, np.ptp(rows) / 2, np.ptp(columns) / 2))
        margin = max(MIN_SURFACE_MARGIN, round(self._radius / 2))
        window = compute_bounding_window(component, margin)
        self._mask, self._grid = component[window], _make_coordinate_grid(component.shape)[window]
        distance = cv2.distanceTransform((~self._mask).astype(np.uint8), cv2.DIST_L2, 3)
        context = ~self._mask / (1 + (2 * distance / margin) ** 2)
        self._weights = self._mask / self._mask.sum() + SURFACE_CONTEXT_WEIGHT * context / max(context.sum(), 1)
        # A textureless background has no features, and a fit would lock onto foreground objects.
        self._follows_camera = textureless_background[component].mean() > 0.5
        self._stride = int(np.ceil(np.sqrt(self._mask.size / MAX_SURFACE_SAMPLES)))
        self._basis = self._evaluate_basis(self._grid)
        self._coefficients = np.zeros((self._basis.shape[2], 2), np.float32)  # of the displacement from the keyframe
        self._velocity = np.zeros(2, np.float32)  # relative to the camera
        self._template = self._mean_appearance = self._last_appearance = image[window]
        self._is_visible, self._is_occluded = np.ones_like(self._mask), np.zeros_like(self._mask)
        self._drift, self._visibility = np.zeros_like(self._grid), np.ones(self._mask.shape, np.float32)

    def update(self, observation: SurfaceObservation) -> None:
        previous = self._compute_positions()
        if self._follows_camera:
            flow = self._subsample(_sample_at(observation.camera_flow, previous))
            self._coefficients[:3] += np.linalg.lstsq(self._subsample(self._basis[..., :3]), flow)[0]
        else:
            camera_shift = np.median(observation.forward_flow[::8, ::8], axis=(0, 1))
            self._fit_flow(observation, camera_shift + self._velocity)
            self._update_occlusion(observation, previous, search_radius=3)
            self._align_to_template(observation.image)
            shift = np.tensordot(self._weights, self._compute_positions() - previous) / self._weights.sum()
            confidence = min(1.0, self._compute_sample_weights(1).sum()) ** 2
            self._velocity += confidence * (shift - camera_shift - self._velocity) / 2
        may_be_surface = erode_array(self._update_occlusion(observation, previous, search_radius=1), 1)
        self._last_appearance = appearance = _sample_at(observation.image, self._compute_positions())
        mean = self._mean_appearance
        self._visibility = 1 - compute_occluder_matte(appearance, (mean, self._template), self._is_occluded)
        self._mean_appearance = np.where(may_be_surface[..., None], (mean + appearance) / 2, mean)

    def render_field(self, field: np.ndarray) -> None:
        """Write the component's flow into the keyframe, and its visibility, into the latest frame's `field` [H,W,3]."""
        positions = self._compute_positions().reshape(-1, 2).clip(0, field.shape[1::-1]).astype(int)
        (left, top), (right, bottom) = positions.min(axis=0), positions.max(axis=0) + 1
        targets, region = _make_coordinate_grid(field.shape)[top:bottom, left:right], field[top:bottom, left:right]
        if not targets.size:
            return
        origins, inverse = targets - self._coefficients[0], self._invert_linear_term()
        for _ in range(SURFACE_FIT_ITERATIONS + 2):  # Newton's method inverts the deformation
            origins += (targets - origins - self._evaluate_basis(origins) @ self._coefficients) @ inverse
        visibility = dilate_array(self._mask, COMPONENT_VISIBLE_RADIUS) * self._visibility
        maps = np.dstack([dilate_array(self._mask, COMPONENT_FLOW_RADIUS), visibility])
        support, visibility = np.moveaxis(_sample_at(maps, origins - self._grid[0, 0]), 2, 0)
        is_written = (support > 0.5) & (visibility >= region[..., 2])
        np.copyto(region, np.dstack([origins - targets, visibility]), where=is_written[..., None])

    def _evaluate_basis(self, coordinates: np.ndarray) -> np.ndarray:
        """[h,w,K]: 1, x, y and the RBFs."""
        coordinates = (coordinates - self._center) / self._radius
        centers = np.linspace(-1.2, 1.2, RBF_GRID_SIZE, dtype=np.float32)
        rbfs = np.exp(-np.square((coordinates[..., None] - centers) / 0.9))
        rbfs = (rbfs[..., 0, :, None] * rbfs[..., 1, None, :]).reshape(*coordinates.shape[:2], -1)
        return np.dstack([np.ones_like(coordinates[..., :1]), coordinates, rbfs])

    def _compute_positions(self) -> np.ndarray:
        return self._grid + self._basis @ self._coefficients

    def _invert_linear_term(self) -> np.ndarray:
        """[2,2]: maps a small displacement in the frame to one on the grid."""
        return np.linalg.pinv(np.eye(2, dtype=np.float32) + self._coefficients[1:3] / self._radius)

    def _subsample(self, maps: np.ndarray) -> np.ndarray:
        return maps[:: self._stride, :: self._stride].reshape(-1, *maps.shape[2:])

    def _compute_sample_weights(self, margin: int) -> np.ndarray:
        """Zero within `margin` pixels of an occlusion."""
        membership = 1 / (1 + np.square(self._drift / DRIFT_SCALE).sum(axis=2)) ** 2
        return self._subsample(self._weights * membership * erode_array(self._is_visible, margin)) * self._stride**2

    def _fit_flow(self, observation: SurfaceObservation, expected_shift: np.ndarray) -> None:
        """Robustly fit the flow, substituting `expected_shift` wherever that has no greater error."""
        positions, appearance = self._compute_positions(), self._last_appearance
        flow = _sample_at(observation.forward_flow, positions)
        flow_error, shift_error = (
            _compute_local_energy(suppress_noise(_sample_at(observation.image, positions + motion) - appearance))
            for motion in (flow, expected_shift)
        )
        uses_flow = flow_error < shift_error
        flow = np.where(uses_flow[..., None], flow, expected_shift)  # textureless pixels take a passing object's flow
        confidence = np.abs(flow_error - shift_error) + SURFACE_NOISE_ERROR
        confidence /= flow_error + shift_error + 10 * SURFACE_NOISE_ERROR
        # A textureless patch matches anywhere, so its flow would point away from an approaching occluder.
        texture = _compute_local_energy(
            suppress_noise(appearance) - cv2.GaussianBlur(appearance, (0, 0), TEXTURE_SIGMA)
        )
        confidence *= np.where(uses_flow, texture / (texture + SURFACE_NOISE_ERROR), 1)
        confidence = confidence / (1 + np.minimum(flow_error, shift_error) / SURFACE_OUTLIER_ERROR)
        weights = self._compute_sample_weights(OCCLUDER_FLOW_RADIUS) * self._subsample(confidence)
        basis, samples = self._subsample(self._basis), self._subsample(flow)
        prior, regularizer = np.zeros_like(self._coefficients), np.diag(_repeat_per_term(FLOW_FIT_REGULARIZATION))
        prior[0] = expected_shift
        delta = prior.copy()
        if weights.sum() > regularizer[0, 0]:
            delta[0] = [_compute_weighted_median(values, weights) for values in samples.T]
        for _ in range(SURFACE_FIT_ITERATIONS):
            weighted = basis.T * (weights / (1 + np.square((samples - basis @ delta) / FLOW_INLIER_SCALE).sum(axis=1)))
            delta[:] = np.linalg.solve(weighted @ basis + regularizer, weighted @ samples + regularizer @ prior)
        self._drift = DRIFT_RETENTION * self._drift + (flow - self._basis @ delta) * self._is_visible[..., None]
        self._coefficients += delta

    def _align_to_template(self, image: np.ndarray) -> None:
        """Remove the accumulated drift with Lucas-Kanade steps toward the keyframe."""
        basis, sample_weights = self._subsample(self._basis), self._compute_sample_weights(2)
        prior, regularizer = self._coefficients.copy(), np.diag(np.tile(_repeat_per_term(IMAGE_FIT_REGULARIZATION), 2))
        prior[3:] *= RBF_RETENTION
        for _ in range(SURFACE_FIT_ITERATIONS):
            warped = _sample_at(image, self._compute_positions(), cv2.INTER_CUBIC)
            error, mean = map(self._remove_shading, (self._template - warped, (self._template + warped) / 2))
            weights = (
                sample_weights / (1 + self._subsample(_compute_local_energy(error)) / SURFACE_OUTLIER_ERROR) ** 2 / 3
            )
            gradients = np.stack(list(map(self._subsample, np.gradient(mean, axis=(1, 0)))), axis=2)  # [N,3,2]
            gradients = gradients @ self._invert_linear_term().T
            jacobian = (gradients[..., None] * basis[:, None, None]).reshape(-1, len(regularizer))
            weighted = jacobian.T * weights.repeat(3).astype(np.float32)
            rhs = weighted @ self._subsample(error).ravel() + regularizer @ (prior - self._coefficients).T.ravel()
            self._coefficients += np.linalg.solve(weighted @ jacobian + regularizer, rhs).reshape(2, -1).T

    def _remove_shading(self, image: np.ndarray) -> np.ndarray:
        image, weights = suppress_noise(image), erode_array(self._is_visible, 1)[..., None] + np.float32(1e-3)
        shading = cv2.GaussianBlur(np.dstack([image * weights, weights]), (0, 0), SHADING_SIGMA)
        return image - shading[..., :3] / shading[..., 3:]

    def _update_occlusion(
        self, observation: SurfaceObservation, previous: np.ndarray, search_radius: int
    ) -> np.ndarray:
        """Update the occlusion masks, and return the pixels that are in bounds and not certainly occluded."""
        positions, (height, width) = self._compute_positions(), observation.image.shape[:2]
        deviation = np.linalg.norm(positions + _sample_at(observation.backward_flow, positions) - previous, axis=2)
        image, appearances = _sample_at(observation.image, positions), (self._mean_appearance, self._template)
        occluded, certain = detect_occluders(image, appearances, deviation > INDEPENDENT_MOTION, search_radius)
        is_inside = ((positions > -0.5) & (positions < (width - 0.5, height - 0.5))).all(axis=2)
        self._is_occluded, self._is_visible = occluded & is_inside, ~occluded & is_inside
        return ~certain & is_inside


def _compute_local_energy(difference: np.ndarray) -> np.ndarray:
    return cv2.blur(np.square(difference).mean(axis=2), (7, 7))


def _compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(values)
    return float(values[order[np.searchsorted(np.cumsum(weights[order]), weights.sum() / 2)]])


def _repeat_per_term(regularization: tuple[float, float, float]) -> np.ndarray:
    return np.repeat(regularization, [1, 2, RBF_GRID_SIZE**2])


def _make_coordinate_grid(shape: tuple[int, ...]) -> np.ndarray:
    """Each pixel's (x, y), [H,W,2]."""
    return np.dstack(np.meshgrid(*(np.arange(side, dtype=np.float32) for side in shape[1::-1])))


def _sample_at(maps: np.ndarray, coordinates: np.ndarray, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    return cv2.remap(maps, coordinates[..., 0], coordinates[..., 1], interpolation, borderMode=cv2.BORDER_REPLICATE)
