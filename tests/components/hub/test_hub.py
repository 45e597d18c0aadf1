"""Hub round trips and every loading path. Functions that are not tests run in an isolated process."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import tiny_hub_models as models
from tests.support.mock_hub import get_process_runner
from tests.support.paths import CHECKOUT
from tests.support.tiny_hub_models import translate_tiny_clip

PIPELINE_FILE = str(CHECKOUT / "pipeline_videocontrolnet.py")
FULL_REPO = "me/full"  # FlowFormer, two ControlNets, a depth model and non-default settings
MINIMAL_REPO = "me/minimal"  # the canny template with DIS


def load_template(template="canny", flow="dis", **options):
    from videocontrolnet import VideoControlNetPipeline

    return VideoControlNetPipeline.from_template(template, flow=flow, **options)


def load_remote_code(source, **options):
    from diffusers import DiffusionPipeline

    return DiffusionPipeline.from_pretrained(source, trust_remote_code=True, **options)


def load_package_class(source, **options):
    from videocontrolnet import VideoControlNetPipeline

    pipe = VideoControlNetPipeline.from_pretrained(source, **options)
    assert type(pipe) is VideoControlNetPipeline
    return pipe


def take_snapshot(pipe):
    """Return the outputs and settings that a round trip must preserve."""
    return {
        "frames": translate_tiny_clip(pipe).tolist(),
        "classes": {name: type(component).__name__ for name, component in pipe.components.items()},
        "settings": [pipe.parameters, pipe.masker.config.alpha, pipe.fusion.config.beta],
    }


def push_pipelines():
    from videocontrolnet import FlowFormer, FrameFusion, RepaintMasker

    settings = {"masker": RepaintMasker(alpha=3.0), "fusion": FrameFusion(beta=2.0), "default_guidance_scale": 4.0}
    full_pipe, minimal_pipe = (
        load_template("canny-depth", FlowFormer.from_checkpoint(iterations=1), **settings),
        load_template(),
    )
    full_pipe.push_to_hub(FULL_REPO)
    minimal_pipe.save_pretrained(Path("minimal"), push_to_hub=True, repo_id=MINIMAL_REPO)
    return {FULL_REPO: take_snapshot(full_pipe), MINIMAL_REPO: take_snapshot(minimal_pipe)}


@pytest.fixture(scope="module")
def runner():
    return get_process_runner()


@pytest.fixture(scope="module")
def snapshots(runner):
    return runner.run(push_pipelines)


def load_and_snapshot(loader, *args, **options):
    """Fail if diffusers logs a missing, ignored or mistyped component."""
    log_messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: log_messages.append(record.getMessage())
    logging.getLogger("diffusers").addHandler(handler)
    result = take_snapshot(loader(*args, **options))
    assert not [text for text in log_messages if "expected" in text.lower()]
    return result


def test_pushed_pipeline_round_trips_without_package(runner, snapshots):
    pulled = runner.run(load_and_snapshot, load_remote_code, FULL_REPO, has_package=False, spawn=True)
    assert pulled == snapshots[FULL_REPO]
    assert pulled["frames"] != snapshots[MINIMAL_REPO]["frames"]
    expected_classes = {"FlowFormer", "MultiControlNetModel", "DepthAnythingForDepthEstimation", "DDIMScheduler"}
    assert expected_classes < set(pulled["classes"].values())
    assert {repo for repo, _ in runner.hub.downloads} == {FULL_REPO}


def test_custom_pipeline_name_loads_pushed_repository(runner, snapshots):
    assert (
        runner.run(
            load_and_snapshot, load_remote_code, MINIMAL_REPO, custom_pipeline="videocontrolnet", has_package=False
        )
        == snapshots[MINIMAL_REPO]
    )


def test_package_class_does_not_execute_saved_code(runner, snapshots, monkeypatch):
    files = runner.hub.repos[FULL_REPO]
    tampered = files | {path: b"raise SystemExit('ran')" for path in files if path.endswith(".py")}
    monkeypatch.setitem(runner.hub.repos, FULL_REPO, tampered)
    assert runner.run(load_and_snapshot, load_package_class, FULL_REPO) == snapshots[FULL_REPO]


def snapshot_cached_pipelines():
    from huggingface_hub import snapshot_download

    directory = snapshot_download(MINIMAL_REPO)
    return [
        take_snapshot(pipe) for pipe in (load_remote_code(directory), load_package_class(MINIMAL_REPO), load_template())
    ]


def test_cached_pipeline_and_template_load_offline(runner, snapshots):
    runner.run(snapshot_cached_pipelines)
    assert runner.run(snapshot_cached_pipelines, reuse_cache=True, offline=True) == [snapshots[MINIMAL_REPO]] * 3
    assert (runner.hub.downloads, runner.hub.request_count) == ([], 0)


def push_pulled_pipeline():
    load_remote_code(MINIMAL_REPO).push_to_hub("you/copy")


def test_pulled_pipeline_saves_identical_code_and_index(runner, snapshots):
    runner.run(push_pulled_pipeline, has_package=False)
    original, copy = runner.hub.repos[MINIMAL_REPO], runner.hub.repos["you/copy"]
    assert copy.keys() == original.keys()
    assert all(copy[path] == original[path] for path in original if path.endswith((".py", "model_index.json")))
    assert f"huggingface.co/{MINIMAL_REPO}" in copy["README.md"].decode()


def test_no_local_path_is_published(runner, snapshots):
    files = runner.hub.repos[FULL_REPO]
    assert "unet/config.json" in files
    assert not [path for path, data in files.items() if str(runner.root).encode() in data]


def override_masker():
    masker = load_remote_code(MINIMAL_REPO).masker
    return load_remote_code(MINIMAL_REPO, masker=type(masker)(alpha=1.5)).masker.config.alpha


def test_component_override_works_without_package(runner, snapshots):
    assert runner.run(override_masker, has_package=False) == 1.5


def load_as_custom_pipeline(custom_pipeline):
    from diffusers import ControlNetModel, DDIMScheduler
    from diffusers.utils import dynamic_modules_utils

    # For an unqualified name, diffusers looks up its releases on PyPI, and uses "main" for an unknown version.
    dynamic_modules_utils.get_diffusers_versions = list
    pipe = load_remote_code(
        models.SD, custom_pipeline=custom_pipeline, controlnet=ControlNetModel.from_pretrained(models.CANNY)
    )
    pipe.scheduler = DDIMScheduler.from_config(pipe.scheduler.config, clip_sample=False)
    pipe.save_pretrained("saved")
    return take_snapshot(pipe), Path("saved/videocontrolnet.py").read_bytes()


@pytest.mark.parametrize(
    "code", [PIPELINE_FILE, MINIMAL_REPO, "videocontrolnet"], ids=["checkout", "repository", "upstream"]
)
def test_custom_pipeline_loads_stable_diffusion_weights(runner, snapshots, monkeypatch, code):
    flat_source = runner.hub.repos[MINIMAL_REPO]["videocontrolnet.py"]
    if code == "videocontrolnet":
        mirror = "datasets/diffusers/community-pipelines-mirror"
        monkeypatch.setitem(runner.hub.repos, mirror, {"main/videocontrolnet.py": flat_source})
    assert runner.run(load_as_custom_pipeline, code, has_package=code == PIPELINE_FILE) == (
        snapshots[MINIMAL_REPO],
        flat_source,
    )


def test_custom_pipeline_name_requires_upstream_file_for_stable_diffusion_weights(runner):
    with pytest.raises(OSError, match="community-pipelines-mirror"):
        runner.run(load_as_custom_pipeline, "videocontrolnet")


def convert_pipelines():
    from diffusers import ControlNetModel, DDIMScheduler, StableDiffusionPipeline

    from videocontrolnet import VideoControlNetPipeline

    diffusers_pipe = StableDiffusionPipeline.from_pretrained(models.SD)
    scheduler = DDIMScheduler.from_config(diffusers_pipe.scheduler.config, clip_sample=False)
    controlnet = ControlNetModel.from_pretrained(models.CANNY)
    converted = VideoControlNetPipeline.from_pipe(diffusers_pipe, controlnet=controlnet, scheduler=scheduler)
    assert converted.unet is diffusers_pipe.unet

    bf16_pipe = load_template("canny-depth", "raft", dtype=torch.bfloat16)
    reconverted = VideoControlNetPipeline.from_pipe(bf16_pipe)
    assert all(component is bf16_pipe.components[name] for name, component in reconverted.components.items())
    assert (bf16_pipe.unet.dtype, bf16_pipe.flow.dtype) == (torch.bfloat16, torch.float32)
    assert reconverted.config.conditions == "canny+depth"
    return take_snapshot(converted)


def test_from_pipe_reuses_models_and_preserves_dtype(runner, snapshots):
    assert runner.run(convert_pipelines) == snapshots[MINIMAL_REPO]


def round_trip_fp16_variant():
    load_template("canny-inpaint", "raft", dtype=torch.float16).push_to_hub("me/fp16", variant="fp16")
    pipes = [
        loader("me/fp16", variant="fp16", dtype=torch.float16) for loader in (load_remote_code, load_package_class)
    ]
    return [(len(pipe.controlnet.nets), pipe.unet.dtype, pipe.text_encoder.dtype, pipe.flow.dtype) for pipe in pipes]


def test_fp16_variant_round_trips(runner):
    expected = (2, torch.float16, torch.float16)
    assert runner.run(round_trip_fp16_variant) == [(*expected, torch.float16), (*expected, torch.float32)]
    assert all(".fp16." in path for path in runner.hub.get_downloaded_weights() if path.startswith("me/fp16"))
    assert 'variant="fp16"' in runner.hub.repos["me/fp16"]["README.md"].decode()


def translate_with_memory_settings():
    import accelerate

    # diffusers names the device "cpu:0", and accelerate loses a parameter's class when it moves it there.
    offload = accelerate.cpu_offload
    accelerate.cpu_offload = lambda model, device, **options: offload(model, torch.device(device.type), **options)

    pipe, device = load_remote_code(FULL_REPO), "cuda" if torch.cuda.is_available() else "cpu"
    # "cpu:0" copies the weights, as offloading does. Memory-mapped weights round slightly differently.
    frames = {"moved": translate_tiny_clip(pipe.to(f"{device}:0"))}
    pipe.enable_model_cpu_offload(device=device)
    frames["model offload"] = translate_tiny_clip(pipe)
    pipe.enable_sequential_cpu_offload(device=device)
    assert pipe.unet.device.type == pipe.depth_estimator.device.type == "meta"
    frames["sequential offload"] = translate_tiny_clip(pipe)
    pipe.vae.enable_tiling()
    frames["tiled"] = translate_tiny_clip(pipe)
    return frames


def test_offloading_preserves_output_and_tiling_changes_it(runner, snapshots):
    frames = runner.run(translate_with_memory_settings, has_package=False)
    assert np.array_equal(frames["model offload"], frames["moved"])
    assert np.array_equal(frames["sequential offload"], frames["moved"])
    # Tiles are normalized independently, so tiling changes the output.
    assert frames["tiled"].shape == frames["moved"].shape
    assert not np.array_equal(frames["tiled"], frames["moved"])
    assert frames["tiled"].std() > 1


def check_invalid_saved_directories():
    from diffusers import MultiControlNetModel

    pipe = load_template("demo")
    pipe.save_pretrained("saved")
    index = json.loads(index_bytes := Path("saved/model_index.json").read_bytes())
    assert index["_format_version"] == 1
    Path("saved/model_index.json").write_text(json.dumps(index | {"_format_version": 2}))
    for loader in (load_remote_code, load_package_class):
        with pytest.raises(ValueError, match="_format_version=2; expected 1"):
            loader("saved")
    Path("saved/model_index.json").write_bytes(index_bytes)  # a modified index counts as a user file
    shutil.copytree("saved/controlnet", "saved/controlnet_2")
    pipe.controlnet = MultiControlNetModel([pipe.controlnet] * 2)
    with pytest.raises(FileExistsError, match="controlnet_2"):
        pipe.save_pretrained("saved")


def test_newer_format_version_and_stale_controlnet_raise(runner):
    runner.run(check_invalid_saved_directories)


def push_user_directory_and_lora():
    from peft import LoraConfig

    Path("project").mkdir()
    Path("project/secret.txt").write_text("user data")
    pipe = load_template("demo")
    pipe.save_pretrained("project", push_to_hub=True, repo_id="me/from-directory")
    pipe.text_encoder.add_adapter(LoraConfig(r=1, target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="has a LoRA"):
        pipe.push_to_hub("me/with-a-lora")


def test_push_excludes_user_files_and_rejects_lora_before_creating_repository(runner):
    runner.run(push_user_directory_and_lora)
    assert "me/with-a-lora" not in runner.hub.repos
    assert {"model_index.json", "secret.txt"} & runner.hub.repos["me/from-directory"].keys() == {"model_index.json"}


def save_custom_estimator():
    from videocontrolnet import DisFlow

    class CustomFlow(DisFlow):
        pass

    with pytest.warns(UserWarning, match="code is not saved"):
        load_template("demo", CustomFlow()).save_pretrained("saved")
    return json.loads(Path("saved/model_index.json").read_text())["flow"]


def test_custom_estimator_is_saved_under_its_module_name(runner):
    assert runner.run(save_custom_estimator) == [__name__, "CustomFlow"]


def test_model_card_lists_component_licenses(runner, snapshots):
    card = runner.hub.repos[FULL_REPO]["README.md"].decode()
    assert card.startswith("---\nlibrary_name: diffusers\n")
    assert "More Information Needed" not in card
    assert f'source = "{FULL_REPO}"' in card
    for repo, license_name in [
        (models.SD, "OpenRAIL"),
        (models.DEPTH, "OpenRAIL"),
        (models.DEPTH_ANYTHING, "Apache-2.0"),
    ]:
        assert any(f"huggingface.co/{repo})" in line and license_name in line for line in card.splitlines())
    assert "state no license for the weights" in card


MARKUP_TEXT = "{{ 7*7 }} {source} <b>x</b> [a](b) `c` | **d** https://e.example\n```python\nraise\n```"


def push_markup_text():
    load_template("demo", conditions=MARKUP_TEXT).push_to_hub("me/edited")


def test_model_card_preserves_user_text_and_escapes_settings(runner):
    from markdown_it import MarkdownIt

    header, footer = "---\nlicense: other\n---\n\nUser {{ header }} text.", "\nUser footer text.\n"
    runner.hub.repos["me/edited"] = files = {"README.md": header.encode()}
    runner.run(push_markup_text)
    files["README.md"] += footer.encode()
    runner.run(push_markup_text)
    card = files["README.md"].decode()
    assert "license: other" in card
    assert card.index("User {{ header }} text.") < card.index("# VideoControlNet") < card.index(footer)
    assert card.count("# VideoControlNet") == 1
    (line,) = [token for token in MarkdownIt().parse(card) if token.content.startswith("Conditions:")]
    assert {child.type for child in line.children} == {"text"}
    assert " ".join(MARKUP_TEXT.split()) in "".join(child.content for child in line.children)


@pytest.mark.skipif(
    not os.environ.get("VIDEOCONTROLNET_REAL_MODELS"),
    reason="set VIDEOCONTROLNET_REAL_MODELS=1 to use the real weights",
)
@pytest.mark.parametrize(
    "template",
    sorted({path.stem for path in CHECKOUT.glob("model_index_templates/*.json")} - {"demo"}),
)
def test_template_restyles_photograph_with_real_weights(template):
    from skimage.data import rocket

    from videocontrolnet.job import Job
    from videocontrolnet.jobs.devices import choose_device
    from videocontrolnet.jobs.models import load_pipeline

    device = choose_device(None)
    pipe = load_pipeline(Job("in", "out", prompt="", template=template, offload=device.type == "cuda"), device)
    video = np.stack([rocket()[:384, shift : shift + 512] for shift in (0, 8, 16)])
    prompt = "a rocket on its launch pad, oil painting"
    frames = np.stack([frame.image for frame in pipe.stream(video, prompt, generator=torch.manual_seed(0))]).astype(int)
    assert frames.shape == video.shape
    assert frames.std() > 10
    assert np.abs(frames - video).mean() > 5
    # The stylized pixels move with the pan.
    first_frame, last_frame = frames[0], frames[2]
    assert np.abs(last_frame[:, :-16] - first_frame[:, 16:]).mean() < np.abs(last_frame - first_frame).mean() / 2
