import math
import string
import sys
import tracemalloc
from pathlib import Path
from urllib.error import URLError

import cv2
import numpy as np
import pytest
import torch
import torchvision

from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import learned_metrics
from videocontrolnet.evaluation import DEFAULT_METRICS, evaluate, frame_scores

SIZE = (96, 64)


@pytest.fixture(scope="module")
def paired_clips():
    return make_paired_clips(12, size=SIZE, pan=(2, 0))


def blur_image(image, sigma=1.0):
    return cv2.GaussianBlur(image, (0, 0), sigma)


def test_identical_output_has_source_metrics(paired_clips):
    scores = evaluate(paired_clips[0], iter(paired_clips[0]))
    assert tuple(scores) == DEFAULT_METRICS
    assert scores["flow_error"] == 0
    for name in ("warp_error", "sharpness", "sharpness_pulse"):
        assert scores[name] == pytest.approx(scores[f"source_{name}"])


def test_flow_error_is_motion_difference_in_pixels(paired_clips):
    source, target = paired_clips
    assert evaluate(source, target)["flow_error"] < 0.1
    assert evaluate(source, [target[0]] * 12)["flow_error"] == pytest.approx(2, abs=0.1)
    assert evaluate(source, target[::-1])["flow_error"] == pytest.approx(4, abs=0.2)


def test_warp_error_measures_flicker_and_ignores_motion(paired_clips):
    source, target = paired_clips
    consistent = target // 2
    flickering = consistent + np.uint8([0, 20] * 6)[:, None, None, None]
    assert evaluate(source, consistent)["warp_error"] < 1e-5
    assert evaluate(source, flickering)["warp_error"] == pytest.approx((20 / 255) ** 2, rel=0.02)
    assert evaluate(source, [consistent[0]] * 12)["warp_error"] > 5e-4


def test_warp_error_excludes_disoccluded_pixels():
    source, target = make_paired_clips(2, size=(160, 96), pan=(0, 0))
    for video in (source, target):
        patch = 255 - video[0, 20:76, 100:150]
        video[0, 20:76, 30:80], video[1, 20:76, 38:88] = patch, patch
    corrupted = target.copy()
    corrupted[1, 26:70, 31:37] = 255
    unmasked_error = np.square((corrupted[1] - target[1]) / 255).mean()
    assert evaluate(source, corrupted)["warp_error"] - evaluate(source, target)["warp_error"] < 0.25 * unmasked_error


def test_blur_lowers_sharpness_and_sharp_keyframes_raise_sharpness_pulse(paired_clips):
    source, target = paired_clips
    blurred = [blur_image(image) for image in target]
    periodic = [target[index] if index % 4 == 0 else blurred[index] for index in range(12)]
    sharp_scores, blurred_scores, periodic_scores = (evaluate(source, output) for output in (target, blurred, periodic))
    assert blurred_scores["sharpness"] < 0.5 * sharp_scores["sharpness"]
    assert max(sharp_scores["sharpness_pulse"], blurred_scores["sharpness_pulse"]) < 0.05
    assert periodic_scores["sharpness_pulse"] > 0.3
    sharpest = sorted(frame_scores(source, periodic), key=lambda score: -score.sharpness)[:3]
    assert {score.frame for score in sharpest} == {0, 4, 8}


def test_frames_are_not_compared_across_cuts(paired_clips):
    other = [blur_image(image, 2) for image in make_paired_clips(4, size=SIZE, seed=1)[0]]
    video = [*paired_clips[0][:4], *other]
    scores = list(frame_scores(video, video))
    assert [score.shot for score in scores] == [0] * 4 + [1] * 4
    assert [score.frame for score in scores if math.isnan(score.warp_error)] == [0, 4]
    summary = evaluate(video, video)
    assert summary["warp_error"] < 1e-4
    assert summary["sharpness_pulse"] < 0.05


def test_single_blank_frame_has_nan_errors_and_zero_sharpness_pulse():
    scores = evaluate(*np.zeros((2, 1, 8, 8, 3), np.uint8))
    assert [name for name in scores if math.isnan(scores[name])] == ["flow_error", "warp_error", "source_warp_error"]
    assert scores["sharpness_pulse"] == 0


def test_output_is_resized_to_source_resolution(paired_clips):
    doubled = paired_clips[1].repeat(2, axis=1).repeat(2, axis=2)
    assert evaluate(paired_clips[0][:3], doubled[:3]) == evaluate(paired_clips[0][:3], paired_clips[1][:3])


def test_peak_memory_is_independent_of_frame_count(paired_clips):
    def measure_peak_memory(frame_count):
        tracemalloc.start()
        evaluate(*((paired_clips[0][0].copy() for _ in range(frame_count)) for _ in range(2)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(50) - measure_peak_memory(10) < 10 * paired_clips[0][0].nbytes


def test_invalid_input_raises_value_error(paired_clips):
    video = paired_clips[0][:3]
    for source, output, options, message in [
        (video, video[:2], {}, "source has 3 frames but the output has 2"),
        (iter(video), video[:2], {}, "output has 2 frames but the source has more"),
        (video[:2], iter(video), {}, "source has 2 frames but the output has more"),
        ([], [], {}, "no frames"),
        (video, video[:, :, :64], {}, "same aspect ratio"),
        (video, "out.mp4", {}, "not a path"),
        (video, video, {"metrics": ["psnr"]}, "Unknown metric 'psnr'.*lpips"),
        (video, video, {"metrics": ["clipsim"]}, "prompt"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate(source, output, **options)


# The learned metrics use their real libraries, with random weights written to the download cache.


@pytest.fixture
def weights_writer(tmp_path, monkeypatch):
    """Return a function that caches weights for a URL. Any download fails."""
    pytest.importorskip("torchmetrics", reason="needs the extra `metrics`")

    def fail_download(*_, **__):
        raise URLError("no network")

    def save_weights(url, weights):
        torch.save(weights, tmp_path / "checkpoints" / Path(url).name)

    (tmp_path / "checkpoints").mkdir()
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)
    torch.manual_seed(0)
    return save_weights


def make_random_weights(network):
    """Use Kaiming initialization so that the input affects the last layer. AlexNet's unused head is stored as zeros."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
            torch.nn.init.kaiming_normal_(layer.weight)
    return {name: w if w.numel() < 4e6 else torch.zeros(1).expand_as(w) for name, w in network.state_dict().items()}


def test_lpips_increases_with_image_difference(paired_clips, weights_writer):
    weights_writer(torchvision.models.AlexNet_Weights.DEFAULT.url, make_random_weights(torchvision.models.alexnet()))
    source, target = paired_clips[0][:2], paired_clips[1][:2]
    outputs = source, [blur_image(image) for image in source], target
    same, blurred, other = (evaluate(source, output, metrics=["lpips"])["lpips"] for output in outputs)
    assert 0 == same < blurred < other
    with pytest.raises(ValueError, match="at least 32 pixels"):
        evaluate(source[:, :16], source[:, :16], metrics="lpips")


def test_fid_ignores_frame_order_and_inception_score_increases_with_variety(paired_clips, weights_writer, monkeypatch):
    from torch_fidelity import feature_extractor_inceptionv3 as inception

    with monkeypatch.context() as patch:
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
        network = inception.FeatureExtractorInceptionV3("random", ["64"])
    weights_writer(inception.URL_INCEPTION_V3, make_random_weights(network))
    monkeypatch.setattr(learned_metrics, "INCEPTION_FEATURES", 64)  # the square root of a 2048×2048 matrix is slow
    source = np.stack([paired_clips[0][0], paired_clips[0][0] // 4])
    varied, identical = (evaluate(source, output, metrics=["fid", "IS"]) for output in (source[::-1], source[[0, 0]]))
    assert abs(varied["fid"]) < 0.01 * identical["fid"]
    assert identical["is"] == pytest.approx(1)
    assert 1.001 < varied["is"] <= 2


def test_fvd_depends_on_frame_order(paired_clips, weights_writer, monkeypatch):
    weights = torchvision.models.video.S3D_Weights.KINETICS400_V1
    weights_writer(weights.url, make_random_weights(torchvision.models.video.s3d()))
    monkeypatch.setattr(learned_metrics, "FVD_STRIDE", 1)
    metric, calls = learned_metrics.load_metric("fvd", "", "cpu"), []
    metric.metric.inception.register_forward_hook(lambda _, clip, logits: calls.append((clip[0], logits)))
    # The full network takes seconds per clip.
    metric.metric.inception.features = torch.nn.Sequential(
        torch.nn.AvgPool3d((1, 32, 32)), torch.nn.Conv3d(3, 1024, 3, padding=1)
    )
    gray_frames = torch.linspace(0, 1, 17).view(-1, 1, 1, 1, 1).expand(-1, 1, 3, 8, 8)
    with torch.no_grad():
        for source, output in zip(gray_frames, gray_frames.flip(0), strict=True):
            with pytest.raises(ValueError, match="at least 17 frames"):
                metric.compute()
            metric.update(source, output)
    assert [clip.shape for clip, _ in calls] == [(1, 3, 16, 224, 224)] * 4
    assert [clip[0, 0, :, 0, 0].diff().sign().unique().item() for clip, _ in calls] == [1, -1, 1, -1]
    first, second = (torch.cat([logits for _, logits in calls[side::2]]).double() for side in (0, 1))
    # There are two clips per video, so the covariance is the outer product of one vector.
    a, b = ((side[0] - side[1]) / math.sqrt(2) for side in (first, second))
    expected = (first.mean(0) - second.mean(0)).square().sum() + a @ a + b @ b - 2 * (a @ b).abs()
    assert metric.compute() == pytest.approx(float(expected), rel=0.01)


def test_clipsim_is_mean_cosine_similarity_of_prompt_and_output(paired_clips, tmp_path, monkeypatch):
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer

    torch.manual_seed(0)
    letters = [letter + suffix for letter in string.ascii_lowercase for suffix in ("", "</w>")]
    vocabulary = ["<|startoftext|>", "<|endoftext|>", *letters]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    text = sizes | {"vocab_size": len(vocabulary), "bos_token_id": 0, "eos_token_id": 1}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=sizes, projection_dim=8)).eval()
    tokenizer = CLIPTokenizer({token: index for index, token in enumerate(vocabulary)}, [])
    processor = CLIPProcessor(CLIPImageProcessor(), tokenizer)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    monkeypatch.setattr(learned_metrics, "CLIP_MODEL", str(tmp_path))

    source, target = paired_clips[0][:3], paired_clips[1][:3]
    with torch.no_grad():
        logits = model(**processor(text="ink", images=list(target), return_tensors="pt")).logits_per_text
        expected = float(logits.mean() / model.logit_scale.exp())
    assert evaluate(source, target, prompt="ink", metrics=["clipsim"])["clipsim"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="at most 77"):
        evaluate(source, target, prompt="ink " * 30, metrics=["clipsim"])


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("lpips", "alexnet-owt"),
        ("fid", "inception-2015"),
        ("is", "inception-2015"),
        ("fvd", "s3d"),
        ("clipsim", "clip"),
    ],
)
def test_download_error_names_metric_and_weights(paired_clips, weights_writer, tmp_path, monkeypatch, name, weights):
    monkeypatch.setattr(learned_metrics, "CLIP_MODEL", str(tmp_path))
    with pytest.raises(OSError, match=f"Could not load the weights of .*{weights}.* for the metric {name}:"):
        evaluate(*paired_clips, prompt="ink", metrics=[name])


def test_import_error_names_metrics_extra(paired_clips, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics.image.lpip", None)
    with pytest.raises(ImportError, match=r"\.\[metrics\]"):
        evaluate(*paired_clips, metrics=["lpips"])
