"""`translate` with diffusers pipelines, against the mock Hub. Functions that are not tests run in a subprocess."""

import contextlib
import functools
import io
import json
import os
import re
import sys
import time
import types
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

from tests.support import tiny_diffusers_models as models
from tests.support.mock_hub import get_runner_with_diffusers_models
from tests.support.paths import CHECKOUT
from tests.support.system import CAN_FORK, disable_mps

WIDTH, HEIGHT = 80, 48
KILLED_EXIT_CODE = 137
TEMPLATE_REPOS = {"sdxl": {models.SDXL, models.SDXL_CANNY}, "flux-klein": {models.KLEIN}, "qwen-edit": {models.QWEN}}
COMMON_OPTIONS = ["--prompt", "snow", "--seed", 3, "--flow", "dis", "--gop-size", 2, "--size", f"{WIDTH}x{HEIGHT}"]
COMMON_OPTIONS += ["--dtype", "float32"]


@pytest.fixture(scope="module")
def runner():
    return get_runner_with_diffusers_models()


def patch_qwen_resolution():
    """The pipeline would upsample every image to 1024×1024."""
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_inpaint as qwen

    qwen.calculate_dimensions = lambda area, ratio: (96, 64, None)


def write_input_clip():
    """Write five frames of a pan, so that every P-frame has a strip to inpaint."""
    from benchmarks.paired_clips import make_paired_clips
    from videocontrolnet import write_video

    patch_qwen_resolution()
    clip = make_paired_clips(5, size=(WIDTH, HEIGHT), pan=(4, 0))[0]
    write_video("in", clip)
    return clip


def run_translate(*options, output="out", steps=2):
    """Return the output frames (None on failure) and the stderr lines, excluding progress bars."""
    from videocontrolnet import cli, open_video

    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        step_options = [] if steps is None else ["--steps", steps]
        status = cli.main(list(map(str, ["translate", "in", "-o", output, *COMMON_OPTIONS, *step_options, *options])))
    lines = [line for line in stderr.getvalue().splitlines() if line.strip() and not re.search(r"\||B/s", line)]
    return None if status else np.stack(list(open_video(output))), lines


def translate_and_exit_at(index, options, output):
    from videocontrolnet import DiffusersPainter

    def generate_or_exit(painter, request, original_call=DiffusersPainter.__call__):
        if any(item.index == index for item in request):
            while not list(Path(f"{output}.unfinished").rglob("checkpoints/*2-*")):  # a thread writes the previous GoP
                time.sleep(0.01)
            os._exit(KILLED_EXIT_CODE)  # a portable equivalent of SIGKILL
        return original_call(painter, request)

    disable_mps()
    patch_qwen_resolution()
    DiffusersPainter.__call__ = generate_or_exit
    run_translate(*options, output=output)


def run_until_killed(index, *options, output):
    """Return the exit code of a run that terminates when frame `index` is requested."""
    process = get_context("fork" if CAN_FORK else "spawn").Process(
        target=translate_and_exit_at, args=(index, options, output)
    )
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode


def generate_reference_frame(template, frame):
    """Generate the frame with diffusers only, using the settings from the model card."""
    import cv2
    import diffusers

    arguments = {"prompt": "snow", "strength": 1.0, "num_inference_steps": 2, "generator": torch.manual_seed(3)}
    if template == "sdxl":
        controlnet = diffusers.ControlNetModel.from_pretrained(models.SDXL_CANNY)
        pipe = diffusers.StableDiffusionXLControlNetInpaintPipeline.from_pretrained(models.SDXL, controlnet=controlnet)
        frame = np.pad(frame, [(24, 24), (24, 24), (0, 0)], "symmetric")  # the overscan
        edges = PIL.Image.fromarray(cv2.Canny(frame, 100, 200))
        arguments |= {"control_image": edges, "guidance_scale": 5.0, "controlnet_conditioning_scale": 0.5}
    elif template == "flux-klein":
        pipe = diffusers.Flux2KleinInpaintPipeline.from_pretrained(models.KLEIN)
        arguments |= {"guidance_scale": 1.0}
    else:
        pipe = diffusers.QwenImageEditInpaintPipeline.from_pretrained(models.QWEN)
        arguments |= {"true_cfg_scale": 4.0, "negative_prompt": " "}
    image = PIL.Image.fromarray(frame)
    arguments["generator"].manual_seed(3)
    generated = np.array(pipe(image=image, mask_image=PIL.Image.new("L", image.size, 255), **arguments).images[0])
    return (
        generated[24:-24, 24:-24]
        if template == "sdxl"
        else cv2.resize(generated, image.size, None, 0, 0, cv2.INTER_AREA)
    )


def save_lora(template):
    from peft import LoraConfig, get_peft_model_state_dict

    factories = {
        "sdxl": models.make_tiny_sdxl,
        "flux-klein": models.make_tiny_klein,
        "qwen-edit": models.make_tiny_qwen,
    }
    pipe = factories[template]()
    denoiser = "unet" if template == "sdxl" else "transformer"
    pipe.components[denoiser].add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    pipe.save_lora_weights("lora", **{f"{denoiser}_lora_layers": get_peft_model_state_dict(pipe.components[denoiser])})
    return "lora/pytorch_lora_weights.safetensors"


def check_template_workflows(template):
    clip, template_options = write_input_clip(), ("--template", template)
    baseline, lines = run_translate(*template_options, "--export-keyframes", "keys")
    assert baseline is not None, lines
    safety_warning = "This model has no safety checker, so its output is not filtered."
    assert [line.removeprefix("warning: ") for line in lines[:2]] == [safety_warning, "Running on the CPU."], lines
    assert all(line.startswith("Wrote") for line in lines[2:]), lines
    assert np.abs(baseline.astype(int) - clip).mean(axis=(1, 2, 3)).min() > 10
    assert np.abs(baseline[0].astype(int) - generate_reference_frame(template, clip[0])).max() <= 1
    assert np.array_equal(PIL.Image.open("keys/00002.png"), baseline[2])

    assert run_until_killed(4, *template_options, output="resumed") == KILLED_EXIT_CODE
    resumed, lines = run_translate(*template_options, output="resumed")
    assert "Resuming resumed: 3 of 5 frames are finished." in lines
    assert np.array_equal(resumed, baseline)

    PIL.Image.fromarray(np.pad(np.full((20, 30), 255, np.uint8), [(14, 14), (25, 25)])).save("mask.png")
    masked, _ = run_translate(*template_options, "--mask", "mask.png", output="masked")
    assert np.array_equal(masked[:, :, :23], clip[:, :, :23])
    assert np.abs(masked.astype(int) - clip)[:, 16:32, 27:53].mean(axis=(1, 2, 3)).min() > 10

    with_lora, lines = run_translate(
        *template_options, "--lora", save_lora(template), "--lora-scale", 4, "--preview", output="first"
    )
    assert not np.array_equal(with_lora[0], baseline[0])


@pytest.mark.parametrize("template", TEMPLATE_REPOS)
def test_template_supports_translation_resume_mask_and_lora(runner, template):
    runner.run(check_template_workflows, template)
    assert {repo for repo, _ in runner.hub.downloads} == TEMPLATE_REPOS[template]
    assert all(path.endswith((".safetensors", ".jinja")) for path in runner.hub.get_downloaded_weights())


def check_template_repair_cap():
    from videocontrolnet import DiffusersTranslator

    clip = np.repeat(write_input_clip()[:1], 4, axis=0)
    clip[1, 10:22, 10:22] = clip[2, 26:38, 50:62] = 255
    translator = DiffusersTranslator.from_template("qwen-edit", flow="dis")
    runs = (translator.stream(clip, "snow", num_inference_steps=1, records=True, repair=cap) for cap in (None, 1))
    assert [sum(len(frame.repairs) for frame in frames) for frames in runs] == [0, 2]


def test_template_repair_cap_applies_unless_overridden(runner):
    runner.run(check_template_repair_cap)


def check_unsupported_options():
    write_input_clip()
    PIL.Image.new("RGB", (8, 8)).save("reference.png")
    adapter = ["--ip-adapter", "hf://some/one/adapter.safetensors", "--reference-image", "reference.png"]
    cases = [
        (["flux-klein", "--negative-prompt", "blur", "--guidance-scale", 4], "--guidance-scale, --negative-prompt"),
        (["flux-klein", "--condition", "depth", "--control-scale", 1], "--condition, --control-scale"),
        (["qwen-edit", "--controlnet", models.SDXL_CANNY, "canny", "--vae", "a/b"], "--controlnet, --vae"),
        (["qwen-edit", *adapter], "--ip-adapter, --reference-image"),
        (["sdxl", "--compile"], "--compile"),
        (["sdxl", "--model", models.KLEIN], "Use `--template flux-klein`"),
        (["flux-klein", "--model", "stable-diffusion-v1-5/stable-diffusion-v1-5"], "cannot run"),
        (["depth", "--model", models.SDXL], "Use `--template sdxl`"),
    ]
    for options, expected_text in cases:
        frames, lines = run_translate("--template", *options)
        assert frames is None and len(lines) == 1 and expected_text in lines[0], lines


def test_unsupported_options_are_reported_before_downloading_weights(runner):
    runner.run(check_unsupported_options)
    assert not runner.hub.get_downloaded_weights()


def record_first_call(model, *options):
    """Return the class name, step count and guidance scale of the first diffusers pipeline call."""
    from videocontrolnet import DiffusersPainter

    calls = []

    def record_call(painter, arguments):
        calls.append((type(painter._pipe).__name__, arguments))
        return [np.array(arguments["image"])]

    DiffusersPainter._call_pipeline = record_call
    frames, lines = run_translate("--model", model, *options, "--preview", "--overwrite", steps=None)
    assert frames is not None, lines
    name, arguments = calls[0]
    return name, arguments["num_inference_steps"], arguments.get("guidance_scale", arguments.get("true_cfg_scale"))


def record_calls_by_model():
    from diffusers import QwenImageEditPlusPipeline

    write_input_clip()
    models.make_tiny_klein().save_pretrained("undistilled")
    index = Path("undistilled/model_index.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"is_distilled": False}))
    QwenImageEditPlusPipeline(**models.make_tiny_qwen().components).save_pretrained("edit-plus")
    return [record_first_call(model) for model in (models.SDXL, models.KLEIN, "undistilled", models.QWEN, "edit-plus")]


def test_model_selects_template_step_count_and_guidance_scale(runner):
    assert runner.run(record_calls_by_model) == [
        ("StableDiffusionXLControlNetInpaintPipeline", 50, 5.0),
        ("Flux2KleinInpaintPipeline", 4, 1.0),
        ("Flux2KleinInpaintPipeline", 50, 4.0),
        ("QwenImageEditInpaintPipeline", 50, 4.0),
        ("QwenImageEditPlusPipeline", 40, 4.0),
    ]


def check_sdxl_model_options():
    from safetensors.torch import save_file

    def generate_preview(*options):
        frames, lines = run_translate(*options, "--preview", "--overwrite")
        assert frames is not None and len(lines) == 3, lines
        return frames[0].astype(int)

    write_input_clip()
    Path("xl.safetensors").write_bytes(models.serialize_sdxl_single_file())
    save_file({"clip_l": torch.randn(2, 4), "clip_g": torch.randn(2, 12)}, "Snow.safetensors")
    baseline = generate_preview("--template", "sdxl")
    assert np.abs(generate_preview("--model", "xl.safetensors") - baseline).max() <= 1
    for options in (("--textual-inversion", "Snow.safetensors"), ("--controlnet", models.SDXL_CANNY, "source")):
        assert np.abs(generate_preview("--template", "sdxl", *options) - baseline).max() > 1


def test_sdxl_supports_single_file_textual_inversion_and_second_controlnet(runner):
    runner.run(check_sdxl_model_options)


def check_scheduler_settings():
    import safetensors.torch

    from videocontrolnet import DiffusersTranslator
    from videocontrolnet.components.hub.template_format import list_template_files

    def load_translator(**fields):
        Path("t.json").write_text(json.dumps(json.loads(list_template_files()["sdxl"].read_bytes()) | fields))
        return DiffusersTranslator.from_template("t.json", flow="dis")

    scheduler_flags = {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}
    safetensors.torch.save_file(
        safetensors.torch.load(models.serialize_sdxl_single_file()) | scheduler_flags, "v.safetensors"
    )
    config = load_translator(base="./v.safetensors").pipe.scheduler.config
    assert (config.prediction_type, config.rescale_betas_zero_snr) == ("v_prediction", True)
    translator = load_translator(scheduler={"class": "LCMScheduler", "timestep_spacing": "trailing"})
    config = translator.pipe.scheduler.config
    assert (type(translator.pipe.scheduler).__name__, config.timestep_spacing, config.beta_end) == (
        "LCMScheduler",
        "trailing",
        0.012,
    )
    with pytest.raises(ValueError, match='no setting "spacing"'):
        load_translator(scheduler={"spacing": "trailing"})
    translator.pipe.vae.register_to_config(latents_mean=[0.5] * 4)
    with pytest.raises(ValueError, match="Playground"):
        translator.stream(write_input_clip(), "snow")


def test_checkpoint_and_template_configure_scheduler(runner):
    runner.run(check_scheduler_settings)


def measure_offload_error(template):
    """The CPU substitutes for the GPU. Moving to "cpu:0" copies the weights, as offloading does."""
    from videocontrolnet.job import Job
    from videocontrolnet.jobs import models as job_models

    clip, images = write_input_clip()[:1], []
    job = Job("in", "out", template=template, prompt="snow", flow="dis", dtype="float32", no_safety_checker=True)
    for offload, has_vram in [(False, True), (True, True), (True, False)]:
        job_models._has_enough_vram = lambda *_, has_vram=has_vram: has_vram
        translator = job_models.load_pipeline(job, torch.device("cpu"))
        job_models._move_to_device(translator.pipe, torch.device("cpu:0"), offload=offload)
        options = {"num_inference_steps": 1, "seed": 0, "max_area": WIDTH * HEIGHT}
        images.append(next(translator.stream(clip, "snow", **options)).image.astype(int))
    return max(np.abs(image - images[0]).max() for image in images)


@pytest.mark.parametrize("template", TEMPLATE_REPOS)
def test_model_and_layer_offloading_preserve_output(runner, template):
    assert runner.run(measure_offload_error, template) <= 1


def run_notebook():
    """Run all cells except the first, which installs the package. tests/examples uses a real kernel."""
    from videocontrolnet import FlowFormer, open_video

    clip, downloads = write_input_clip(), []
    FlowFormer.from_checkpoint = functools.partial(FlowFormer.from_checkpoint, iterations=1)
    sys.modules["google.colab"] = types.SimpleNamespace(files=types.SimpleNamespace(download=downloads.append))
    form = {"TEMPLATE": "flux-klein", "CLIP": "in", "PROCESSING_SIZE": f"{WIDTH}x{HEIGHT}", "REPOSITORY": "me/klein"}
    form["SECONDS"], namespace = 2 / 24, {}
    cells = json.loads((CHECKOUT / "examples" / "colab.ipynb").read_bytes())["cells"]
    for source in ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"][1:]:
        for name, value in form.items():
            source = re.sub(rf"(?m)^{name} = .*", f"{name} = {value!r}", source)
        exec(source, namespace)
    return [np.abs(np.stack(list(open_video(name))).astype(int) - clip[:2]).mean() for name in downloads]


def test_notebook_runs_with_editing_model(runner):
    styled, edited = runner.run(run_notebook)
    assert styled > 2 * edited > 2
    assert "me/klein" not in runner.hub.repos
