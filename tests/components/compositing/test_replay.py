"""Replay: passing exported keyframes and their roles back to `propagate`."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.cases.metrics import stack_images
from benchmarks.oracle import compute_psnr
from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import PRESETS, propagate

SOURCE, TARGET = make_paired_clips(19, size=(64, 48), pan=(0.7, 0), object_count=1, speed=2)
DARKENING_SOURCE = (SOURCE * np.linspace(1, 0.6, 19)[:, None, None, None]).astype(np.uint8)
TRANSLUCENT_MASK = np.pad(np.full((32, 48), 150, np.uint8), 8)


def run_engine(seed, source=SOURCE, **options):
    """Return the output frames and the frame indices of the painter calls. Every call adds a random color offset."""
    rng, requested_indices = np.random.default_rng(seed), []

    def generate_frame(request):
        requested_indices.append(request.index)
        return (TARGET[request.index] * 0.7 + rng.uniform(0, 70, 3)).astype(np.uint8)

    return list(propagate(source, painter=generate_frame, repair=0.3, **{"gop_size": 6} | options)), requested_indices


def build_replay_options(frames, edited_images=None):
    roles = {frame.index: frame.role for frame in frames if frame.role}
    return {"keyframes": {index: frames[index].image for index in roles} | (edited_images or {}), "roles": roles}


def find_changed_indices(first_frames, second_frames):
    return np.flatnonzero((stack_images(first_frames) != stack_images(second_frames)).any(axis=(1, 2, 3))).tolist()


@pytest.fixture(scope="module")
def original_frames():
    return run_engine(1)[0]


@pytest.fixture(scope="module")
def replayed_frames(original_frames):
    return run_engine(2, **build_replay_options(original_frames))[0]


@pytest.mark.parametrize(
    "options",
    [
        {"gop_size": None},
        {"mask": TRANSLUCENT_MASK},
        {"source": DARKENING_SOURCE, "preset": replace(PRESETS["balanced"], blind_painter=True), "repaint_at": [18]},
        {"keyframes": {8: TARGET[8]}},
    ],
    ids=["adaptive GoP size", "translucent mask", "darkening and cross-fade", "user keyframe"],
)
def test_replay_reproduces_output_without_painter_calls(options):
    original, generated_indices = run_engine(1, **options)
    replayed, requested_indices = run_engine(2, **options | build_replay_options(original))
    assert not requested_indices and any(original[index].kind == "B" for index in generated_indices)
    assert min(map(compute_psnr, stack_images(original), stack_images(replayed))) > 38
    assert all(np.array_equal(original[index].image, replayed[index].image) for index in generated_indices)


def test_keyframe_edit_is_interpolated_linearly_through_adjacent_repairs(original_frames, replayed_frames):
    edited, requested_indices = run_engine(
        3, **build_replay_options(original_frames, {12: original_frames[12].image // 2})
    )
    assert not requested_indices and find_changed_indices(replayed_frames, edited) == [*range(7, 18)]
    assert any(frame.role for frame in original_frames[7:12])
    gains = stack_images(edited).mean(axis=(1, 2, 3)) / stack_images(replayed_frames).mean(axis=(1, 2, 3))
    assert gains == pytest.approx(np.interp(range(19), [6, 12, 18], [1, 0.5, 1]), abs=0.04)


def test_b_frame_edit_is_propagated_to_neighbors_and_preserved_by_second_export(original_frames, replayed_frames):
    exported_indices = [frame.index for frame in original_frames if frame.role]
    edit_index = next(
        frame.index for frame in original_frames[2:17] if frame.kind == "B" and frame.index + 1 not in exported_indices
    )
    edited_image = original_frames[edit_index].image // 2
    edited, requested_indices = run_engine(3, **build_replay_options(original_frames, {edit_index: edited_image}))
    previous_index = max(index for index in exported_indices if index < edit_index)
    next_index = min(index for index in exported_indices if index > edit_index)
    assert not requested_indices and np.array_equal(edited[edit_index].image, edited_image)
    assert find_changed_indices(replayed_frames, edited) == [*range(previous_index + 1, next_index)]
    assert edited[edit_index + 1].image.mean() < 0.8 * replayed_frames[edit_index + 1].image.mean()
    second_replay, _ = run_engine(4, **build_replay_options(edited))
    assert min(map(compute_psnr, stack_images(edited), stack_images(second_replay))) > 35


def test_exported_frames_are_not_regenerated_with_different_gop_size(original_frames):
    options = build_replay_options(original_frames)
    _, requested_indices = run_engine(2, gop_size=1, **options)
    assert requested_indices and not options["keyframes"].keys() & requested_indices


def test_keyframe_is_propagated_backward_when_earlier_exports_are_deleted(original_frames):
    roles = build_replay_options(original_frames)["roles"]
    frames, _ = run_engine(2, keyframes={6: np.zeros_like(SOURCE[0])}, roles=roles)
    assert (frames[0].image == 0).mean() > 0.3  # the painter never returns black
