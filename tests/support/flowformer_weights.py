"""The untrained weights, seeded by key, with which the official FlowFormer code computed the reference tensors."""

import functools
import math
import zlib

import numpy as np
import torch

from videocontrolnet import FlowFormer

UNUSED_SHAPES = {
    "context_encoder.svt.norm.weight": (1024,),
    "context_encoder.svt.norm.bias": (1024,),
    "memory_encoder.feat_encoder.svt.norm.weight": (1024,),
    "memory_encoder.feat_encoder.svt.norm.bias": (1024,),
    "memory_decoder.att.pos_emb.rel_height.weight": (319, 128),
    "memory_decoder.att.pos_emb.rel_width.weight": (319, 128),
}
GAIN_BY_SUFFIX = {
    "channel_convertor.weight": 0.125,
    "flow_head.conv2.weight": 0.25,
    "flow_head.conv2.bias": 0.25,
    "mask.2.weight": 8,
}
SCALED_MATRIX_SUFFIXES = ("latent_tokens", "patch_embeds.0.proj.weight", "ffn_with_coord.2.weight")


def _make_reference_tensor(key, shape):
    noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if key.endswith("gamma"):
        value = np.full(shape, 0.75)
    elif key.endswith("latent_tokens"):
        value = noise
    elif key.endswith("bias"):
        value = 0.1 * noise
    elif len(shape) == 1:
        value = 1 + 0.1 * noise
    else:
        value = noise / math.sqrt(math.prod(shape[1:]))
    gain = next((gain for suffix, gain in GAIN_BY_SUFFIX.items() if key.endswith(suffix)), 1)
    return torch.from_numpy(value * gain).float()


@functools.cache
def _make_unscaled_weights():
    with torch.device("meta"):
        shapes = {key: tuple(value.shape) for key, value in FlowFormer().state_dict().items()}
    weights = {key: _make_reference_tensor(key, shape) for key, shape in (shapes | UNUSED_SHAPES).items()}
    positions = torch.arange(160)
    return weights | {"memory_decoder.att.pos_emb.rel_ind": positions - positions[:, None] + 159}


def make_reference_weights(*, small_activations=False):
    """Return all 410 tensors of a checkpoint. `small_activations` scales them to expose a wrong layer norm eps."""

    def is_scaled(key, value):
        return small_activations and (
            key.endswith(SCALED_MATRIX_SUFFIXES) or (value.ndim == 1 and not key.endswith("gamma"))
        )

    return {key: value / 128 if is_scaled(key, value) else value for key, value in _make_unscaled_weights().items()}


def write_checkpoint(path, weights=None):
    """Write the official format if `path` ends in .pth, otherwise ptlflow's. Return `path`."""
    weights = make_reference_weights() if weights is None else weights
    if path.suffix == ".pth":
        torch.save({f"module.{key}": value for key, value in weights.items()}, path)
    else:
        torch.save({"state_dict": weights, "hyper_parameters": {"train_size": [432, 960]}}, path)
    return path
