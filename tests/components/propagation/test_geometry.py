"""Warping, occlusion, inpainting masks and fusion, compared with analytic results and ground expected flow."""

import cv2
import numpy as np
import pytest
import torch

from videocontrolnet import PRESETS, DisFlow, FrameFusion, RepaintMasker
from videocontrolnet.components.flow.alignment import FlowRefiner
from videocontrolnet.components.flow.distortion import compute_magnification, compute_warp_validity
from videocontrolnet.components.flow.field import FlowField
from videocontrolnet.components.ops.filters import fill_push_pull
from videocontrolnet.components.ops.illumination import estimate_illumination
from videocontrolnet.components.ops.images import to_tensor
from videocontrolnet.components.ops.warping import (
    compose_flows,
    compute_residual,
    compute_visibility,
    oversample_map,
    warp_backward,
    warp_oversampled,
)
from videocontrolnet.components.propagation.error_model import measure_prediction_errors
from videocontrolnet.components.propagation.fusion import compute_fusion_error
from videocontrolnet.components.propagation.warped_frame import WarpedFrame

PAPER_MASKER = RepaintMasker().with_defaults(PRESETS["paper"].masker)
PAPER_FUSION = FrameFusion().with_defaults(PRESETS["paper"].fusion)
FUSION = FrameFusion().with_defaults(PRESETS["balanced"].fusion)


def make_constant_flow(dx, dy, size=(24, 32)):
    return torch.tensor([dx, dy], dtype=torch.float32).reshape(1, 2, 1, 1).expand(1, 2, *size).clone()


def make_sinusoids(dx=0.0, dy=0.0, size=(48, 64), frequency=0.6):
    """Sample an analytic image at the subpixel offset (dx, dy)."""
    y, x = torch.meshgrid(torch.arange(size[0]) + dy, torch.arange(size[1]) + dx, indexing="ij")
    return 0.5 + 0.4 * torch.stack([frequency * x, frequency * y, 0.3 * (x + y)]).sin()[None]


def refine_flow(frame, reference, flow):
    refiner = FlowRefiner(frame, reference, flow, passes=2)
    return refiner.finish(refiner.refine(FlowField(flow, torch.ones_like(flow[:, :1])))).flow


def compute_later_weight(fusion, source, earlier, later, position):
    log_weights = []
    for prediction, distance in [(earlier, position), (later, 1 - position)]:
        error = compute_fusion_error(measure_prediction_errors(source, prediction, None))
        log_weights.append(fusion.compute_log_weight(source, prediction, error, torch.tensor(distance)))
    return torch.stack(log_weights).softmax(0)[1].mean()


def make_uniform_frame(level, visibility=1.0, size=(24, 32)):
    image = torch.full((1, 3, *size), level)
    return WarpedFrame(image, image.clone(), torch.full((1, 1, *size), visibility))


def test_backward_warp_samples_at_flow_offset():
    images = torch.rand(2, 3, 24, 32, generator=torch.manual_seed(0))
    warped = warp_backward(images, torch.cat([make_constant_flow(3, -2), make_constant_flow(0.5, 0)]))
    torch.testing.assert_close(warped[0, :, 2:, :-3], images[0, :, :-2, 3:])
    torch.testing.assert_close(warped[1, ..., :-1], (images[1, ..., :-1] + images[1, ..., 1:]) / 2)


def test_warp_coordinates_are_exact_for_float16_images():
    stripes = (torch.arange(3000) % 2).half().expand(1, 1, 2, 3000)
    warped = warp_backward(stripes, make_constant_flow(0.25, 0, (2, 3000)).half())
    torch.testing.assert_close(warped[0, 0, 0, -4:-2], torch.tensor([0.25, 0.75]), atol=1e-3, rtol=0)


def test_oversampled_warp_preserves_more_detail_than_bilinear():
    flow, expected = make_constant_flow(0.5, 0.3, (48, 64)), make_sinusoids(0.5, 0.3, frequency=1.5)
    image = make_sinusoids(frequency=1.5)
    oversampled, bilinear = warp_oversampled(oversample_map(image), flow), warp_backward(image, flow)
    assert (oversampled - expected)[..., 5:-5, 5:-5].abs().max() < 0.015
    assert (bilinear - expected)[..., 5:-5, 5:-5].abs().max() > 0.1


def test_flow_composition_samples_second_flow_at_displaced_position():
    shear = make_constant_flow(0, 0)
    shear[:, 1] = 0.1 * torch.arange(32)
    composed = compose_flows(make_constant_flow(4, 0), shear)
    torch.testing.assert_close(composed[0, :, 5, 6], torch.tensor([4.0, 1.0]))


def test_pan_disoccludes_columns_equal_to_displacement():
    expected = torch.ones(1, 1, 24, 32)
    expected[..., :3], expected[..., 3] = 0, 0.75
    torch.testing.assert_close(compute_visibility(make_constant_flow(3.25, 0)), expected)


def test_moving_square_disoccludes_its_trailing_rows():
    flow, expected = make_constant_flow(0, 0), torch.ones(1, 1, 24, 32)
    flow[:, 1, 4:12, 10:20], expected[..., 4:9, 10:20] = 5, 0
    torch.testing.assert_close(compute_visibility(flow), expected)


def test_paper_masker_inpaints_where_residual_exceeds_one_tenth():
    # O − 5R > 0.5 with O = 1.
    for difference, is_inpainted in ((0.31, False), (0.32, True)):
        mask = PAPER_MASKER.compute_inpaint_mask(torch.full((1, 3, 24, 32), 0.2 + difference), make_uniform_frame(0.2))
        assert (mask == is_inpainted).all()


def test_occlusion_blur_dilates_holes_and_preserves_thin_holes():
    frame = make_uniform_frame(0.5)
    frame.visibility[..., 4:12], frame.visibility[..., 24] = 0, 0
    columns = PAPER_MASKER.compute_inpaint_mask(frame.warped_source, frame)[0, 0, 10].nonzero().flatten().tolist()
    assert columns == [*range(3, 13), 24]


def test_single_masked_pixel_masks_its_latent_cell():
    inpaint_mask = torch.zeros(1, 1, 16, 24, dtype=torch.bool)
    inpaint_mask[..., 15, 9] = True
    assert RepaintMasker.compute_latent_mask(inpaint_mask, 8)[0, 0].tolist() == [[False] * 3, [False, True, False]]


def test_component_config_overrides_preset():
    masker = RepaintMasker(alpha=7.0).with_defaults(PRESETS["paper"].masker)
    assert (masker.config.alpha, masker.config.threshold) == (7.0, 0.5)


def test_paper_fusion_is_softmax_of_scores():
    source = make_uniform_frame(0.5).warped_source
    earlier, later = make_uniform_frame(0.5 + 2 / 255), make_uniform_frame(0.5 + 1 / 255, visibility=0.0)
    expected = torch.tensor([(1 - 10 * 4) / 20, (0 - 10 * 1) / 20]).softmax(0)[1]
    assert compute_later_weight(PAPER_FUSION, source, earlier, later, 0.1) == pytest.approx(float(expected), abs=1e-3)


def test_identical_warped_frames_are_weighted_by_time():
    frame = make_uniform_frame(0.5)
    assert compute_later_weight(FUSION, frame.warped_source, frame, frame, 0.2) == pytest.approx(0.2)


def test_fusion_penalizes_misalignment_but_not_illumination_offset():
    source, visibility = make_sinusoids(), torch.ones(1, 1, 48, 64)
    exact, brighter, shifted = (
        WarpedFrame(source, image, visibility) for image in (source, source + 0.06, make_sinusoids(4, 3))
    )
    assert compute_later_weight(FUSION, source, exact, brighter, 0.5) == pytest.approx(0.5, abs=0.01)
    assert compute_later_weight(FUSION, source, exact, shifted, 0.5) < 0.01


def test_windowed_warp_equals_crop_of_full_warp():
    flow, window = 3 * make_sinusoids()[:, :2], np.s_[5:30, 17:40]
    image = oversample_map(make_sinusoids())
    torch.testing.assert_close(warp_oversampled(image, flow, window), warp_oversampled(image, flow)[..., *window])


def test_zoom_sets_magnification_and_only_extreme_zoom_invalidates_warp():
    coordinates = torch.stack(torch.meshgrid(torch.arange(64.0), torch.arange(48.0), indexing="xy"))[None]
    mild_zoom, extreme_zoom = (coordinates / zoom - coordinates for zoom in (1.5, 4))
    assert compute_magnification(mild_zoom)[..., 24, 32] == pytest.approx(1.5, abs=0.01)
    assert (compute_warp_validity(mild_zoom)[..., 24, 32], compute_warp_validity(extreme_zoom)[..., 24, 32]) == (1, 0)


def test_illumination_estimate_is_robust_to_occluder():
    gain = torch.tensor([1.1, 0.9, 0.6]).reshape(1, 3, 1, 1)
    frame = gain * make_sinusoids() + 0.05
    frame[..., 10:30, 10:30] = 0
    color_transform = estimate_illumination(frame, make_sinusoids(), torch.ones(1, 1, 48, 64))
    torch.testing.assert_close(color_transform(make_sinusoids()), gain * make_sinusoids() + 0.05, atol=0.01, rtol=0)


def test_flow_refinement_removes_half_pixel_error():
    flow = refine_flow(make_sinusoids(2.3, -1.2), make_sinusoids(), make_constant_flow(1.8, -0.8, (48, 64)))
    assert (flow - make_constant_flow(2.3, -1.2, (48, 64)))[..., 10:-10, 10:-10].abs().mean() < 0.04


def test_push_pull_fill_preserves_known_values_and_interpolates_locally():
    values, is_known = torch.zeros(1, 1, 9, 65), torch.zeros(1, 1, 9, 65)
    values[..., 5:], is_known[..., :5], is_known[..., 60:] = 1, 1, 1
    row = fill_push_pull(values, is_known)[0, 0, 4]
    assert row[:5].eq(0).all() and row[60:].eq(1).all() and row[6] < 0.2 and row[58] > 0.8


def read_ground_truth_flow(directory):
    """Return the flow, [1,2,H,W], and its validity mask, [H,W]."""
    if (directory / "flow.flo").exists():
        flow = cv2.readOpticalFlow(str(directory / "flow.flo"))
        is_valid = np.abs(flow).max(axis=2) < 1e9
    else:
        encoded = cv2.imread(str(directory / "flow.png"), cv2.IMREAD_UNCHANGED).astype(np.float32)
        flow, is_valid = (encoded[..., :0:-1] - 32768) / 64, encoded[..., 0] > 0
    return torch.tensor(flow * is_valid[..., None]).permute(2, 0, 1)[None], torch.tensor(is_valid)


def read_frame_pair(directory):
    paths = directory / "frame1.png", directory / "frame2.png"
    return [to_tensor(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), "cpu") for path in paths]


@pytest.mark.parametrize(("name", "reference_error"), [("rubberwhale", 1.4), ("sintel-alley", 2.6), ("kitti", 16.8)])
def test_ground_truth_flow_aligns_real_frame_pair(shared, name, reference_error):
    first, second = read_frame_pair(shared / "clips/flow" / name)
    flow, is_valid = read_ground_truth_flow(shared / "clips/flow" / name)
    for warped in (warp_backward(second, flow), warp_oversampled(oversample_map(second), flow)):
        assert 255 * (warped - first).abs()[..., is_valid].mean() < 1.05 * reference_error
    negated_flow_residual = compute_residual(first, warp_backward(second, -flow))
    assert negated_flow_residual[..., is_valid].mean() > compute_residual(first, second)[..., is_valid].mean()


@pytest.mark.parametrize("name", ["rubberwhale", "sintel-alley"])
def test_flow_refinement_reduces_dis_endpoint_error(shared, name):
    pair = read_frame_pair(shared / "clips/flow" / name)
    expected, is_valid = read_ground_truth_flow(shared / "clips/flow" / name)
    estimate = DisFlow().estimate(*pair)
    initial_error, refined_error = (
        (flow - expected).norm(dim=1)[0, is_valid] for flow in (estimate, refine_flow(*pair, estimate))
    )
    assert (
        refined_error.median() < 0.75 * initial_error.median() and refined_error.mean() < 0.4
    )  # the smoothness term adds error at motion boundaries
