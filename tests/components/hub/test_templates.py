"""`from_template` against the mock Hub. Functions that are not tests run in an isolated process."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support import tiny_hub_models as models
from tests.support.mock_hub import get_process_runner
from tests.support.paths import CHECKOUT
from tests.support.tiny_hub_models import make_tiny_clip, translate_tiny_clip

TEMPLATE_DIRECTORY = CHECKOUT / "model_index_templates"
STABLE_DIFFUSION_TEMPLATES = {
    path.stem for path in TEMPLATE_DIRECTORY.glob("*.json") if "pipeline" not in json.loads(path.read_text())
}
EXPECTED_CONDITIONS_AND_REPOS = {
    "canny": ("canny", {models.SD, models.CANNY}),
    "depth": ("depth", {models.SD, models.DEPTH, models.DEPTH_ANYTHING}),
    "canny-depth": ("canny+depth", {models.SD, models.CANNY, models.DEPTH, models.DEPTH_ANYTHING}),
    "inpainting": ("canny", {models.SD_INPAINTING, models.CANNY}),
    "canny-inpaint": ("canny+inpaint", {models.SD, models.CANNY, models.INPAINT}),
    "paper-canny": ("canny", {models.SD, models.PAPER_CANNY}),
    "paper-depth": ("midas", {models.SD, models.PAPER_DEPTH}),
    "demo": ("canny", set()),
}


@pytest.fixture
def runner():
    return get_process_runner()


def load_template(template="canny", **options):
    from videocontrolnet import VideoControlNetPipeline

    return VideoControlNetPipeline.from_template(template, **options)


def summarize_pipeline(template="canny", translate=True, **options):
    pipe = load_template(template, **options)
    if "iterations" in pipe.flow.config:
        pipe.flow.register_to_config(iterations=1)
    if template == "demo":
        pipe.unet.register_to_config(sample_size=16)  # avoids upsampling the tiny clip
    # The mock has no MiDaS, whose size controlnet-aux fixes.
    stream_options = {"conditioning_frames": make_tiny_clip()} if pipe.config.conditions == "midas" else {}
    return {
        "frames": translate_tiny_clip(pipe, **stream_options) if translate else None,
        "config": dict(pipe.config),
        "scheduler": dict(pipe.scheduler.config),
        "channels": pipe.unet.config.in_channels,
        "dtypes": {
            name: component.dtype
            for name, component in pipe.components.items()
            if isinstance(component, torch.nn.Module)
        },
    }


@pytest.mark.parametrize("name", sorted(STABLE_DIFFUSION_TEMPLATES | EXPECTED_CONDITIONS_AND_REPOS.keys()))
def test_template_loads_and_generates_frames(runner, name):
    conditions, repos = EXPECTED_CONDITIONS_AND_REPOS[name]
    summary = runner.run(summarize_pipeline, name, flow="dis")
    assert {repo for repo, _ in runner.hub.downloads} == repos
    assert all(
        path.endswith(".safetensors") and models.SINGLE_FILE not in path for path in runner.hub.get_downloaded_weights()
    )
    assert any(".fp16." in path for path in runner.hub.get_downloaded_weights()) == (name == "inpainting")
    assert summary["config"]["conditions"] == conditions
    assert summary["channels"] == (9 if name == "inpainting" else 4)
    assert (summary["config"]["scheduler"][1], summary["scheduler"]["clip_sample"]) == ("DDIMScheduler", False)
    assert ("safety_checker" in summary["dtypes"]) == (name != "demo")
    assert set(summary["dtypes"].values()) == {torch.float32}
    assert summary["frames"].shape == make_tiny_clip().shape
    assert summary["frames"].std() > 1


def load_flow_class_names():
    from videocontrolnet.components.hub.template_format import list_template_files, read_template
    from videocontrolnet.components.hub.templates import load_flow

    checkpoint = next(Path(torch.hub.get_dir(), "checkpoints").glob("flowformer-*"))
    estimator = object()
    assert load_flow(estimator) is estimator
    assert {name for name in list_template_files() if read_template(name).flow != "flowformer"} == {"demo"}
    with pytest.raises(FileNotFoundError, match=r"'rafts'\. Choose from flowformer, raft, dis"):
        load_flow("rafts")
    return [type(flow).__name__ for flow in (load_template("demo").flow, load_flow("raft"), load_flow(checkpoint))]


def test_load_flow_accepts_name_path_or_object(runner):
    assert runner.run(load_flow_class_names) == ["DisFlow", "RaftFlow", "FlowFormer"]


def test_half_precision_fetches_fp16_files_and_loads_flowformer_in_float32(runner):
    summary = runner.run(summarize_pipeline, "canny-depth", dtype=torch.float16)
    full_precision_files = {path for path in runner.hub.get_downloaded_weights() if ".fp16." not in path}
    assert full_precision_files == {f"{models.DEPTH_ANYTHING}/model.safetensors"}
    assert summary["config"]["flow"][1] == "FlowFormer"
    assert summary["dtypes"].pop("flow") == torch.float32
    assert set(summary["dtypes"].values()) == {torch.float16}
    assert summary["frames"].std() > 1


def test_fp16_variant_is_used_only_if_available(runner):
    runner.run(summarize_pipeline, "paper-canny", variant="fp16", flow="dis", translate=False)
    assert all((".fp16." in path) == path.startswith(models.SD) for path in runner.hub.get_downloaded_weights())
    runner.run(summarize_pipeline, base=models.FINE_TUNE, dtype=torch.bfloat16, flow="dis", translate=False)
    assert all((".fp16." in path) == path.startswith(models.CANNY) for path in runner.hub.get_downloaded_weights())
    assert models.SD not in dict(runner.hub.downloads)


def test_component_overrides_are_used_and_not_downloaded(runner):
    from diffusers import EulerDiscreteScheduler

    scheduler = EulerDiscreteScheduler(steps_offset=1)
    summary = runner.run(
        summarize_pipeline, flow="dis", safety_checker=None, scheduler=scheduler, default_guidance_scale=3
    )
    assert summary["config"]["scheduler"][1] == "EulerDiscreteScheduler"
    assert summary["config"]["default_guidance_scale"] == 3
    assert "safety_checker" not in summary["dtypes"]
    assert not any("safety_checker" in path for path in runner.hub.get_downloaded_weights())


def translate_with_all_base_sources():
    from huggingface_hub import snapshot_download

    url = f"https://huggingface.co/{models.SD}/blob/main/{models.SINGLE_FILE}"
    outputs = {"url": translate_tiny_clip(load_template(base=url, flow="dis"))}
    shutil.copytree(snapshot_download(models.SD), "my model")
    bases = {
        "id": None,
        "directory": "my model",
        "file": Path("my model", models.SINGLE_FILE),
        "other": models.FINE_TUNE,
    }
    outputs |= {
        source_type: translate_tiny_clip(load_template(base=base, flow="dis")) for source_type, base in bases.items()
    }
    Path("my model/custom.json").write_text(
        json.dumps({"base": ".", "controlnets": [{"id": models.CANNY, "condition": "canny"}]})
    )
    return outputs | {"template": translate_tiny_clip(load_template("my model/custom.json", flow="dis"))}


def test_output_is_identical_for_all_sources_of_a_base_model(runner):
    outputs = runner.run(translate_with_all_base_sources)
    matching_sources = {source_type for source_type, frames in outputs.items() if np.array_equal(frames, outputs["id"])}
    assert matching_sources == {"id", "directory", "file", "url", "template"}


def test_local_files_only_selects_same_files_offline(runner, monkeypatch):
    options = {"variant": "fp16", "flow": "dis"}
    online = runner.run(summarize_pipeline, "depth", **options)
    monkeypatch.setattr(runner.hub, "repos", {})
    offline = runner.run(summarize_pipeline, "depth", reuse_cache=True, local_files_only=True, **options)
    assert np.array_equal(offline["frames"], online["frames"])


@pytest.mark.parametrize("missing", [models.SD, models.DEPTH, models.DEPTH_ANYTHING])
def test_download_error_names_model_and_demo_template(runner, monkeypatch, missing):
    monkeypatch.delitem(runner.hub.repos, missing)
    with pytest.raises(OSError, match=rf"\ACould not fetch the model {missing}: .*`--template demo`.*\Z"):
        runner.run(load_template, "depth", flow="dis")


def load_without_retry_delay():
    import time

    time.sleep = lambda _: None  # skip the client's retry backoff
    load_template(flow="dis")


def test_truncated_download_error_names_model_and_demo_template(runner, monkeypatch):
    monkeypatch.setattr(runner.hub, "truncated_files", {(models.SD, "unet/diffusion_pytorch_model.safetensors")})
    with pytest.raises(OSError, match=rf"\ACould not fetch the model {models.SD}: .*`--template demo`.*\Z"):
        runner.run(load_without_retry_delay)


def load_without_cached_flow():
    torch.hub.set_dir("empty")
    load_template()


def test_flow_download_error_precedes_weight_downloads(runner):
    with pytest.raises(
        OSError, match=r"\ACould not fetch the flow model flowformer.*--flow dis.*`--template demo`.*\Z"
    ):
        runner.run(load_without_cached_flow)
    assert not runner.hub.get_downloaded_weights()


class UnpickleDetector:
    """Creates the file "unpickled" when it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def load_invalid_inputs():
    from diffusers import ControlNetModel

    from videocontrolnet import VideoControlNetPipeline

    torch.save(UnpickleDetector(), "model.ckpt")
    shutil.copy("model.ckpt", "renamed.safetensors")
    safetensors.torch.save_file({"lora_unet_down.weight": torch.zeros(1)}, "lora.safetensors")
    Path("typo.json").write_text('{"base": "a/b", "controlnet": []}')
    Path("empty").mkdir()
    cases = [
        ({"template": "cany"}, ValueError, "'cany'. Choose from canny, canny-depth, .*paper-depth"),
        (
            {"template": "typo.json"},
            ValueError,
            'typo.json is not a valid template: .*"controlnet"; choose from .*controlnets',
        ),
        ({"base": "model.ckpt"}, ValueError, "pickles"),
        ({"base": "renamed.safetensors"}, ValueError, "not a safetensors file"),
        ({"base": "lora.safetensors"}, ValueError, "load_lora_weights"),
        ({"base": "models/absent.safetensors"}, FileNotFoundError, "Checkpoint file .* does not exist"),
        ({"base": "./absent"}, FileNotFoundError, "neither a directory nor a Hub id"),
        ({"base": "empty"}, ValueError, "no model_index.json"),
        ({"base": models.PICKLES_ONLY}, OSError, "safetensors"),
        ({"template": "flux-klein"}, ValueError, r'DiffusersTranslator.from_template\("flux-klein"\)'),
        ({"template": "demo", "base": models.SD}, ValueError, "another model family"),
    ]
    for options, error, message in cases:
        with pytest.raises(error, match=message):
            load_template(flow="dis", **options)
    with pytest.raises(ValueError, match="pickles"):
        VideoControlNetPipeline.from_single_file("model.ckpt", controlnet=ControlNetModel.from_pretrained(models.CANNY))
    return Path("unpickled").exists()


def test_invalid_input_raises_without_unpickling(runner):
    assert not runner.run(load_invalid_inputs)
    assert all(path.endswith(".safetensors") for path in runner.hub.get_downloaded_weights())


def collect_sdxl_error_messages(single_file):
    from videocontrolnet import VideoControlNetPipeline

    Path("xl.safetensors").write_bytes(single_file)
    demo = load_template("demo")
    demo.unet.register_to_config(addition_embed_type="text_time")
    loaders = [
        lambda: VideoControlNetPipeline.from_pipe(demo),
        lambda: load_template(base=models.SDXL),
        lambda: load_template(base="xl.safetensors"),
        lambda: load_template(base=f"https://huggingface.co/{models.SDXL}/blob/main/xl.safetensors"),
        lambda: VideoControlNetPipeline.from_pretrained(models.SDXL, controlnet=demo.controlnet),
        lambda: VideoControlNetPipeline.from_single_file("xl.safetensors", controlnet=demo.controlnet),
    ]
    messages = set()
    for loader in loaders:
        with pytest.raises(ValueError, match="SDXL") as exception_info:
            loader()
        messages.add(str(exception_info.value))
    return messages


def test_sdxl_raises_same_error_on_all_paths_before_downloading_weights(runner):
    assert len(runner.run(collect_sdxl_error_messages, runner.hub.repos[models.SDXL]["xl.safetensors"])) == 1
    assert not runner.hub.get_downloaded_weights()


def load_single_file(contents):
    Path("model.safetensors").write_bytes(contents)
    load_template(base="model.safetensors", flow="dis")


def test_single_file_reports_config_download_error(runner, monkeypatch):
    contents = runner.hub.repos[models.SD][models.SINGLE_FILE]
    monkeypatch.delitem(runner.hub.repos, models.SD)
    with pytest.raises(OSError, match=rf"\ACould not fetch the model configs .*{models.SD}.*`--template demo`.*\Z"):
        runner.run(load_single_file, contents)


def translate_with_nonstandard_checkpoints(contents):
    from videocontrolnet import cli, open_video, write_video

    tensors = safetensors.torch.load(contents)
    files = {
        "complete": tensors,
        "legacy": {name.replace("text_model.", ""): tensor for name, tensor in tensors.items()},
        "no_vae": {name: tensor for name, tensor in tensors.items() if not name.startswith("first_stage_model.")},
        "vae": {name.partition(".")[2]: tensors[name] for name in tensors if name.startswith("first_stage_model.")},
    }
    for name, weights in files.items():
        safetensors.torch.save_file(weights, f"{name}.safetensors")
    with pytest.raises(ValueError, match=r"no_vae\.safetensors contains no VAE\. Pass one with --vae"):
        load_template(base="no_vae.safetensors", flow="dis")
    write_video("in", make_tiny_clip()[:1])
    outputs = {}
    extra_options = {"complete": [], "legacy": ["--no-safety-checker"], "no_vae": ["--vae", "vae.safetensors"]}
    for name, extra in extra_options.items():
        options = ["--prompt", "ink", "--seed", "1", "--steps", "1", "--flow", "dis", "--dtype", "float32", *extra]
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            assert cli.main(["translate", "in", "-o", name, "--model", f"{name}.safetensors", *options]) == 0
        warnings = [line for line in stderr.getvalue().splitlines() if line.startswith("warning")]
        assert len(warnings) == (name != "legacy") and all("no safety checker" in line for line in warnings), warnings
        outputs[name] = next(iter(open_video(name)))
    return outputs


def test_single_file_supports_legacy_names_and_separate_vae_and_warns_about_safety_checker(runner):
    outputs = runner.run(translate_with_nonstandard_checkpoints, runner.hub.repos[models.SD][models.SINGLE_FILE])
    assert np.array_equal(outputs["legacy"], outputs["complete"])
    assert np.array_equal(outputs["no_vae"], outputs["complete"])
