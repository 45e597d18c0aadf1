"""B-frame repairs, and the patch synthesis that fills disocclusions when there is no painter."""

import cv2
import numpy as np
import pytest

from benchmarks.cases.metrics import propagate_with_oracle
from benchmarks.cases.scenes import make_stripes
from benchmarks.clips import read_clip
from benchmarks.oracle import Oracle, compute_detail_ratio
from benchmarks.paired_clips import make_paired_clips
from tests.support.tiny import make_tiny_pipeline
from videocontrolnet import propagate

from .helpers import MEDIUM_SIZE, add_sensor_noise, invert_source, make_static_clips, propagate_images


def count_repairs(source, target, **options):
    oracle = Oracle(target)
    list(propagate(source, painter=oracle, **options))
    return len(oracle.repair_requests)


def make_pan(scene):
    return [scene[:, left : left + 128] for left in range(0, 43, 3)]


@pytest.fixture(scope="module")
def transient_square_clips():
    """A static source and target in which a square is visible in frames 4 to 8."""
    source, target = make_static_clips(13)
    source[4:9, 30:46, 50:66], target[4:9, 30:46, 50:66] = 255, (250, 0, 0)
    return source, target


def test_single_repair_is_propagated_to_all_affected_frames(transient_square_clips):
    source, target = transient_square_clips
    oracle = Oracle(target)
    output = propagate_images(source, painter=oracle)
    (request,) = oracle.repair_requests
    assert 4 <= request.index <= 8 and request.holes[30:46, 50:66].all() and request.mask.mean() < 0.1
    assert np.abs(output.astype(int) - target).max() < 30


def test_budget_limits_repair_count():
    source, target = make_paired_clips(13, size=MEDIUM_SIZE)
    for index in range(1, 12):
        source[index, 20:36, 10 * index : 10 * index + 16] = 255 * (index % 2)
    repair_counts = [count_repairs(source, target, repair=budget, gop_size=12) for budget in (0, 0.02, 0.2)]
    assert repair_counts[:2] == [0, 2] and repair_counts[2] > 8


def test_noisy_slow_pan_needs_no_repairs():
    source, target = make_paired_clips(20, size=MEDIUM_SIZE, pan=(0.7, 0.2))
    assert count_repairs(add_sensor_noise(source, 3), target) == 0


def test_repair_is_limited_to_edit_mask(transient_square_clips):
    source, target = transient_square_clips
    mask = np.zeros(MEDIUM_SIZE[::-1], bool)
    mask[:, :58] = True
    output = propagate_with_oracle(source, target, mask=mask)
    assert np.array_equal(output[:, :, 60:], source[:, :, 60:]) and (output[6, 38, 54] == (250, 0, 0)).all()


def test_repair_denoises_under_a_tenth_of_a_keyframe_latent_area():
    source = make_static_clips(5, size=(256, 160))[0]
    source[2, 50:74, 80:104] = 255
    pipe, latent_areas = make_tiny_pipeline(), []
    pipe.unet.register_forward_pre_hook(lambda _, arguments: latent_areas.append(arguments[0][0, 0].numel()))
    conditions = 255 - source  # passed as an iterator, which has advanced past frame 2 when that frame is repaired
    options = {"conditioning_frames": iter(conditions), "keyframes": {4: source[4]}, "records": True}
    (request,) = list(pipe.stream(source, "ink", **options))[2].repairs
    assert 0 < sum(latent_areas[14:]) < 0.1 * sum(latent_areas[:14])  # the I-frame takes the first 14 steps
    assert np.array_equal(request.notes["condition"][request.mask], conditions[2][request.mask])


def test_overscan_is_generated_and_cropped():
    pipe, decoded_shapes = make_tiny_pipeline(), []
    pipe.vae.decoder.register_forward_hook(lambda module, inputs, output: decoded_shapes.append(output.shape[-2:]))
    (frame,) = pipe.stream(make_paired_clips(1, size=(48, 32))[0], "ink", num_inference_steps=1)
    assert decoded_shapes == [(80, 96)] and frame.image.shape == (32, 48, 3)


def test_patch_synthesis_fills_disocclusion_with_keyframe_texture():
    source = make_paired_clips(11, size=MEDIUM_SIZE, pan=(-3, 0))[0]
    stripes = make_stripes(*np.mgrid[:80, :128])
    synthesized = propagate_images(source, keyframes={0: stripes})[-1, :, -28:]
    assert synthesized.std() > 0.5 * stripes.std() and compute_detail_ratio(synthesized, stripes) > 0.4


def test_patch_synthesis_copies_from_regions_with_similar_source():
    scene = make_paired_clips(1, size=(170, 80))[0][0] // 4
    for left in (20, 140):
        scene[30:50, left : left + 20] += 180
    source, red, blue = make_pan(scene), np.uint8([250, 0, 0]), np.uint8([0, 0, 250])
    last_image = propagate_images(source, keyframes={0: np.where(source[0] > 128, red, blue)})[-1].astype(int)
    assert np.abs(last_image[33:47, 101:115] - red).mean() < 15 and np.abs(last_image[:24, 90:] - blue).mean() < 15


def test_patch_synthesis_does_not_duplicate_local_edit():
    # The scene is tiled so that the source texture under the edit reappears in the disoccluded region.
    source = make_pan(np.tile(make_paired_clips(1, size=(64, 80))[0][0], (1, 3, 1)))
    keyframe = source[0] // 2
    keyframe[30:50, 75:95] = 255
    last_image = propagate_images(source, keyframes={0: keyframe})[-1]
    assert last_image[32:48, 35:51].min() > 240 and last_image[:, 86:].max() < 160


def test_disk_on_specular_surface_keeps_area_and_convexity(shared):
    source = read_clip(shared / "clips/car-roundabout.mp4", 17, 640)
    keyframe = cv2.circle(source[0].copy(), (335, 215), 27, (255, 0, 255), -1)
    images = propagate_images(source, keyframes={0: keyframe}, repair=0)[[0, -1]].astype(int)
    first_mask, last_mask = (images[..., ::2].min(axis=-1) - images[..., 1] > 150).astype(np.uint8)
    assert 0.85 < last_mask.sum() / first_mask.sum() < 1.3
    assert last_mask.sum() > 0.9 * cv2.contourArea(cv2.convexHull(cv2.findNonZero(last_mask)))


def test_repair_budget_supports_2x2_frames():
    source = np.full((5, 2, 2, 3), 100, np.uint8)
    source[2, 0, 0] = 255
    assert propagate_images(source, painter=invert_source, repair=1).shape == source.shape
