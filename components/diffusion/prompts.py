"""Prompt schedules, and the encoding of prompts that exceed CLIP's token limit."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..compat import get_execution_device

VideoPrompt = str | Mapping[int, str] | None  # one text, or texts by start frame
EMBEDDING_NAMES = ("prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds")


class ClipPromptEncoder(Protocol):
    """A Stable Diffusion or SDXL pipeline."""

    tokenizer: Any
    maybe_convert_prompt: Callable[[str, Any], str]
    encode_prompt: Callable[..., tuple[Tensor, ...]]


class PromptSchedule:
    """One prompt, prompts by start frame, or prompts by shot, where the last applies to all remaining shots."""

    def __init__(self, prompt: VideoPrompt | Sequence[str], by_shot: Sequence[str] | None) -> None:
        if isinstance(prompt, list | tuple):
            if len(prompt) != 1:
                raise ValueError(
                    f"`prompt` cannot be a batch, got {len(prompt)} prompts. "
                    "To change the prompt within a video, pass {frame: text} or `shot_prompts`."
                )
            prompt = prompt[0]
        self._by_shot = [by_shot] if isinstance(by_shot, str) else by_shot
        self._by_frame: Mapping[int, Any] = prompt if isinstance(prompt, Mapping) else {0: prompt or ""}
        if not all(isinstance(start, int) for start in self._by_frame) or min(self._by_frame, default=None) != 0:
            raise ValueError(f"The keys of `prompt` must be frame indices that start at 0, got {list(self._by_frame)}.")
        for text in self._by_shot or self._by_frame.values():
            if not isinstance(text, str):
                raise ValueError(f"A prompt must be a string, got {text!r}.")

    @property
    def change_indices(self) -> list[int]:
        """The frame indices at which the prompt changes."""
        pairs = itertools.pairwise(sorted(self._by_frame.items()))
        return [index for (_, previous_text), (index, text) in pairs if text != previous_text]

    def get_prompt(self, frame_index: int, shot_number: int) -> str:
        if self._by_shot:
            return self._by_shot[min(shot_number, len(self._by_shot) - 1)]
        return self._by_frame[max(start for start in self._by_frame if start <= frame_index)]


def expand_inversions(prompt: str | list[str], tokenizer: Any) -> str | list[str]:
    """Expand multi-vector textual inversion tokens in `prompt`: "token" becomes "token token_1 token_2".

    Matching is case-insensitive, like CLIP's tokenizer. diffusers misses tokens that contain an uppercase letter.
    """
    if isinstance(prompt, list):
        return [str(expand_inversions(text, tokenizer)) for text in prompt]
    added_tokens = {token.lower() for token in tokenizer.added_tokens_encoder}

    def expand_token(match: re.Match[str]) -> str:
        candidates = (f"{match[0].lower()}_{number}" for number in itertools.count(1))
        return " ".join([match[0], *itertools.takewhile(added_tokens.__contains__, candidates)])

    longest_first = sorted(added_tokens, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), expand_token, prompt, flags=re.IGNORECASE)


def is_within_token_limit(pipe: ClipPromptEncoder, text: str) -> bool:
    tokens = pipe.tokenizer(pipe.maybe_convert_prompt(text, pipe.tokenizer), verbose=False).input_ids
    return len(tokens) <= pipe.tokenizer.model_max_length


def split_prompt(pipe: ClipPromptEncoder, text: str) -> list[str]:
    """Split `text` into chunks within the token limit: between words, or inside a word that exceeds the limit."""
    chunks = [""]
    for word in re.findall(r"\S+\s*", text):
        for fragment in [word] if is_within_token_limit(pipe, word) else word:
            if is_within_token_limit(pipe, chunks[-1] + fragment):
                chunks[-1] += fragment
            else:
                chunks.append(fragment)
    return [chunk.strip() for chunk in chunks]


def embed_prompts(
    pipe: ClipPromptEncoder, prompt: str, negative_prompt: str | None, lora_scale: float | None
) -> dict[str, Tensor]:
    """Return embeddings by argument name. Chunks are concatenated to [1,77·N,C]; pooled embeddings use the first."""
    chunks = itertools.zip_longest(split_prompt(pipe, prompt), split_prompt(pipe, negative_prompt or ""), fillvalue="")
    options = {"device": get_execution_device(pipe), "num_images_per_prompt": 1, "do_classifier_free_guidance": True}
    encoded = [
        pipe.encode_prompt(positive, negative_prompt=negative, lora_scale=lora_scale, **options)
        for positive, negative in chunks
    ]
    return {
        name: embeddings[0] if "pooled" in name else torch.cat(embeddings, dim=1)
        for name, embeddings in zip(EMBEDDING_NAMES, zip(*encoded, strict=True), strict=False)
    }
