"""Parity of FlowFormer with tensors computed by the official implementation."""

import json
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file

from tests.support.flowformer_weights import make_reference_weights, write_checkpoint
from tests.support.paths import DATA
from videocontrolnet import FlowFormer
from videocontrolnet.components.flow.flowformer import cost_memory

EXCERPT_PATH = DATA / "flowformer_reference.safetensors"
TOLERANCE = 1e-4
TRACED_MODULES = {
    "context": "context_encoder.svt",
    "features": "memory_encoder.channel_convertor",
    "patches": "memory_encoder.cost_perceiver_encoder.patch_embed",
    "latents": "memory_encoder.cost_perceiver_encoder.input_layer",
    "memory": "memory_encoder.cost_perceiver_encoder",
    "readout": "memory_decoder.decoder_layer.cross_attend",
    "updates": "memory_decoder.update_block.flow_head",
}


def get_case_frames(reference, case):
    """Case names are keys of the reference file. "faint" is the case with small activations."""
    frames = [reference[f"{'even' if case == 'even' else 'padded'}.frame{number}"] / 255 for number in (1, 2)]
    if case == "faint":
        return [frame[..., :56, :112] for frame in frames]
    if case == "large":
        return [frame.repeat(1, 1, 3, 4)[..., :272, :480] for frame in frames]
    return frames


def trace_tensors(model, frames):
    """Run with the default settings, and return the intermediate tensors under their reference names."""
    outputs = defaultdict(list)
    for name, path in TRACED_MODULES.items():
        model.get_submodule(path).register_forward_hook(lambda _, __, output, name=name: outputs[name].append(output))
    flow = model.estimate(*frames)
    return {
        "context": outputs["context"][0],
        "features1": outputs["features"][0],
        "features2": outputs["features"][1],
        "cost_patches_every8": torch.cat(outputs["patches"])[::8],
        "latents_every8": torch.cat(outputs["latents"])[::8],
        "cost_memory": outputs["memory"][0],
        "cost_memory_every8": outputs["memory"][0][::8],
        "cost_readout_iter1": outputs["readout"][0],
        "flow_coarse_iter1": outputs["updates"][0],
        "flow_coarse_iter12": sum(outputs["updates"][:12]),
        "flow_coarse": sum(outputs["updates"]),
        "flow": flow,
    }


@pytest.fixture(scope="module")
def model_loader(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")

    def load_checkpoint(suffix, small_activations=False):
        weights = make_reference_weights(small_activations=small_activations)
        return FlowFormer.from_checkpoint(write_checkpoint(directory / f"weights{suffix}", weights))

    return load_checkpoint


@pytest.fixture(scope="module")
def traces():
    """Traced tensors by case. The excerpt and the full reference have the same inputs, so a case runs only once."""
    return {}


@pytest.fixture
def case_checker(model_loader, traces, monkeypatch):
    def check_against_reference(reference, case, tensor_count, subsample=lambda tensor: tensor):
        if case not in traces:
            if case in ("padded", "faint"):
                monkeypatch.setattr(cost_memory, "COSTS_PER_CHUNK", 6000)  # force chunking on these small grids
            model, frames = model_loader(".pth", small_activations=case == "faint"), get_case_frames(reference, case)
            traces[case] = trace_tensors(model, frames)
            if f"{case}.flow_iter1" in reference:
                traces[case]["flow_iter1"] = model.estimate(*frames, iterations=1)
        errors = {}
        for key, expected in reference.items():
            if key.startswith(f"{case}.") and "frame" not in key:
                actual = subsample(traces[case][key.removeprefix(f"{case}.")])
                assert actual.shape == expected.shape, key
                errors[key] = ((actual - expected).abs().max() / expected.abs().max()).item()
        print(f"{case}: {len(errors)} tensors, max relative error {max(errors.values()):.1e}")
        assert len(errors) == tensor_count
        assert all(error <= TOLERANCE for error in errors.values()), errors

    return check_against_reference


def subsample_like_excerpt(tensor):
    # 23 divides no dimension, so every channel, row and column is sampled.
    return tensor.flatten()[:: 23 if tensor.numel() > 10_000 else 1]


@pytest.mark.parametrize(("case", "tensor_count"), [("padded", 12), ("faint", 6)])
def test_tensors_match_reference_excerpt(case_checker, case, tensor_count):
    case_checker(load_file(EXCERPT_PATH), case, tensor_count, subsample_like_excerpt)


@pytest.mark.parametrize(("case", "tensor_count"), [("even", 9), ("padded", 12), ("faint", 6), ("large", 3)])
def test_tensors_match_full_reference(case_checker, case, tensor_count, shared):
    case_checker(load_file(shared / "flowformer/reference.safetensors"), case, tensor_count)


def test_official_and_ptlflow_formats_load_identical_models(model_loader):
    official, ptlflow = model_loader(".pth"), model_loader(".ckpt")
    assert official.config == ptlflow.config
    torch.testing.assert_close(official.state_dict(), ptlflow.state_dict(), rtol=0, atol=0)


def test_keys_and_shapes_match_published_checkpoint(shared):
    published = json.loads((shared / "flowformer/manifest.json").read_text())["tensors"]
    shapes = {key: list(value.shape) for key, value in make_reference_weights().items()}
    assert shapes == {key: entry["shape"] for key, entry in published.items()}


def test_layer_norms_not_covered_by_reference_have_expected_eps():
    with torch.device("meta"):
        model = FlowFormer()
    assert [model.get_submodule(TRACED_MODULES[name]).norm1.eps for name in ("latents", "readout")] == [1e-5, 1e-5]
