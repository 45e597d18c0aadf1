"""The pipeline's interface, error handling and generation options."""

import inspect
import re
from dataclasses import fields

import cv2
import numpy as np
import PIL.Image
import pytest
import torch
from diffusers import UNet2DConditionModel
from diffusers.callbacks import SDCFGCutoffCallback
from transformers import CLIPImageProcessor

from benchmarks.paired_clips import make_paired_clips
from tests.support.flowformer_weights import write_checkpoint
from tests.support.tiny import (
    DENOISER_CONFIG,
    TEXT_EMBEDDING_SIZE,
    make_tiny_ip_adapter_pipeline,
    make_tiny_pipeline,
    reduce_overscan,
    save_lora,
)
from videocontrolnet import DisFlow, FlowFormer, PaintingError, RaftFlow, VideoControlNetPipeline
from videocontrolnet.components.diffusion.options import GenerationOptions
from videocontrolnet.components.engine.config import PropagationConfig

CLIP = make_paired_clips(12, size=(48, 32), pan=(-1.5, 0))[0]
CALL_PARAMETERS = dict(list(inspect.signature(VideoControlNetPipeline.__call__).parameters.items())[1:])


@pytest.fixture
def pipe(monkeypatch):
    reduce_overscan(monkeypatch)
    return make_tiny_pipeline()


def translate_clip(pipe, video=CLIP[:1], prompt="ink", seed=0, **options):
    options = {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(seed), **options}
    return pipe(video, prompt, output_type="np", **options).frames[0]


def is_different(first, second):
    return np.abs(first - second).max() > 2 / 255


def record_inputs(module):
    inputs = []
    module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    return inputs


@pytest.mark.parametrize(("length", "height", "width"), [(1, 32, 48), (2, 19, 33), (11, 31, 17), (12, 5, 7)])
def test_output_shape_matches_any_input_length_and_size(pipe, length, height, width):
    output = pipe(CLIP[:length, :height, :width], "ink", num_inference_steps=1, output_type="np", preset="paper")
    assert output.frames.shape == (1, length, height, width, 3) and len(output.frame_types) == length


def test_all_output_types_match_stream(pipe):
    def call_method(method, **options):
        return method(CLIP[:3], "ink", num_inference_steps=1, generator=torch.manual_seed(0), **options)

    streamed = np.stack([frame.image for frame in call_method(pipe.stream)])
    frames, frame_types = call_method(pipe, return_dict=False)
    assert frame_types == "IBP" and isinstance(frames[0][0], PIL.Image.Image) and np.array_equal(frames[0], streamed)
    np.testing.assert_allclose(call_method(pipe, output_type="np").frames[0], streamed / 255, atol=1e-6)
    np.testing.assert_allclose(
        call_method(pipe, output_type="pt").frames[0].permute(0, 2, 3, 1), streamed / 255, atol=1e-6
    )


def test_call_signature_matches_option_dataclasses():
    defaults = {name: parameter.default for name, parameter in CALL_PARAMETERS.items()}
    options = {field.name: field.default for cls in (GenerationOptions, PropagationConfig) for field in fields(cls)}
    del options["painter"]
    assert defaults == options | {"video": inspect.Parameter.empty, "prompt": None, "return_dict": True}
    assert re.findall(r"(?m)^ {4}(\w+): ", inspect.getdoc(VideoControlNetPipeline.__call__)) == list(defaults)


def test_call_forwards_every_argument_to_stream(pipe):
    arguments, received = {name: object() for name in CALL_PARAMETERS.keys() - {"return_dict"}}, {}
    pipe.stream = lambda **options: received.update(options) or []
    pipe(**arguments)
    assert received == arguments


@pytest.mark.parametrize("name", ["steps", "painter", "return_dict"])
def test_stream_rejects_unknown_keyword(pipe, name):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
        pipe.stream(CLIP, "ink", **{name: None})


def test_seed_determines_output_and_generator_advances(pipe):
    assert np.array_equal(translate_clip(pipe, CLIP[:4]), translate_clip(pipe, CLIP[:4]))
    assert is_different(translate_clip(pipe), translate_clip(pipe, seed=1))
    generator = torch.Generator()
    assert is_different(translate_clip(pipe, generator=generator), translate_clip(pipe, generator=generator))
    assert is_different(translate_clip(pipe, generator=None), translate_clip(pipe, generator=None))


def test_static_frames_skip_diffusion(pipe):
    unet_inputs = record_inputs(pipe.unet)
    frames = translate_clip(pipe, [CLIP[0]] * 21, gop_size=10)
    assert len(unet_inputs) == 2 and (frames == frames[0]).all()


def test_unmasked_pixels_bypass_vae(pipe):
    first, *_, last = translate_clip(pipe, make_paired_clips(5, size=(64, 32), pan=(-2, 0))[0], gop_size=4)
    assert np.abs(last[:, 2:44] - first[:, 10:52]).mean() < 2 / 255


def test_stream_generates_lazily(pipe):
    unet_inputs = record_inputs(pipe.unet)
    stream = pipe.stream(CLIP, "ink", num_inference_steps=2, gop_size=4)
    assert not unet_inputs and next(stream).kind == "I" and len(unet_inputs) == 2 and torch.is_grad_enabled()


@pytest.mark.parametrize("estimator", ["dis", "raft", "flowformer"])
def test_pipeline_uses_flow_estimator(estimator, tmp_path):
    if estimator == "flowformer":
        write_checkpoint(tmp_path / "flow.pth")
        flow = FlowFormer.from_checkpoint(tmp_path / "flow.pth", iterations=2)
    else:
        flow = RaftFlow(iterations=2).eval() if estimator == "raft" else DisFlow()
    flows, estimate_both_ways = [], flow.estimate_both_ways
    flow.estimate_both_ways = lambda *pair: flows.append(estimate_both_ways(*pair)) or flows[-1]
    frames = translate_clip(make_tiny_pipeline(flow=flow), CLIP[:3], gop_size=2)
    assert flows and all(forward.isfinite().all() and backward.isfinite().all() for forward, backward in flows)
    # A NaN would be cast to a constant uint8 value, so check that every frame has contrast and is stylized.
    assert frames.std(axis=(1, 2)).min() > 0.02 and np.abs(frames - CLIP[:3] / 255).mean(axis=(1, 2, 3)).min() > 0.05


@pytest.mark.parametrize(
    ("size", "expected"),
    [({"height": 16, "width": 24}, (16, 24)), ({"width": 72}, (48, 72)), ({"height": 40, "width": 40}, (40, 40))],
)
def test_height_and_width_resize_output_and_mask(pipe, size, expected):
    mask = np.zeros(CLIP.shape[1:3], bool)
    mask[:, :12] = True
    frames = translate_clip(pipe, CLIP[:2], mask=mask, **size)
    assert frames.shape[-3:-1] == expected
    change = np.abs(frames.reshape(-1, *expected, 3)[0] - cv2.resize(CLIP[0], expected[::-1]) / 255).mean(axis=(0, 2))
    assert change[: expected[1] // 6].mean() > 3 * change[expected[1] // 2 :].mean()


def test_bfloat16_matches_float32(pipe):
    noise = torch.randn(1, 4, 8, 12)
    expected = translate_clip(pipe, CLIP[:5], latents=noise)
    assert np.abs(expected - translate_clip(pipe.to(torch.bfloat16), CLIP[:5], latents=noise)).mean() < 0.03


class TestGenerationFailures:
    def inject_failures(self, pipe, failure, failure_count):
        remaining = iter(range(failure_count))
        if failure == "nan":
            pipe.vae.decoder.register_forward_hook(
                lambda *call: None if next(remaining, None) is None else call[2] * torch.nan
            )
        else:
            pipe.feature_extractor = CLIPImageProcessor()
            pipe.safety_checker = lambda images, clip_input: (
                (images, [False]) if next(remaining, None) is None else (images.zero_(), [True])
            )

    @pytest.mark.parametrize("failure", ["nan", "blocked"])
    def test_failed_attempt_is_retried_with_new_noise(self, pipe, failure):
        first_attempt = translate_clip(pipe)[0]
        self.inject_failures(pipe, failure, failure_count=2)
        frames = translate_clip(pipe, CLIP[:4])
        assert frames.std(axis=(1, 2, 3)).min() > 0.02 and is_different(frames[0], first_attempt)

    @pytest.mark.parametrize(
        ("failure", "message"), [("nan", "frame 0 in 3 attempts.*float32"), ("blocked", "prompt or the seed")]
    )
    def test_three_failed_attempts_raise_painting_error(self, pipe, failure, message):
        self.inject_failures(pipe, failure, failure_count=3)
        with pytest.raises(PaintingError, match=message):
            translate_clip(pipe)


class TestCallbacks:
    def test_diffusers_callback_restarts_on_every_keyframe(self, pipe):
        unet_inputs = record_inputs(pipe.unet)
        translate_clip(
            pipe, CLIP[:5], gop_size=4, num_inference_steps=3, callback_on_step_end=SDCFGCutoffCallback(None, 0)
        )
        assert [len(batch) for batch in unet_inputs] == [2, 1, 1, 2, 1, 1]

    def test_interrupt_discards_incomplete_frame(self, pipe):
        steps = []

        def interrupt_third_step(pipe, step, timestep, tensors):
            steps.append(step)
            pipe._interrupt = len(steps) == 3
            return tensors

        assert len(translate_clip(pipe, CLIP, gop_size=4, callback_on_step_end=interrupt_third_step)) == 1
        assert len(translate_clip(pipe, CLIP[:2])) == 2


class TestGenerationOptions:
    @pytest.mark.parametrize(
        "options",
        [
            {"prompt": "neon"},
            {"negative_prompt": "neon"},
            {"guidance_scale": 2.0},
            {"num_inference_steps": 3},
            {"strength": 0.5},
            {"eta": 1.0},
            {"latents": torch.ones(1, 4, 8, 12)},
            {"controlnet_conditioning_scale": 0},
            {"control_guidance_start": 0.5},
            {"control_guidance_end": 0.4},
            {"conditions": "source"},
            {"conditions": lambda frame: frame.convert("L").resize((64, 64))},
            {"conditioning_frames": CLIP[5:6]},
        ],
        ids=lambda options: next(iter(options)),
    )
    def test_option_changes_output(self, pipe, options):
        assert is_different(translate_clip(pipe), translate_clip(pipe, **options))

    def test_prompt_embeds_match_prompt_text(self, pipe):
        text, negative = pipe.encode_prompt("ink", "cpu", 1, True, "red")
        from_embeddings = translate_clip(pipe, prompt=None, prompt_embeds=text, negative_prompt_embeds=negative)
        assert np.array_equal(from_embeddings, translate_clip(pipe, negative_prompt="red"))

    def test_conditioning_frames_are_selected_by_index(self, pipe):
        conditions = record_inputs(pipe.controlnet.controlnet_cond_embedding)
        levels = (np.full_like(CLIP[0], 10 * index) for index in range(9))
        translate_clip(pipe, CLIP[:9], gop_size=4, num_inference_steps=1, conditioning_frames=levels)
        assert [round(255 * float(condition.mean())) for condition in conditions] == [0, 40, 80]

    @pytest.mark.parametrize("filler", ["the red car " * 30, "x" * 200], ids=["words", "unbroken"])
    def test_long_prompt_is_not_truncated(self, pipe, filler):
        assert not np.array_equal(
            translate_clip(pipe, prompt=f"{filler} ink"), translate_clip(pipe, prompt=f"{filler} neon")
        )

    def test_prompt_change_cross_fades_static_shot(self, pipe):
        frames = translate_clip(pipe, [CLIP[0]] * 24, {0: "ink", 20: "neon"})
        ink, neon = translate_clip(pipe)[0], translate_clip(pipe, prompt="neon")[0]
        assert (frames[:9] == ink).all() and (frames[20:] == neon).all()
        progress = ((frames[8:21] - ink) * (neon - ink)).sum(axis=(1, 2, 3)) / np.square(neon - ink).sum()
        np.testing.assert_allclose(progress, np.linspace(0, 1, 13), atol=0.05)

    def test_shot_prompts_apply_per_shot(self, pipe):
        second_shot = make_paired_clips(1, size=(48, 32), seed=9)[0][0]
        frames = translate_clip(pipe, [CLIP[0]] * 4 + [second_shot] * 4, None, shot_prompts=["ink", "neon"])
        assert np.array_equal(frames[[0, 4]], [translate_clip(pipe)[0], translate_clip(pipe, [second_shot], "neon")[0]])

    def test_lora_changes_output_unless_scale_is_zero(self, pipe, tmp_path):
        baseline = translate_clip(pipe)
        save_lora(tmp_path)
        pipe.load_lora_weights(tmp_path)
        assert is_different(baseline, translate_clip(pipe))
        assert not is_different(baseline, translate_clip(pipe, cross_attention_kwargs={"scale": 0.0}))

    def test_textual_inversion_changes_output(self, pipe):
        baseline = translate_clip(pipe, prompt="<token>")
        pipe.load_textual_inversion({"<token>": torch.randn(2, TEXT_EMBEDDING_SIZE)})
        assert is_different(baseline, translate_clip(pipe, prompt="<token>"))

    def test_ip_adapter_image_changes_output_and_is_required(self):
        pipe = make_tiny_ip_adapter_pipeline()
        red, blue = (PIL.Image.new("RGB", (32, 32), color) for color in ("red", "blue"))
        assert is_different(translate_clip(pipe, ip_adapter_image=red), translate_clip(pipe, ip_adapter_image=blue))
        with pytest.raises(ValueError, match="ip_adapter_image"):
            translate_clip(pipe)


def test_small_mask_is_generated_in_upsampled_crop(pipe):
    pipe.unet.register_to_config(sample_size=32)  # 128 pixels
    unet_inputs = record_inputs(pipe.unet)
    frame, mask = make_paired_clips(1, size=(400, 200))[0], np.zeros((200, 400), bool)
    mask[90:110, 300:320] = True
    changed = (np.abs(translate_clip(pipe, frame, mask=mask) - frame / 255) > 1e-3).any(axis=(0, 3))
    assert unet_inputs[0].shape[-2:] == (32, 32) and changed[mask].mean() > 0.99 and changed.sum() <= 22 * 22


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": None}, "exactly one"),
        ({"prompt": ["ink", "neon"]}, "cannot be a batch"),
        ({"prompt": {5: "ink"}}, "start at 0"),
        ({"output_type": "latent"}, "B-frames have no latents"),
        ({"strength": 0}, r"must be in \(0, 1\]"),
        ({"strength": 0.1, "num_inference_steps": 4}, "no step"),
        ({"conditions": "pose"}, "Unknown condition 'pose'"),
        ({"conditions": "depth"}, "depth_estimator"),
        ({"controlnet_conditioning_scale": [1, 1]}, "2 entries"),
        ({"conditioning_frames": CLIP[:5]}, "12 frames but there are 5"),
    ],
)
def test_invalid_argument_raises_before_iteration(pipe, options, message):
    with pytest.raises(ValueError, match=message):
        pipe.stream(CLIP, **{"prompt": "ink", **options})


def test_sdxl_unet_error_names_sdxl_template():
    sdxl_config = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 32,
    }
    with pytest.raises(ValueError, match="--template sdxl"):
        make_tiny_pipeline(
            unet=UNet2DConditionModel(**DENOISER_CONFIG, up_block_types=("UpBlock2D",) * 2, **sdxl_config)
        )


@pytest.mark.parametrize(
    ("loads_in_inference_mode", "runs_in_inference_mode"), [(False, True), (True, True), (True, False)]
)
def test_weight_alignment_does_not_change_latents(loads_in_inference_mode, runs_in_inference_mode):
    def get_final_latents():
        steps = []
        translate_clip(
            pipe, guidance_scale=1, callback_on_step_end=lambda *step: steps.append(step[-1]["latents"]) or {}
        )
        return steps[-1]

    with torch.inference_mode(loads_in_inference_mode):
        pipe = make_tiny_pipeline()
        expected = get_final_latents()
        for weight in pipe.unet.parameters():
            weight.data = torch.cat([torch.zeros(1), weight.detach().flatten()])[1:].view_as(weight)
    with torch.inference_mode(runs_in_inference_mode):
        assert torch.equal(get_final_latents(), expected)
    assert {weight.is_inference() for weight in pipe.unet.parameters()} == {loads_in_inference_mode}


def test_full_frame_latents_support_letterboxed_video(pipe):
    video = make_paired_clips(1, size=(96, 64))[0]
    video[:, :, :30] = video[:, :, -30:] = 0
    (frame,) = pipe.stream(video, "ink", num_inference_steps=1, latents=torch.zeros(1, 4, 16, 24))
    assert not frame.image[:, :30].any() and frame.image[:, 32:64].any()
