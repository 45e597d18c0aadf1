"""Frame types, streaming, flow call counts, input validation and resumption in `propagate`."""

import itertools

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.cases.metrics import stack_images
from benchmarks.oracle import Oracle, compute_psnr
from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import PRESETS, DisFlow, propagate

from .helpers import SMALL_SIZE, add_sensor_noise, invert_source, make_constant_painter, propagate_images


def join_frame_types(frames):
    return "".join(frame.kind for frame in frames)


class CountingFlow(DisFlow):
    pair_count = 0

    def estimate(self, from_frames, to_frames):
        self.pair_count += len(from_frames)
        return super().estimate(from_frames, to_frames)


@given(
    length=st.integers(1, 14),
    height=st.integers(1, 40),
    width=st.integers(1, 40),
    gop_size=st.none() | st.integers(1, 12),
    preset=st.sampled_from(list(PRESETS)),
    keyframe_indices=st.sets(st.integers(0, 13), max_size=3),
)
def test_frames_are_yielded_once_at_source_size(pan_clips, length, height, width, gop_size, preset, keyframe_indices):
    source, target = (clip[:length, :height, :width] for clip in pan_clips)
    keyframes = {index: target[index] for index in keyframe_indices if index < length}
    frames = list(propagate(iter(source), painter=invert_source, keyframes=keyframes, gop_size=gop_size, preset=preset))
    output, frame_types = stack_images(frames), join_frame_types(frames)
    assert [frame.index for frame in frames] == list(range(length))
    assert output.shape == source.shape and output.dtype == np.uint8
    assert frame_types[0] == "I" and frame_types[-1] != "B" and "BI" not in frame_types
    assert "B" * (gop_size or PRESETS[preset].max_gop_size) not in frame_types
    assert all(np.array_equal(output[index], image) for index, image in keyframes.items())


@given(cut_index=st.integers(1, 12), second_length=st.integers(1, 12), gop_size=st.integers(1, 10))
def test_cut_starts_with_i_frame_and_blocks_propagation(shots, cut_index, second_length, gop_size):
    def generate_frame(request):
        return np.full_like(request.source, 40 if request.index < cut_index else 220)

    video = [*shots[0][:cut_index], *shots[1][:second_length]]
    frames = list(propagate(video, painter=generate_frame, gop_size=gop_size))
    assert [frame.index for frame in frames if frame.kind == "I"] == [0, cut_index]
    assert (stack_images(frames[:cut_index]) == 40).all() and (stack_images(frames[cut_index:]) == 220).all()


@pytest.mark.parametrize("expected", ["I", "IP", "IBBBBBBBBBP", "IBBBBBBBBBPP", "IBBBBBBBBBPBBP"])
def test_paper_preset_frame_types(source, expected):
    assert join_frame_types(propagate(source[: len(expected)], painter=invert_source, preset="paper")) == expected


def test_infinite_video_is_read_at_most_one_gop_ahead(source):
    read_counter = itertools.count()
    video = (source[0] for _ in read_counter)
    assert len(list(itertools.islice(propagate(video, painter=invert_source, gop_size=5), 6))) == 6
    assert next(read_counter) <= 6 + 3


@pytest.mark.parametrize(("preset", "expected"), [("balanced", 2 * 10), ("paper", 4 * 9 + 2)])
def test_flow_estimate_count_per_gop(source, preset, expected):
    flow = CountingFlow()
    list(propagate(source[:11], painter=invert_source, flow=flow, preset=preset, gop_size=10))
    assert flow.pair_count == expected


@pytest.mark.parametrize("keyframe_indices", [[24], [0, 12, 24]])
def test_backward_propagation_needs_no_extra_flow_estimates(source, target, keyframe_indices):
    flow = CountingFlow()
    list(propagate(source, keyframes={index: target[index] for index in keyframe_indices}, flow=flow))
    assert flow.pair_count == 2 * 24


def test_flow_is_not_estimated_before_first_nonempty_mask(shots):
    video, masks, flow = np.concatenate(shots), np.zeros((32, *SMALL_SIZE[::-1]), bool), CountingFlow()
    masks[11:16, 20:40, 20:40] = True
    output = propagate_images(video, painter=invert_source, mask=masks, flow=flow)
    assert flow.pair_count == 2 * 4
    assert np.array_equal(output[:11], video[:11]) and np.array_equal(output[16:], video[16:])
    assert compute_psnr(output[11:16, 22:38, 22:38], 255 - video[11:16, 22:38, 22:38]) > 30


def test_reading_stops_after_last_selected_shot(shots):
    video = iter(np.concatenate(shots))
    assert len(list(propagate(video, painter=invert_source, shots={0}))) == 16 and len(list(video)) > 10


@pytest.mark.parametrize("preset", PRESETS)
def test_cross_fade_is_uniform_on_noisy_video(source, preset):
    def generate_frame(request):
        return np.full_like(request.source, 255 * (request.index == 12))

    video = add_sensor_noise(np.repeat(source[:1], 13, axis=0), 3)
    output = propagate_images(video, painter=generate_frame, repaint_at=[12], preset=preset)
    assert np.abs(output[6] - 127.5).mean() < 30


def test_pan_inpaints_only_disoccluded_columns():
    source, target = make_paired_clips(11, size=SMALL_SIZE, pan=(-1, 0))
    oracle = Oracle(target)
    list(propagate(source, painter=oracle, gop_size=10))
    i_frame_mask, p_frame_mask = oracle.keyframe_masks.values()
    assert i_frame_mask.all() and p_frame_mask[:, -10:].all() and p_frame_mask[:, :-14].mean() < 0.01


def test_painter_output_outside_inpainting_mask_is_discarded():
    source, target = make_paired_clips(11, size=SMALL_SIZE, pan=(-1, 0))
    output = propagate_images(source, keyframes={0: target[0]}, painter=make_constant_painter(0), gop_size=10)
    assert compute_psnr(output[-1, :, :-24], target[-1, :, :-24]) > 40


@pytest.mark.parametrize("preset", PRESETS)
def test_identical_frames_need_one_painter_call_and_stay_identical(source, target, preset):
    oracle = Oracle([target[0]] * 45)
    output = propagate_images([source[0]] * 45, painter=oracle, preset=preset)
    assert list(oracle.keyframe_masks) == [0] and (output == target[0]).all()


def test_all_input_types_give_identical_output(source):
    clip = source[:4]
    tensor = torch.tensor(clip).permute(0, 3, 1, 2)
    pil_images = [PIL.Image.fromarray(frame).convert("RGBA") for frame in clip]
    expected = propagate_images(clip, painter=invert_source)
    for video in (clip / 255, tensor, tensor / 255, list(tensor), pil_images):
        assert np.array_equal(propagate_images(video, painter=invert_source), expected)


def test_painter_gets_processing_resolution_and_output_has_source_resolution(source, target):
    request_shapes = set()

    def record_shape(request):
        request_shapes.add(request.source.shape)
        return request.source

    output = propagate_images(source[:3], painter=record_shape, keyframes={1: target[1]}, max_area=48 * 32)
    assert request_shapes == {(32, 48, 3)} and output.shape == (3, 64, 96, 3) and np.array_equal(output[1], target[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"video": []}, "no frames"),
        ({"video": "clip.mp4"}, "open_video"),
        ({"video": [np.zeros((8, 8, 3)), np.zeros((8, 9, 3))]}, "Frame 1 is 9×8"),
        ({"video": [np.full((8, 8, 3), 200.0)]}, r"must lie in \[0, 1\]"),
        ({"video": [np.full((8, 8, 3), np.nan)]}, "must lie in"),
        ({"painter": None}, "nothing to propagate"),
        ({"painter": lambda request: None}, "got NoneType"),
        ({"mask": "mask.png"}, "must be images, got the path"),
        ({"painter": None, "keyframes": {0: np.zeros((8, 8, 3))}, "repaint_at": [1]}, "requires a `painter`"),
        ({"preset": "best"}, "paper, balanced, fast"),
        ({"repair": 2}, r"`repair` must be a number in \[0, 1\]"),
        ({"gop_size": 0}, "at least 1"),
        ({"keyframes": {3: np.zeros((8, 8, 3))}}, "frames are 0 to 2"),
        ({"keyframes": {0: np.zeros((8, 16, 3))}}, "Keyframe 0 is 16×8"),
        ({"mask": np.ones((2, 8, 8))}, "3 frames but there are 2 masks"),
        ({"mask": iter(np.ones((2, 8, 8)))}, "more frames than the 2 masks"),
        ({"video": iter(np.zeros((3, 8, 8, 3))), "mask": np.ones((4, 8, 8))}, "3 frames but there are 4 masks"),
        ({"mask": np.ones((16, 8))}, "mask of frame 0 is 8×16"),
        ({"mask": np.ones((8, 8)), "mask_feather": 17}, r"`mask_feather` must be an integer in \[0, 16\]"),
    ],
)
def test_invalid_input_raises_descriptive_error(options, message):
    with pytest.raises(ValueError, match=message):
        list(propagate(**{"video": np.zeros((3, 8, 8, 3), np.uint8), "painter": invert_source, **options}))


@pytest.mark.parametrize("keyframe_indices", [[], [20], [0, 20]])
def test_resuming_from_any_keyframe_gives_identical_output(keyframe_indices):
    source, target = make_paired_clips(22, size=SMALL_SIZE, pan=(5, 0), object_count=1, speed=3)
    keyframes = {index: target[index] for index in keyframe_indices}
    options = {"painter": Oracle(target), "keyframes": keyframes, "records": True}
    frames = list(propagate(source, **options))
    resume_frames = [frame for frame in frames[:-1] if frame.kind != "B"]
    assert len(resume_frames) >= 2
    for frame in resume_frames:
        resumed = propagate_images(source, resume=frame.checkpoint(), **options)
        assert np.array_equal(resumed, stack_images(frames[frame.index + 1 :]))
