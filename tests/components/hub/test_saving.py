"""The overwrite policy of `save_pretrained`, and saving with adapters."""

import shutil

import numpy as np
import pytest
import torch

from tests.support.paths import CHECKOUT
from tests.support.tiny import TEXT_EMBEDDING_SIZE, make_tiny_pipeline, save_lora
from tests.support.tiny_hub_models import translate_tiny_clip
from videocontrolnet import DisFlow, FlowFormer, FrameFusion, RaftFlow, RepaintMasker, VideoControlNetPipeline


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def shared_pipe():
    """Tests must not modify it."""
    return make_tiny_pipeline()


@pytest.fixture(scope="module")
def reference_frames(shared_pipe):
    return translate_tiny_clip(shared_pipe)


@pytest.fixture(scope="module")
def saved_directory(shared_pipe, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saving") / "new" / "pipeline"
    shared_pipe.save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    "name",
    ["pipeline.py", "videocontrolnet.py", "model_index.json", "unet/diffusion_pytorch_model.safetensors"],
)
def test_conflicting_user_file_aborts_save(shared_pipe, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user data")
    with pytest.raises(FileExistsError, match=name.rpartition("/")[2]):
        shared_pipe.save_pretrained(tmp_path)
    assert read_all_files(tmp_path) == {tmp_path / name: b"user data"}


def test_conflicting_user_file_aborts_save_config(shared_pipe, tmp_path):
    (tmp_path / "pipeline.py").write_text("user data")
    with pytest.raises(FileExistsError):
        shared_pipe.save_config(tmp_path)
    assert read_all_files(tmp_path) == {tmp_path / "pipeline.py": b"user data"}


@pytest.mark.parametrize(
    "name",
    ["pipeline.py", "model_index.json", "scheduler/scheduler_config.json", "unet/diffusion_pytorch_model.safetensors"],
)
def test_modified_saved_file_is_not_overwritten(shared_pipe, saved_directory, tmp_path, name):
    directory = shutil.copytree(saved_directory, tmp_path / "copy")
    (directory / name).write_bytes((directory / name).read_bytes().replace(b"\n", b" \n", 9))
    original_files = read_all_files(directory)
    with pytest.raises(FileExistsError, match="changed since"):
        shared_pipe.save_pretrained(directory)
    assert read_all_files(directory) == original_files


@pytest.mark.parametrize("component_class", [DisFlow, FlowFormer, FrameFusion, RaftFlow, RepaintMasker])
def test_conflicting_user_file_aborts_component_save(tmp_path, component_class):
    (tmp_path / "config.json").write_text("user data")
    component = component_class()
    for save in (component.save_pretrained, component.save_config):
        with pytest.raises(FileExistsError, match=r"config\.json"):
            save(tmp_path)
    assert read_all_files(tmp_path) == {tmp_path / "config.json": b"user data"}


def test_component_overwrites_only_unmodified_weights(tmp_path):
    model, weights = RaftFlow(), tmp_path / "diffusion_pytorch_model.safetensors"
    for _ in range(2):
        model.save_pretrained(tmp_path)
    weights.write_bytes(b"trained")
    with pytest.raises(FileExistsError, match="changed since"):
        model.save_pretrained(tmp_path)
    assert weights.read_bytes() == b"trained"
    model.save_pretrained(tmp_path / "shards", max_shard_size="15MB")
    with pytest.raises(FileExistsError, match="would be loaded instead"):
        model.save_pretrained(tmp_path / "shards")


def test_user_readme_and_unrelated_files_are_preserved(shared_pipe, tmp_path):
    user_files = {tmp_path / "README.md": "Mon café".encode("cp1252"), tmp_path / "train.py": b"user data"}
    for path, data in user_files.items():
        path.write_bytes(data)
    with pytest.warns(UserWarning, match="no model card is written"):
        shared_pipe.save_pretrained(tmp_path)
    assert user_files.items() < read_all_files(tmp_path).items()


def test_saved_pipeline_can_be_modified_and_saved_to_same_directory(saved_directory, tmp_path):
    directory = shutil.copytree(saved_directory, tmp_path / "copy")
    card_path = directory / "README.md"
    card_path.write_text(card_path.read_text("utf-8") + "\nUser text.\n", "utf-8")
    pipe = VideoControlNetPipeline.from_pretrained(directory, default_guidance_scale=3.0)
    pipe.save_pretrained(directory)
    assert VideoControlNetPipeline.from_pretrained(directory).config.default_guidance_scale == 3
    text = card_path.read_text("utf-8")
    assert text.count("User text.") == text.count("# VideoControlNet") == text.count("Made by VideoControlNet") == 1


def test_pipeline_saved_without_checksums_loads():
    pipe = VideoControlNetPipeline.from_pretrained(CHECKOUT / "tests" / "data" / "version_1" / "pipeline")
    assert (type(pipe.flow), type(pipe.masker), type(pipe.fusion)) == (DisFlow, RepaintMasker, FrameFusion)


def test_stale_shards_abort_save(shared_pipe, tmp_path):
    shared_pipe.save_pretrained(tmp_path, max_shard_size="50KB")
    with pytest.raises(FileExistsError, match="would be loaded with this pipeline"):
        shared_pipe.save_pretrained(tmp_path)


def test_lora_aborts_save_until_fused(reference_frames, tmp_path):
    pipe = make_tiny_pipeline()
    pipe.load_lora_weights(save_lora(tmp_path / "lora"))
    pipe.load_textual_inversion({"emb_params": torch.randn(3, TEXT_EMBEDDING_SIZE)}, token="Ink")
    lora_frames = translate_tiny_clip(pipe).astype(int)
    with pytest.raises(ValueError, match=r"has a LoRA.*fuse_lora"):
        pipe.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    pipe.save_pretrained(tmp_path / "saved")
    fused_frames = translate_tiny_clip(VideoControlNetPipeline.from_pretrained(tmp_path / "saved"))
    assert np.abs(fused_frames - lora_frames).mean() < 0.1 < 1 < np.abs(reference_frames - lora_frames).mean()


def test_ip_adapter_aborts_save_until_unloaded(reference_frames, tmp_path):
    pipe = make_tiny_pipeline()
    layers = [pipe.unet.get_submodule(name.removesuffix(".processor")) for name in pipe.unet.attn_processors]
    attention_weights = {
        f"{index}.to_{letter}_ip.weight": torch.randn(layers[index].inner_dim, TEXT_EMBEDDING_SIZE)
        for index in range(1, len(layers), 2)  # the cross-attention layers
        for letter in "kv"
    }
    projection = {
        "proj.weight": torch.randn(4 * TEXT_EMBEDDING_SIZE, 8),
        "proj.bias": torch.zeros(4 * TEXT_EMBEDDING_SIZE),
    }
    projection |= {"norm.weight": torch.ones(TEXT_EMBEDDING_SIZE), "norm.bias": torch.zeros(TEXT_EMBEDDING_SIZE)}
    pipe.unet._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": attention_weights}])
    with pytest.raises(ValueError, match="IP-Adapter"):
        pipe.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    pipe.unload_ip_adapter()
    pipe.save_pretrained(tmp_path / "saved")
    reloaded = VideoControlNetPipeline.from_pretrained(tmp_path / "saved")
    assert np.abs(translate_tiny_clip(reloaded).astype(int) - reference_frames).mean() < 0.1
