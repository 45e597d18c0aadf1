"""Lossless compression of engine checkpoints into safetensors files."""

import zlib
from collections.abc import Mapping

import numpy as np
from safetensors.numpy import load, save

ESCAPE = -128  # marks a delta that does not fit in int8


def pack_checkpoint(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Serialize `arrays`. int32 arrays are delta-encoded and deflated, as in PNG."""
    stored = {}
    for name, array in arrays.items():
        if array.dtype != np.int32:
            stored[name] = array
            continue
        deltas = np.diff(array.ravel(), prepend=np.int32(0))
        is_large = np.abs(deltas) >= -ESCAPE
        small_deltas = deltas.astype(np.int8)
        small_deltas[is_large] = ESCAPE
        stored[f"{name}:shape"] = np.array(array.shape)
        stored[f"{name}:small"] = _compress_array(small_deltas)
        stored[f"{name}:large"] = _compress_array(deltas[is_large])
    return save(stored)


def unpack_checkpoint(content: bytes) -> dict[str, np.ndarray]:
    stored = load(content)
    arrays = {name: array for name, array in stored.items() if ":" not in name}
    for name in (key.removesuffix(":shape") for key in stored if key.endswith(":shape")):
        deltas = np.frombuffer(zlib.decompress(stored[f"{name}:small"].data), np.int8).astype(np.int32)
        deltas[deltas == ESCAPE] = np.frombuffer(zlib.decompress(stored[f"{name}:large"].data), np.int32)
        arrays[name] = deltas.cumsum(dtype=np.int32).reshape(stored[f"{name}:shape"])
    return arrays


def _compress_array(array: np.ndarray) -> np.ndarray:
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)  # deltas have runs, but few repeated substrings
    return np.frombuffer(compressor.compress(array.data) + compressor.flush(), np.uint8)
