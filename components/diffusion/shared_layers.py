"""Runs a layer once where both guidance branches, or all denoising steps, would pass it the same input."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from ..compat import replace_attribute


@contextmanager
def deduplicate_layer_calls(models: Iterable[ModelMixin], batch_size: int) -> Iterator[None]:
    """Enter once per batch; weights must not change meanwhile. A compiled model would be recompiled."""
    with ExitStack() as stack:
        # Unlike a forward hook, a replaced `forward` can skip the layer's computation.
        for net in (net for model in models for net in getattr(model, "nets", [model])):
            for layer in _list_prompt_independent_layers(net):
                forward = partial(_run_first_branch, layer.forward, batch_size)
                stack.enter_context(replace_attribute(layer, "forward", forward))
            if (embedding := getattr(net, "controlnet_cond_embedding", None)) is not None:
                # The condition is constant across steps.
                cached_forward = lru_cache(maxsize=1)(partial(_run_first_branch, embedding.forward, batch_size))
                stack.enter_context(replace_attribute(embedding, "forward", cached_forward))
        yield


def _list_prompt_independent_layers(net: ModelMixin) -> list[nn.Module]:
    """These precede the first cross-attention, and include the costliest layer: self-attention at full resolution."""
    block = net.down_blocks[0]
    attentions = [transformer.transformer_blocks[0].attn1 for transformer in getattr(block, "attentions", [])[:1]]
    return [block.resnets[0], *(attention for attention in attentions if not attention.is_cross_attention)]


def _run_first_branch(forward: Callable[..., Tensor], batch_size: int, /, *inputs: Tensor, **options: Any) -> Tensor:
    """Compute the first `batch_size` rows, and repeat them for every guidance branch."""
    return torch.cat([forward(*(rows[:batch_size] for rows in inputs), **options)] * (len(inputs[0]) // batch_size))
