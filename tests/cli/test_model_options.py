"""The options of `translate` that load, adapt or compile models."""

import shutil

import numpy as np
import pytest
import torch
from diffusers import AutoencoderTiny, ControlNetModel, UNet2DConditionModel
from safetensors.torch import save_file
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from tests.support.command_line import (
    FIRST_FRAME,
    find_changed_pixels,
    read_frames,
    save_image,
)
from tests.support.paths import DATA
from videocontrolnet import DisFlow, VideoControlNetPipeline
from videocontrolnet.components.hub import adapters, templates
from videocontrolnet.job import Job
from videocontrolnet.jobs import models
from videocontrolnet.writing import write_video


def test_loading_options_are_forwarded_to_loader(translate, monkeypatch):
    received, load, flow = {}, VideoControlNetPipeline.from_template, DisFlow(finest_scale=0)

    def record_load(template, **options):
        received.update(options, template=template)
        return load("demo", **options)

    monkeypatch.setattr(VideoControlNetPipeline, "from_template", record_load)
    monkeypatch.setattr(templates, "load_flow", lambda name: flow if name == "raft" else name)
    translate(*FIRST_FRAME, "--template", "depth", "--flow", "raft", "--no-safety-checker")
    assert (received["template"], received["flow"], received["safety_checker"]) == ("depth", flow, None)


@pytest.mark.parametrize(("offload", "expected"), [(False, "to"), (True, "enable_model_cpu_offload")])
def test_gpu_pipeline_uses_float16_and_is_moved_or_offloaded(offload, expected, monkeypatch, tmp_path):
    received, gpu = [], torch.device("cuda", 1)
    for name in ("to", "enable_model_cpu_offload"):
        monkeypatch.setattr(VideoControlNetPipeline, name, lambda _, device, name=name: received.append((name, device)))
    pipe = models.load_pipeline(Job(tmp_path, tmp_path, template="demo", prompt="ink", offload=offload), gpu)
    assert (received, pipe.unet.dtype) == ([(expected, gpu)], torch.float16)


def test_saved_pipeline_overrides_template_components(translate, stream_calls, fast_model, tmp_path):
    pipe = VideoControlNetPipeline.from_template("demo", base=fast_model, flow=DisFlow(patch_stride=5))
    pipe.register_to_config(conditions="source")
    pipe.save_pretrained(tmp_path / "saved")
    translate(*FIRST_FRAME, "--model", tmp_path / "saved")
    loaded = stream_calls[0]["pipe"]
    assert (loaded.config.conditions, loaded.flow.config.patch_stride) == ("source", 5)


def test_tiny_vae_is_loaded_and_validated(translated_frames, translate, stream_calls, fast_model, tmp_path):
    def save_tiny_vae(name, level_count):
        shape = {"num_encoder_blocks": (1,) * level_count, "num_decoder_blocks": (1,) * level_count}
        widths = {"encoder_block_out_channels": (8,) * level_count, "decoder_block_out_channels": (8,) * level_count}
        latent_channels = stream_calls[0]["pipe"].vae.config.latent_channels
        AutoencoderTiny(**shape, **widths, latent_channels=latent_channels).save_pretrained(tmp_path / name)
        return tmp_path / name

    baseline = translated_frames("--end", 0.16)
    level_count = len(stream_calls[0]["pipe"].vae.config.block_out_channels)
    compatible, incompatible = save_tiny_vae("compatible", level_count), save_tiny_vae("deep", level_count + 1)
    assert find_changed_pixels(translated_frames("--end", 0.16, "--vae", compatible), baseline).any()
    message = translate("--overwrite", "--vae", incompatible, status=1).lines[0]
    assert f"scale factor {2**level_count}; expected" in message
    assert "got UNet" in translate("--overwrite", "--vae", fast_model / "unet", status=1).lines[0]


def test_second_controlnet_uses_its_condition_frames(translated_frames, fast_model, clip, tmp_path):
    torch.manual_seed(0)
    controlnet = ControlNetModel.from_pretrained(fast_model / "controlnet")
    for parameter in controlnet.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    controlnet.save_pretrained(tmp_path / "controlnet")
    write_video(tmp_path / "negative", 255 - read_frames(clip))
    frame = ("--start", 0.08, "--end", 0.1)  # frame 2, so that the conditions are trimmed too
    second = (*frame, "--controlnet", tmp_path / "controlnet", "source")
    with_frames = (*second, "--condition-frames", "-", "--condition-frames")
    single, combined = translated_frames(*frame), translated_frames(*second)
    assert find_changed_pixels(combined, single).any()
    assert np.array_equal(translated_frames(*second, "--control-scale", 1, "--control-scale", 0), single)
    assert np.array_equal(translated_frames(*with_frames, clip), combined)
    assert find_changed_pixels(translated_frames(*with_frames, tmp_path / "negative"), combined).any()


def test_lora_is_applied_scaled_and_validated(translated_frames, translate, fast_model, tmp_path):
    torch.manual_seed(0)
    unet, weights = VideoControlNetPipeline.from_template("demo").unet, {}
    for name, layer in unet.named_modules():
        if name.endswith("attn2.to_v"):
            weights[f"unet.{name}.lora_A.weight"] = torch.randn(2, layer.in_features)
            weights[f"unet.{name}.lora_B.weight"] = torch.randn(layer.out_features, 2)
    save_file(weights, lora := tmp_path / "my.style.safetensors")
    baseline = translated_frames(*FIRST_FRAME)
    assert find_changed_pixels(translated_frames(*FIRST_FRAME, "--lora", lora), baseline).any()
    assert np.array_equal(translated_frames(*FIRST_FRAME, "--lora", lora, "--lora-scale", 0), baseline)

    save_file({name.replace("unet.", "transformer."): value for name, value in weights.items()}, lora)
    assert "my.style.safetensors: cannot be loaded" in translate("--lora", lora, output="other", status=1).lines[0]


@pytest.mark.parametrize("key", ["<word>", "emb_params"])
def test_textual_inversion_adds_token(key, translated_frames, stream_calls, tmp_path):
    baseline = translated_frames(*FIRST_FRAME, prompt="<word>")
    path = tmp_path / ("<word>.safetensors" if key == "emb_params" else "learned.safetensors")
    save_file({key: torch.randn(2, stream_calls[0]["pipe"].text_encoder.config.hidden_size)}, path)
    output = translated_frames(*FIRST_FRAME, "--textual-inversion", path, prompt="<word>")
    assert find_changed_pixels(output, baseline).any()
    assert "<word>" in stream_calls[1]["pipe"].tokenizer.get_vocab()


def test_ip_adapter_is_applied_and_its_encoder_is_validated(translated_frames, translate, fast_model, clip, tmp_path):
    torch.manual_seed(0)
    # diffusers' adapters need self-attention, which the demonstration model lacks.
    model = shutil.copytree(fast_model, tmp_path / "model")
    unet = UNet2DConditionModel.from_config(
        UNet2DConditionModel.load_config(model / "unet"), only_cross_attention=False
    )
    unet.save_pretrained(model / "unet")
    base = (*FIRST_FRAME, "--model", model)
    baseline = translated_frames(*base)
    size = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8}
    config = CLIPVisionConfig(**size, num_hidden_layers=1, num_attention_heads=1, image_size=32, patch_size=8)
    CLIPVisionModelWithProjection(config).save_pretrained(tmp_path / "image_encoder")
    width = unet.config.cross_attention_dim
    shapes = {"proj.weight": (4 * width, 8), "proj.bias": (4 * width,), "norm.weight": (width,), "norm.bias": (width,)}
    weights = {f"image_proj.{name}": torch.randn(shape) for name, shape in shapes.items()}
    layers = [unet.get_submodule(name.removesuffix(".processor")) for name in unet.attn_processors if "attn2" in name]
    for index, layer in enumerate(layers):
        for projection in "kv":
            weights[f"ip_adapter.{2 * index + 1}.to_{projection}_ip.weight"] = torch.randn_like(layer.to_k.weight)
    save_file(weights, tmp_path / "adapter.safetensors")
    options = (*base, "--ip-adapter", tmp_path / "adapter.safetensors", "--reference-image")
    first = translated_frames(*options, clip / "00000.png")
    assert find_changed_pixels(first, baseline).any()
    other_reference = save_image(tmp_path / "reference.png", 255 - read_frames(clip)[0])
    assert find_changed_pixels(translated_frames(*options, other_reference), first).any()
    assert np.array_equal(translated_frames(*options, clip / "00000.png", "--ip-adapter-scale", 0), baseline)
    # In the upstream repository, a "vit-h" adapter uses the encoder in models/, not the adjacent one.
    shutil.move(tmp_path / "image_encoder", tmp_path / "models" / "image_encoder")
    config.projection_dim = 4
    CLIPVisionModelWithProjection(config).save_pretrained(tmp_path / "sdxl_models" / "image_encoder")
    options = (*base, "--reference-image", clip / "00000.png", "--ip-adapter")
    adapter_paths = [
        shutil.copy(tmp_path / "adapter.safetensors", tmp_path / "sdxl_models" / f"{name}.safetensors")
        for name in ("a_vit-h", "a")
    ]
    assert np.array_equal(translated_frames(*options, adapter_paths[0]), first)
    message = translate(*options, adapter_paths[1], output="rejected", status=1).lines[-1]
    assert "embedding dimension 4; expected 8" in message


def test_hub_file_is_downloaded_by_repository_and_path(translate, monkeypatch):
    def raise_download_error(*arguments):
        raise OSError(f"requested {arguments}")

    monkeypatch.setattr(adapters, "hf_hub_download", raise_download_error)
    (line,) = translate("--lora", "hf://owner/styles/sd15/ink.safetensors", status=1).lines
    assert "('owner/styles', 'sd15/ink.safetensors')" in line


def test_compiled_models_match_eager_output(translated_frames, monkeypatch):
    """TorchDynamo traces the models; the backend runs the captured graphs without generating code."""
    modes, executed_models, original_compile = [], set(), torch.compile

    def compile_with_recording(function, mode):
        def wrap_graph(graph, _):
            return lambda *inputs: executed_models.add(type(function.__self__)) or graph(*inputs)

        modes.append(mode)
        return original_compile(function, backend=wrap_graph, fullgraph=True)

    monkeypatch.setattr(torch, "compile", compile_with_recording)
    # Some CPUs default to bfloat16, whose rounding error is about one 8-bit level.
    options = "--model", DATA / "version_1" / "pipeline", "--dtype", "float32", *FIRST_FRAME
    assert np.abs(translated_frames("--compile", *options).astype(int) - translated_frames(*options)).max() <= 1
    assert modes == ["reduce-overhead"] * 2 and executed_models == {UNet2DConditionModel, ControlNetModel}
