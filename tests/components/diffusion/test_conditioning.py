"""Conditioning images match the frame size, and depth is temporally consistent."""

import importlib

import cv2
import numpy as np
import pytest
import torch
from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config, DPTImageProcessor

from benchmarks.paired_clips import make_paired_clips
from tests.support.tiny import make_tiny_controlnet, make_tiny_pipeline
from videocontrolnet.components.compat import import_controlnet_aux
from videocontrolnet.components.diffusion.conditioning import compute_canny_condition, infer_conditions
from videocontrolnet.components.diffusion.crop import Crop
from videocontrolnet.components.diffusion.depth import ShotDepthEstimator
from videocontrolnet.components.engine.propagate import propagate
from videocontrolnet.components.footage.source_frames import Shot
from videocontrolnet.components.propagation.output import Checkpoint
from videocontrolnet.components.propagation.painter import PaintRequest
from videocontrolnet.jobs.checkpoints import pack_checkpoint, unpack_checkpoint

FRAME = make_paired_clips(1, size=(75, 50))[0][0]


def compute_condition(pipe, name):
    inputs = []
    pipe.controlnet.controlnet_cond_embedding.register_forward_pre_hook(
        lambda _, arguments: inputs.append(arguments[0])
    )
    [frame] = pipe.stream([FRAME], "ink", num_inference_steps=1, conditions=name, preset="paper", records=True)
    assert inputs[0].shape == (1, 3, 52, 76) and frame.record.request.notes["condition"].shape == FRAME.shape
    return inputs[0]


def make_request(index, source, shot):
    return PaintRequest(index, source, source, *[np.ones(source.shape[:2], bool)] * 3, shot)


@pytest.mark.parametrize("pan", [0, 12])
def test_depth_is_aligned_to_first_frame_scale_and_shift(pan):
    """With the pan, the last frames do not overlap the first."""
    panorama = make_paired_clips(1, size=(220, 64))[0][0]
    rows, columns = np.mgrid[:64, :220]
    expected = 0.45 + 0.3 * (rows / 31.5 - 1) + 0.15 * np.cos(columns * np.pi / 24)  # from 0 to 0.9
    windows = [np.s_[:, pan * index : pan * index + 96] for index in range(10)]
    raw_depths = (
        torch.tensor(expected[None, *window] * (1 + index / 3) - index / 5) for index, window in enumerate(windows)
    )
    depth, shot = ShotDepthEstimator(lambda _: next(raw_depths)), Shot(0, 0, panorama[windows[0]])
    for index, window in enumerate(windows):
        assert np.abs(depth(make_request(index, panorama[window], shot))[..., 0] - 255 * expected[window]).max() < 4


def test_pan_to_nearer_objects_does_not_renormalize_depth():
    panorama = make_paired_clips(1, size=(200, 64))[0][0]
    expected = np.minimum(np.mgrid[:64, :200][0] / 70 + (np.arange(200) > 40) * 0.3, 0.9)
    windows = [np.s_[:, 15 * index : 15 * index + 96] for index in range(7)]
    raw_depths = (torch.tensor(expected[None, *window]) for window in windows)
    depth, shot = ShotDepthEstimator(lambda _: next(raw_depths)), Shot(0, 0, panorama[windows[0]])
    last = [depth(make_request(index, panorama[window], shot)) for index, window in enumerate(windows)][-1]
    assert np.abs(last[..., 0] - 255 * expected[windows[-1]]).max() < 4


def make_depth_painter():
    return ShotDepthEstimator(lambda image: torch.tensor(image[None, ..., 0]))


def test_depth_anchors_are_restored_from_checkpoint():
    panorama = make_paired_clips(1, size=(160, 64))[0][0] // 2 + np.arange(160, dtype=np.uint8)[:, None] // 2
    clip = [panorama[:, left : left + 96] for left in range(0, 64, 5)]
    uninterrupted = list(propagate(clip, painter=make_depth_painter(), gop_size=2, records=True))
    frame, tensors = uninterrupted[8].checkpoint()  # the overlap with the first frame is too small by this index
    stored = unpack_checkpoint(pack_checkpoint({name: tensor.numpy() for name, tensor in tensors.items()}))
    resume = Checkpoint(frame, {name: torch.tensor(array) for name, array in stored.items()})
    resumed = propagate(clip, painter=make_depth_painter(), gop_size=2, resume=resume)
    assert np.array_equal([output.image for output in resumed], [output.image for output in uninterrupted[9:]])


def test_depth_state_does_not_leak_between_videos():
    clip, reused = make_paired_clips(3, size=(64, 48), pan=(4, 0))[0], make_depth_painter()
    list(propagate(clip // 2 + np.arange(64, dtype=np.uint8)[:, None], painter=reused))
    videos = [
        [output.image for output in propagate(clip, painter=painter)] for painter in (reused, make_depth_painter())
    ]
    assert np.array_equal(*videos)


def test_upsampled_crop_preserves_canny_edges():
    frame, edit = make_paired_clips(1, size=(160, 120))[0][0], np.zeros((120, 160), bool)
    edit[30:94, 50:114] = True
    crop = Crop.from_mask(edit, native_side=512, cell_size=8)
    condition = compute_canny_condition(make_request(0, frame, Shot(0, 0, frame)), crop, None)
    detected = crop.paste_view((255 * condition[0, 0]).byte().numpy(), np.zeros(edit.shape, np.uint8)) > 0
    edges = (cv2.Canny(frame, 100, 200) > 0) & edit
    assert edges.sum() > 50 and (cv2.dilate(detected.astype(np.uint8), None) > 0)[edges].mean() > 0.9


def make_named_controlnet(name):
    net = make_tiny_controlnet()
    net.register_to_config(_name_or_path=name)
    return net


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("lllyasviel/control_v11f1p_sd15_depth", "depth"),
        ("/home/canny/.cache/models--lllyasviel--sd-controlnet-depth/snapshots/0a1b", "depth"),
        ("C:\\models\\Depth\\controlnet\\", "depth"),
        ("lllyasviel/control_v11p_sd15s2_lineart_anime", "lineart_anime"),
        ("lllyasviel/control_v11p_sd15_openpose", "openpose"),
        ("/data/cached/finished", "canny"),
    ],
)
@pytest.mark.filterwarnings("ignore:Cannot infer the condition")
def test_condition_is_inferred_from_controlnet_name(name, condition):
    assert infer_conditions(make_named_controlnet(name)) == condition


def test_canny_fallback_applies_only_to_unrecognized_names():
    pipe = make_tiny_pipeline(controlnet=make_named_controlnet("me/depth-net"), conditions=None)
    with pytest.raises(ValueError, match="requires the components `depth_estimator`"):
        pipe.stream([FRAME], "ink")
    with pytest.warns(UserWarning, match='using "canny"'):
        make_tiny_pipeline(conditions=None)


def test_near_object_does_not_change_background_depth():
    background = np.broadcast_to(np.linspace(10, 100, 40).astype(np.uint8)[None, :, None], (20, 40, 3))
    with_objects = background.copy()
    with_objects[:5, :5], with_objects[:5, 5:10] = 150, 250
    depth = ShotDepthEstimator(lambda image: torch.tensor(image[None, ..., 0]))
    shot = Shot(0, 0, background)
    before, after = depth(make_request(0, background, shot)), depth(make_request(10, with_objects, shot))
    assert (
        np.abs(before.astype(int) - after)[5:].max() <= 1  # rounding error
        and before.min() == 0
        and 225 < before.max() < after[0, 0, 0] < after[0, 7, 0]
    )
    assert depth(make_request(20, with_objects, Shot(1, 20, with_objects)))[5:].max() < 100


def test_depth_condition_uses_transformers_model():
    backbone = Dinov2Config(
        hidden_size=8, num_hidden_layers=4, num_attention_heads=1, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
    )
    config = DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=8,
        neck_hidden_sizes=[4] * 4,
        fusion_hidden_size=8,
        initializer_range=0.3,
    )
    torch.manual_seed(1)
    model, processor = (
        DepthAnythingForDepthEstimation(config).eval(),
        DPTImageProcessor(size={"height": 56, "width": 56}),
    )
    model.head.conv3.weight.data.abs_()  # otherwise the final ReLU may zero the output
    condition = compute_condition(make_tiny_pipeline(depth_estimator=model, depth_processor=processor), "depth")
    assert condition.min() < 0.1 and condition.max() > 0.6


@pytest.mark.parametrize("name", ["hed", "lineart", "midas"])
def test_controlnet_aux_annotator_produces_condition(name, monkeypatch):
    """Uses the real detector classes and their resizing, with untrained networks."""
    import_controlnet_aux()
    aux = importlib.import_module("controlnet_aux")

    class MeanDepth(torch.nn.Module):
        def forward(self, image):
            assert image.shape[2] % 32 == image.shape[3] % 32 == 0 and image.min() < 0
            return image.mean(dim=1)

    detector_class, build_networks = {
        "hed": (aux.HEDdetector, lambda: [aux.hed.ControlNetHED_Apache2()]),
        "lineart": (aux.LineartDetector, lambda: [aux.lineart.Generator(3, 1, 3)] * 2),
        "midas": (aux.MidasDetector, lambda: [MeanDepth()]),
    }[name]
    monkeypatch.setattr(detector_class, "from_pretrained", lambda repository: detector_class(*build_networks()))
    assert compute_condition(make_tiny_pipeline(), name).std() > 0


def test_inpaint_condition_marks_masked_pixels():
    assert (compute_condition(make_tiny_pipeline(), "inpaint") == -1).all()
