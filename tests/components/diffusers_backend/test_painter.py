import types

import cv2
import numpy as np
import PIL.Image
import pytest
import torch
from diffusers import (
    Flux2KleinPipeline,
    StableDiffusionControlNetInpaintPipeline,
    StableDiffusionControlNetPipeline,
    StableDiffusionImg2ImgPipeline,
    StableDiffusionInpaintPipeline,
    StableDiffusionPipeline,
    StableDiffusionXLImg2ImgPipeline,
)

from benchmarks.paired_clips import make_paired_clips
from tests.components.flow.test_registration import apply_transform, make_misalignment, measure_max_shift, restyle_image
from tests.support.tiny import make_tiny_components, make_tiny_controlnet
from tests.support.tiny_diffusers_models import make_tiny_klein, make_tiny_sdxl
from videocontrolnet import DiffusersPainter, PaintingError, VideoControlNetPipeline, open_video, propagate

PAN_CLIP = make_paired_clips(7, size=(53, 37), pan=(3, 0))[0]  # not a multiple of any latent cell size


def make_pipeline(pipeline_class=StableDiffusionControlNetInpaintPipeline, **overrides):
    components = make_tiny_components() | overrides
    pipe = pipeline_class(
        **{
            name: components[name]
            for name in components
            if name != "controlnet" or "ControlNet" in pipeline_class.__name__
        }
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def translate_clip(pipe, prompt="ink", video=PAN_CLIP, engine_options=None, **options):
    painter = DiffusersPainter(pipe, prompt, **{"seed": 1, "num_inference_steps": 2, "overscan": 8} | options)
    return np.stack([frame.image for frame in propagate(video, painter=painter, gop_size=3, **engine_options or {})])


class FakePipeline:
    """Has the arguments of an inpainting pipeline, and applies `edit_image` to the image."""

    def __init__(self, edit_image=restyle_image):
        self.edit_image, self.calls = edit_image, []

    def __call__(self, prompt, image, mask_image, image_reference=None, strength=0.8, num_inference_steps=50):
        self.calls.append(types.SimpleNamespace(**locals()))
        return types.SimpleNamespace(images=[self.edit_image(np.array(image))])


class FakeEditPipeline(FakePipeline):
    """Classified as an editor by its class name."""


@pytest.mark.parametrize(
    "pipeline_class",
    [StableDiffusionControlNetInpaintPipeline, StableDiffusionInpaintPipeline, StableDiffusionImg2ImgPipeline],
)
def test_output_depends_on_prompt_and_seed(pipeline_class):
    pipe, options = (
        make_pipeline(pipeline_class),
        {"condition": "canny"} if "ControlNet" in pipeline_class.__name__ else {},
    )
    frames = translate_clip(pipe, video=PAN_CLIP[:4], **options)
    assert frames.shape == PAN_CLIP[:4].shape
    assert np.array_equal(translate_clip(pipe, video=PAN_CLIP[:4], **options), frames)
    assert not np.array_equal(translate_clip(pipe, video=PAN_CLIP[:1], seed=2, **options), frames[:1])
    assert not np.array_equal(translate_clip(pipe, "oil", PAN_CLIP[:1], **options), frames[:1])


def test_first_frame_matches_diffusers_pipeline():
    pipe, frame = make_pipeline(), np.ascontiguousarray(PAN_CLIP[0, :32, :48])
    images = [PIL.Image.fromarray(array) for array in (frame, np.full_like(frame, 255), cv2.Canny(frame, 100, 200))]
    options = {"num_inference_steps": 2, "guidance_scale": 3.0, "controlnet_conditioning_scale": 0.7}
    expected = pipe("ink", *images, generator=torch.manual_seed(1), **options).images[0]
    assert np.array_equal(
        translate_clip(pipe, video=frame[None], condition="canny", overscan=0, **options)[0], expected
    )


def test_multi_controlnet_applies_conditions_and_scales_in_order():
    pipe = make_pipeline(controlnet=[make_tiny_controlnet(), make_tiny_controlnet()])
    options = {"video": PAN_CLIP[:1], "controlnet_conditioning_scale": (1, 0)}
    first = translate_clip(pipe, condition="canny+inpaint", **options)
    assert np.array_equal(
        translate_clip(pipe, condition="canny", conditioning_frames=[None, PAN_CLIP[:1]], **options), first
    )
    assert not np.array_equal(translate_clip(pipe, condition=["source", "canny"], **options), first)


def test_long_prompt_is_not_truncated():
    pipe, prefix = StableDiffusionXLImg2ImgPipeline(**make_tiny_sdxl().components), "a b c d " * 25
    assert not np.array_equal(*(translate_clip(pipe, prefix + suffix, PAN_CLIP[:1]) for suffix in ("ink", "oil")))


def test_maskless_editor_receives_source_and_reference_images():
    images = []

    class SpyPipeline(Flux2KleinPipeline):
        def __call__(self, *args, **options):
            images.append(options["image"])
            return super().__call__(*args, **options, max_sequence_length=4)

    clip = make_paired_clips(4, size=(80, 64), pan=(3, 0))[0]
    frames = translate_clip(
        SpyPipeline(**make_tiny_klein().components, is_distilled=True), video=clip, native_area=80 * 64
    )
    assert np.array_equal(images[0], clip[0])
    assert np.array_equal(images[1], [clip[3], frames[0]])


def test_editor_receives_source_inside_mask_and_canvas_outside():
    pipe = FakeEditPipeline()
    frames = list(propagate(PAN_CLIP, painter=DiffusersPainter(pipe, "ink"), gop_size=3, repair=0, records=True))
    call, request = pipe.calls[1], frames[3].record.request
    assert call.strength == 1 and 0 < request.mask.mean() < 0.5
    assert np.array_equal(np.array(call.mask_image) == 255, request.mask)
    assert np.array_equal(call.image, np.where(request.mask[..., None], PAN_CLIP[3], request.canvas))


def record_references(prompt="ink", **engine_options):
    """Return {frame index: (prompt, reference image)} and the output frames."""
    pipe = FakeEditPipeline()
    frames = list(
        propagate(
            PAN_CLIP, painter=DiffusersPainter(pipe, prompt), gop_size=2, repair=0, records=True, **engine_options
        )
    )
    indices = [frame.index for frame in frames if frame.record and frame.record.request]
    return {index: (call.prompt, call.image_reference) for index, call in zip(indices, pipe.calls, strict=True)}, frames


def test_reference_is_first_generated_frame_after_resume():
    calls, frames = record_references()
    assert calls[0][1] is None
    assert all(np.array_equal(calls[index][1], frames[0].image) for index in (2, 4, 6))
    resumed, _ = record_references(resume=frames[4].checkpoint())
    assert list(resumed) == [6] and np.array_equal(resumed[6][1], frames[0].image)


def test_prompt_change_or_user_keyframe_replaces_reference():
    calls, frames = record_references({0: "ink", 4: "oil"})
    assert calls[4] == ("oil", None)
    assert calls[6][0] == "oil" and np.array_equal(calls[6][1], frames[4].image)
    calls, _ = record_references(keyframes={0: 255 - PAN_CLIP[0]})
    assert np.array_equal(calls[2][1], 255 - PAN_CLIP[0])


def test_editor_repair_costs_full_frame():
    clip = make_paired_clips(13, size=(96, 64), object_count=3, speed=9)[0]
    counts = []
    for pipe in (FakePipeline(np.array), FakeEditPipeline(np.array)):
        frames = propagate(clip, painter=DiffusersPainter(pipe, "ink"), gop_size=12, repair=0.15, records=True)
        counts.append(sum(len(frame.repairs) for frame in frames))
    assert counts[0] > counts[1] == 1


def test_shifted_and_rescaled_output_is_aligned():
    def misalign_image(image):
        return cv2.resize(
            apply_transform(restyle_image(image), make_misalignment(image.shape)),
            (320, 200),
            interpolation=cv2.INTER_CUBIC,
        )

    source = make_paired_clips(1, size=(200, 120))[0]
    assert (
        measure_max_shift(translate_clip(FakeEditPipeline(misalign_image), video=source)[0], restyle_image(source[0]))
        < 0.5
    )
    assert np.array_equal(translate_clip(FakeEditPipeline(), video=source)[0], restyle_image(source[0]))


def test_non_finite_or_blocked_output_raises_painting_error():
    with pytest.raises(PaintingError, match="NaN"):
        translate_clip(FakeEditPipeline(lambda image: image * np.nan))
    pipe = make_pipeline()
    pipe.run_safety_checker = lambda image, *_: (image, [True])
    with pytest.raises(PaintingError, match="safety checker blocked frame 0"):
        translate_clip(pipe, condition="canny")


@pytest.mark.parametrize(
    ("pipeline_class", "options", "message"),
    [
        (StableDiffusionPipeline, {}, "not an inpainting, image-to-image or editing"),
        (StableDiffusionControlNetPipeline, {}, "not an inpainting, image-to-image or editing"),
        (StableDiffusionInpaintPipeline, {"condition": "canny"}, "no ControlNet"),
        (StableDiffusionInpaintPipeline, {"steps": 4}, "does not accept `steps`"),
        (StableDiffusionInpaintPipeline, {"height": 512}, "`height` is set by the painter"),
        (StableDiffusionControlNetInpaintPipeline, {"condition": "canny+depth"}, "1 ControlNet"),
    ],
)
def test_unsupported_pipeline_or_option_raises_in_constructor(pipeline_class, options, message):
    with pytest.raises(ValueError, match=message):
        DiffusersPainter(make_pipeline(pipeline_class), "ink", **options)


def test_demo_model_produces_temporally_consistent_ink_sketch(shared):
    components = VideoControlNetPipeline.from_template("demo").components
    pipe = make_pipeline(**{name: components[name] for name in make_tiny_components() if name in components})
    video = open_video(shared / "clips" / "rabbit-static.mp4", end=0.13)
    clip = np.stack([cv2.resize(frame[167:551], (384, 205), interpolation=cv2.INTER_AREA) for frame in video])
    frames = translate_clip(
        pipe, "ink sketch", clip, condition="canny", guidance_scale=2.0, num_inference_steps=4, overscan=24
    )
    gray, edges = frames[0].mean(axis=2), cv2.Canny(clip[0], 100, 200)
    assert gray[edges > 0].mean() < gray[cv2.dilate(edges, np.ones((9, 9))) == 0].mean() - 50
    source_changes, changes = (
        np.abs(np.diff(images.astype(np.float32), axis=0)).mean(axis=3) for images in (clip, frames)
    )
    is_static = cv2.dilate(source_changes.max(axis=0), np.ones((9, 9))) < 12
    assert is_static.mean() > 0.3 and changes[:, is_static].mean() < source_changes[:, is_static].mean()
