"""Chunked attention for MPS, which has no fused kernel: one layer's scores at 960×540 would take 4.3 GB."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compat import get_execution_device

MAX_ATTENTION_SCORES = 2**26  # per chunk: 256 MB in float32


def limit_attention_memory(pipe: object) -> AbstractContextManager[Any]:
    is_mps = torch.backends.mps.is_available() and str(get_execution_device(pipe)).startswith("mps")
    return ChunkedAttention() if is_mps else nullcontext()


class ChunkedAttention(TorchFunctionMode):
    """diffusers' attention slicing replaces the attention processors, including an IP-Adapter's, and overflows fp16."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = function is F.scaled_dot_product_attention
        return (_compute_chunked_attention if is_attention else function)(*args, **kwargs or {})


def _compute_chunked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Queries are independent, so the result is exact. Causal attention occurs only on short text and is not split."""
    length = query.shape[-2]
    chunk_size = length if is_causal else max(1, MAX_ATTENTION_SCORES // (math.prod(query.shape[:-2]) * key.shape[-2]))
    chunks = []
    for rows in (slice(start, start + chunk_size) for start in range(0, length, chunk_size)):
        mask = attn_mask if attn_mask is None or attn_mask.shape[-2] == 1 else attn_mask[..., rows, :]
        chunks.append(
            F.scaled_dot_product_attention(query[..., rows, :], key, value, mask, dropout_p, is_causal, **options)
        )
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, dim=-2)
