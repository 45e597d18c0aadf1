import itertools
import os

import numpy as np
import pytest
import torch
from transformers import (
    Sam2ImageProcessor,
    Sam2VideoConfig,
    Sam2VideoModel,
    Sam2VideoProcessor,
    Sam2VideoVideoProcessor,
)

from benchmarks.mask_tracking import compute_mean_iou
from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import open_video, segmenting
from videocontrolnet.pictures import read_masks
from videocontrolnet.segmenting import segment

pytestmark = pytest.mark.filterwarnings("ignore:The mask")  # random weights trigger tracking-loss warnings
IMAGE_SIZE = 64


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A directory with a tiny random SAM 2 whose object score is always positive."""
    torch.manual_seed(0)
    backbone = {
        "model_type": "sam2_hiera_det_model",
        "image_size": [IMAGE_SIZE, IMAGE_SIZE],
        "hidden_size": 8,
        "embed_dim_per_stage": [8, 16, 32, 64],
        "blocks_per_stage": [1, 1, 1, 1],
        "global_attention_blocks": [],
        "window_size_per_stage": [8, 4, 4, 2],
    }
    config = Sam2VideoConfig(
        image_size=IMAGE_SIZE,
        vision_config={
            "backbone_config": backbone,
            "backbone_channel_list": [64, 32, 16, 8],
            "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
        },
        prompt_encoder_config={"image_size": IMAGE_SIZE},
        mask_decoder_config={"mlp_dim": 16},
        memory_attention_rope_feat_sizes=[4, 4],
        memory_attention_num_layers=1,
        memory_attention_feed_forward_hidden_size=16,
        memory_fuser_intermediate_dim=16,
        num_maskmem=3,
        max_object_pointers_in_encoder=4,
    )
    network = Sam2VideoModel(config)
    for weights in network.parameters():
        if weights.ndim > 1:
            torch.nn.init.kaiming_normal_(weights)
    torch.nn.init.constant_(network.mask_decoder.pred_obj_score_head.proj_out.bias, 100)
    directory, size = tmp_path_factory.mktemp("sam"), {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    network.save_pretrained(directory)
    Sam2VideoProcessor(Sam2ImageProcessor(size=size), Sam2VideoVideoProcessor(size=size)).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def clip():
    return make_paired_clips(10, size=(128, 80), pan=(2, 0))[0]


@pytest.fixture
def sessions(monkeypatch):
    """The inference sessions created during the test."""
    created, init_session = [], Sam2VideoProcessor.init_video_session

    def record_session(*arguments, **options):
        created.append(init_session(*arguments, **options))
        return created[-1]

    monkeypatch.setattr(Sam2VideoProcessor, "init_video_session", record_session)
    return created


def test_masks_cover_only_the_annotated_shot_in_both_directions(model, clip):
    other_shot = make_paired_clips(4, size=(128, 80), seed=1)[0]
    video = iter([*other_shot, *clip[:5], *other_shot])
    masks = np.stack(list(segment(video, points=[(60, 40)], frame=6, model=model)))
    assert (masks.shape, masks.dtype, set(np.unique(masks))) == ((13, 80, 128), np.uint8, {0, 255})
    assert masks.any(axis=(1, 2)).tolist() == [False] * 4 + [True] * 5 + [False] * 4
    assert np.array_equal(masks[4:7][::-1], list(segment(clip[2::-1], points=[(60, 40)], model=model)))


def test_points_and_box_are_scaled_to_model_resolution(model, clip, sessions):
    list(segment(clip[:1], points=[(64, 20), (32, 40)], box=(16, 10, 128, 80), model=model))
    prompt = sessions[0].point_inputs_per_obj[0][0]
    assert prompt["point_coords"][0, 0].tolist() == [[8, 8], [64, 64], [32, 16], [16, 32]]
    assert prompt["point_labels"][0, 0].tolist() == [2, 3, 1, 1]


def test_evicting_old_frames_does_not_change_masks(model, clip, sessions, monkeypatch):
    masks = list(segment(clip, box=(16, 10, 90, 70), model=model))
    monkeypatch.setattr(segmenting, "_evict_old_frames", lambda *_: None)
    assert np.array_equal(masks, list(segment(clip, box=(16, 10, 90, 70), model=model)))
    evicted, retained = (session.output_dict_per_obj[0]["non_cond_frame_outputs"] for session in sessions)
    assert torch.equal(evicted[9]["pred_masks"], retained[9]["pred_masks"])
    assert (len(evicted), len(retained), len(sessions[0].processed_frames)) == (4, 9, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`points` and `box` is required"),
        ({"points": (60, 40)}, r"A point must be \(x, y\)"),
        ({"points": [(np.nan, 1)]}, r"A point must be \(x, y\)"),
        ({"points": [(40, 100)]}, "outside the 128×80 frame"),
        ({"box": (1, 2, 3)}, "`box` must be"),
        ({"box": (50, 10, 20, 30)}, "left < right"),
        ({"box": (10, 10, 20, 300)}, "outside the 128×80 frame"),
        ({"points": [(1, 1)], "frame": 10}, r"frame count \(10\), got 10"),
    ],
)
def test_invalid_arguments_raise_value_error(model, clip, options, message):
    with pytest.raises(ValueError, match=message):
        next(segment(clip, model=model, **options))


def test_pickled_weights_are_rejected(model, clip, tmp_path):
    network = Sam2VideoModel.from_pretrained(model)
    network.config.save_pretrained(tmp_path)
    Sam2VideoProcessor.from_pretrained(model).save_pretrained(tmp_path)
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match=r"Cannot load the SAM 2 model .*safetensors"):
        segment(clip, points=[(1, 1)], model=tmp_path)


@pytest.mark.skipif(not os.environ.get("VIDEOCONTROLNET_TEST_SAM"), reason="set VIDEOCONTROLNET_TEST_SAM=1 to download")
def test_pretrained_model_segments_car_from_box(shared):
    sources = (
        open_video(shared / "clips" / "car-roundabout.mp4"),
        read_masks(shared / "clips" / "masks" / "car-roundabout"),
    )
    video, expected_masks = (list(itertools.islice(source, 2)) for source in sources)
    rows, columns = expected_masks[0].nonzero()
    box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    assert compute_mean_iou(segment(video, box=box), expected_masks, None) > 0.9
