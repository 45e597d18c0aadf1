"""The demonstration model's tokenizer, and random training prompts."""

import string

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer

from .styles import STYLES

SYNONYMS = {
    "ink sketch": ("ink", "sketch", "ink drawing", "pencil sketch"),
    "neon lights": ("neon", "neon light", "neon glow"),
    "blueprint": ("technical blueprint",),
    "watercolor": ("watercolour", "watercolor painting", "watercolour painting"),
    "oil painting": ("oil", "oil paint"),
    "stained glass": ("stained glass window",),
}
COMMON_WORDS = (
    *("a", "an", "the", "of", "in", "on", "at", "and", "with", ",", "style", "detailed", "beautiful", "video"),
    *("man", "woman", "car", "city", "street", "night", "swan", "water", "black", "white", "red", "blue"),
)


def build_tokenizer() -> CLIPTokenizer:
    """CLIP's tokenizer with merges for the known words only; other words are split into characters."""
    phrases = [*STYLES, *(name for names in SYNONYMS.values() for name in names), *COMMON_WORDS]
    merges: dict[tuple[str, str], None] = {}
    for word in " ".join(phrases).split():
        letters = [*word[:-1], f"{word[-1]}</w>"]
        merges |= dict.fromkeys(("".join(letters[:end]), letters[end]) for end in range(1, len(letters)))
    alphabet = [letter + suffix for suffix in ("", "</w>") for letter in sorted(ByteLevel.alphabet())]
    tokens = dict.fromkeys([*alphabet, *map("".join, merges), "<|startoftext|>", "<|endoftext|>"])
    return CLIPTokenizer({token: token_id for token_id, token in enumerate(tokens)}, list(merges), model_max_length=77)


def sample_prompt(rng: np.random.Generator, style: str | None) -> str:
    """Return a random prompt that contains `style` or a synonym, or no style if `style` is None."""
    words = [
        rng.choice(COMMON_WORDS) if rng.random() < 0.7 else "".join(rng.choice(list(string.ascii_lowercase), 5))
        for _ in range(rng.choice([0, 0, 0, 2, 4, 8, 14]))
    ]
    if style is not None:
        words.insert(rng.integers(len(words) + 1), style if rng.random() < 0.6 else rng.choice(SYNONYMS[style]))
    return " ".join(words)
