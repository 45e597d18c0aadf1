"""The LCM-LoRA of the preset "fast". It is not registered as an adapter, so the user's adapter settings ignore it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from accelerate import init_empty_weights
from diffusers import DiffusionPipeline, UNet2DConditionModel
from torch import Tensor, nn

from ..compat import copy_tensors, get_execution_device, unwrap_compiled_model

LCM_LORA = "latent-consistency/lcm-lora-sdv1-5"


class LoraLayer(NamedTuple):
    name: str  # of the UNet layer to whose output `scale` · up(down(input)) is added
    down: nn.Linear | nn.Conv2d
    up: nn.Linear | nn.Conv2d
    scale: float


_LORA_CACHE: WeakKeyDictionary[nn.Module, dict[str, list[LoraLayer]]] = WeakKeyDictionary()


def load_lcm_lora(pipe: DiffusionPipeline) -> list[LoraLayer]:
    """Return the layers of the pipeline's LCM-LoRA, cached per UNet, or an empty list if the model has none."""
    config = pipe.unet.config
    is_sd_1 = config.cross_attention_dim == 768 and list(config.block_out_channels) == [320, 640, 1280, 1280]
    source = pipe.config.lcm_lora or (LCM_LORA if is_sd_1 else None)
    if source is None:
        return []
    cache = _LORA_CACHE.setdefault(pipe.unet, {})
    if source not in cache:
        cache[source] = _read_lora_layers(pipe, source)
    for layer in cache[source]:
        for factor in (layer.down, layer.up):
            factor.to(get_execution_device(pipe), pipe.unet.dtype)
    return cache[source]


def _read_lora_layers(pipe: DiffusionPipeline, source: str) -> list[LoraLayer]:
    """diffusers parses every LoRA format but loads only into a UNet, so it is given an uninitialized one."""
    try:
        weights, alphas, metadata = pipe.lora_state_dict(
            source, weight_name="pytorch_lora_weights.safetensors", return_lora_metadata=True
        )
    except OSError as error:
        raise OSError(f"Could not fetch {source}, which the preset 'fast' requires. Use --preset balanced.") from error
    with torch.random.fork_rng(devices=[]):
        with init_empty_weights():
            empty_unet = type(unwrap_compiled_model(pipe.unet)).from_config(pipe.unet.config)
        empty_unet.to_empty(device="cpu")  # pages that are never written use no physical memory
        pipe.load_lora_into_unet(weights, alphas, empty_unet, "lcm", metadata=metadata, low_cpu_mem_usage=True)
    layers = [
        LoraLayer(name, layer.lora_A["lcm"], layer.lora_B["lcm"], layer.scaling["lcm"])
        for name, layer in empty_unet.requires_grad_(False).named_modules()
        if hasattr(layer, "lora_A")
    ]
    if not layers:
        raise ValueError(f"{source} contains no LoRA weights for this model's UNet.")
    return layers


@contextmanager
def merge_lora_weights(unet: UNet2DConditionModel, layers: list[LoraLayer]) -> Iterator[None]:
    """No cost per step. Weights change in place, as CUDA graphs read them by address, and are restored exactly."""
    weights = [unet.get_submodule(layer.name).weight for layer in layers]
    with torch.inference_mode():
        originals = [weight.clone() for weight in weights]
    try:
        with torch.inference_mode():
            for weight, layer in zip(weights, layers, strict=True):
                delta = layer.up.weight.flatten(1) @ layer.down.weight.flatten(1)
                weight.add_(delta.view(weight.shape), alpha=layer.scale)
        yield
    finally:
        with torch.inference_mode():
            copy_tensors(weights, originals)


@contextmanager
def register_lora_hooks(unet: UNet2DConditionModel, layers: list[LoraLayer]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:

            def add_delta(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor, layer: LoraLayer = layer) -> Tensor:
                return output.add(layer.up(layer.down(inputs[0].to(output.device))), alpha=layer.scale)

            stack.enter_context(unet.get_submodule(layer.name).register_forward_hook(add_delta))
        yield
