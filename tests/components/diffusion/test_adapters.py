"""The LCM-LoRA, its interaction with user LoRAs, and textual inversions."""

import numpy as np
import pytest
import torch
from diffusers import LCMScheduler
from safetensors.torch import save_file

from benchmarks.paired_clips import make_paired_clips
from tests.support.tiny import TEXT_EMBEDDING_SIZE, make_tiny_pipeline, save_lora

FRAME = make_paired_clips(1, size=(48, 32))[0]


def generate_frame(pipe, **options):
    options |= {"preset": "fast", "num_inference_steps": 2, "output_type": "np"}
    return pipe(FRAME, "ink", generator=torch.manual_seed(0), **options).frames


@pytest.fixture
def lcm_lora(tmp_path):
    """A LoRA in the published LCM-LoRA's format: kohya key names, an alpha below the rank, and convolutions."""
    weights = {}
    for name, layer in make_tiny_pipeline().unet.named_modules():
        if name.endswith(("to_q", "to_out.0", "conv1")):
            key, (outputs, *inputs) = "lora_unet_" + name.replace(".", "_"), layer.weight.shape
            weights[f"{key}.lora_down.weight"] = torch.randn(4, *inputs)
            weights[f"{key}.lora_up.weight"] = torch.randn(outputs, 4, *[1] * (len(inputs) - 1))
            weights[f"{key}.alpha"] = torch.tensor(0.5)
    save_file(weights, tmp_path / "pytorch_lora_weights.safetensors")
    return tmp_path


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_fast_preset_matches_diffusers_lora_adapter(lcm_lora, is_offloaded):
    reference_pipe = make_tiny_pipeline()
    reference_pipe.load_lora_weights(lcm_lora)
    reference_pipe.scheduler = LCMScheduler.from_config(reference_pipe.scheduler.config)
    pipe = make_tiny_pipeline(lcm_lora=str(lcm_lora))
    if is_offloaded:
        pipe.enable_model_cpu_offload(device="cpu:1")
    frames = generate_frame(pipe)
    assert np.abs(frames - generate_frame(reference_pipe)).max() < 1.5 / 255
    assert np.abs(frames - generate_frame(make_tiny_pipeline(scheduler=reference_pipe.scheduler))).max() > 20 / 255
    assert not is_offloaded or pipe._offload_device == torch.device("cpu:1")


def test_lcm_lora_is_cached_and_weights_are_restored(lcm_lora):
    pipe = make_tiny_pipeline(lcm_lora=str(lcm_lora))
    before, first = {name: weight.clone() for name, weight in pipe.unet.state_dict().items()}, generate_frame(pipe)
    (lcm_lora / "pytorch_lora_weights.safetensors").unlink()
    assert np.array_equal(generate_frame(pipe), first)
    torch.testing.assert_close(pipe.unet.state_dict(), before, rtol=0, atol=0)


def test_lora_scale_affects_only_user_lora(lcm_lora, tmp_path):
    pipe = make_tiny_pipeline(lcm_lora=str(lcm_lora))
    pipe.load_lora_weights(save_lora(tmp_path / "user"), adapter_name="user")
    unscaled, scaled = generate_frame(pipe), generate_frame(pipe, cross_attention_kwargs={"scale": 0.5})
    pipe.set_adapters("user", 0.5)
    assert np.abs(scaled - generate_frame(pipe)).max() < 1.5 / 255 < np.abs(scaled - unscaled).max()


@pytest.mark.parametrize("token", ["EasyNegative", "<bad-hands>"])
def test_multi_vector_textual_inversion_is_case_insensitive(token):
    pipe = make_tiny_pipeline()
    pipe.load_textual_inversion({"emb_params": torch.randn(8, TEXT_EMBEDDING_SIZE)}, token=token)
    vectors = list(range(len(pipe.tokenizer) - 8, len(pipe.tokenizer)))
    for spelling in (token, token.lower(), token.upper()):
        tokens = pipe.tokenizer(pipe.maybe_convert_prompt(f"ink, {spelling}, oil", pipe.tokenizer)).input_ids
        assert [token_id for token_id in tokens if token_id in vectors] == vectors
