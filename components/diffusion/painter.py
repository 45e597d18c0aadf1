"""The base class of the painters that run a diffusion model."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import Enum
from itertools import batched
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from ..ops.images import as_rgb, to_image, to_tensor
from ..propagation.inpaint_mask import InpaintMasker
from ..propagation.painter import PainterTraits, PaintRequest
from .conditioning import Annotator
from .crop import Crop
from .prompts import PromptSchedule

MAX_GENERATION_ATTEMPTS = 3
MIN_BATCH_AREA = 512 * 512  # pixels; the limit for small frames, which fits any GPU that runs Stable Diffusion
REFINEMENT_STRENGTH = 0.6  # for regenerating warped pixels: preserves their colors and replaces their texture
MIN_REFINEMENT_STEPS = 4  # refinement halves the step count, but not below this


class PaintingError(RuntimeError):
    """Every attempt to generate a frame produced non-finite values or was blocked by the safety checker."""


class GenerationFailure(Enum):
    NON_FINITE = (
        "The model produced NaN or infinite values for frame {index} in {attempts} attempts. The likely cause is a "
        "half-precision overflow: load it in bfloat16 or float32 (--dtype), or lower the guidance or LoRA scale."
    )
    BLOCKED = (
        "The safety checker blocked frame {index} in {attempts} attempts. Change the prompt or the seed. If this is a "
        "false positive and your use permits it, load the pipeline with safety_checker=None (--no-safety-checker)."
    )


GenerationResult = np.ndarray | GenerationFailure


class PreparedRequest(NamedTuple):
    """The model's inputs for one request, at the resolution of `crop`."""

    request: PaintRequest
    crop: Crop
    image: np.ndarray  # the initial image, uint8 [h,w,3]
    mask: Tensor  # bool [1,1,h,w], aligned to latent cells
    holes: Tensor  # the subset of `mask` that is denoised from the first step; the rest joins at REFINEMENT_STRENGTH
    conditions: list[Tensor]  # one [1,3,h,w] per ControlNet
    prompt: str
    generator: torch.Generator
    is_retry: bool = False

    @property
    def is_refinement(self) -> bool:
        """Whether denoising starts from the warped pixels, with `compute_refinement_schedule`."""
        return self.request.is_repair or not self.request.holes.any()

    @property
    def batch_key(self) -> Hashable:
        """Requests with equal keys have the same shape, prompt, schedule and sequence of random draws."""
        return self.image.shape, self.prompt, self.request.is_repair, self.is_refinement, bool(self.holes.all())


class DiffusionPainter(ABC):
    """A frame's noise depends only on the initial state of `generator` and on the frame's offset within its shot.

    Previews, resumed runs and multi-process runs therefore match a single uninterrupted run.
    """

    traits: PainterTraits
    _prompts: PromptSchedule
    _can_batch = True  # if False, `_run_model` receives one request at a time

    def __init__(
        self, annotators: Sequence[Annotator], masker: InpaintMasker, generator: torch.Generator, *, fresh_noise: bool
    ) -> None:
        self._annotators, self._masker, self._fresh_noise = annotators, masker, fresh_noise
        self._generator_device, self._generator_state = generator.device, generator.get_state()

    @overload
    def __call__(self, requests: PaintRequest) -> np.ndarray: ...

    @overload
    def __call__(self, requests: Sequence[PaintRequest]) -> list[np.ndarray]: ...

    @torch.no_grad()
    def __call__(self, requests: PaintRequest | Sequence[PaintRequest]) -> np.ndarray | list[np.ndarray]:
        """Return a frame for a request, or a list of frames for a list. Batching changes only the rounding."""
        prepared = list(map(self._prepare_request, requests if isinstance(requests, Sequence) else [requests]))
        frames = {}
        for indices in self._split_into_batches(prepared):
            for index, result in zip(indices, self._run_model([prepared[index] for index in indices]), strict=True):
                image = self._retry_on_failure(prepared[index], result)
                frames[index] = prepared[index].crop.paste_view(image, prepared[index].request.canvas)
        return [frames[index] for index in range(len(prepared))] if isinstance(requests, Sequence) else frames[0]

    def _split_into_batches(self, requests: list[PreparedRequest]) -> Iterator[tuple[int, ...]]:
        """Yield the indices of the requests in every batch."""
        groups = defaultdict(list)
        for index, prepared in enumerate(requests):
            groups[prepared.batch_key].append(index)
        for indices in groups.values():
            first = requests[indices[0]]  # a batch has at most a keyframe's area, so that it needs no more VRAM
            max_area = max(MIN_BATCH_AREA, math.prod(first.crop.shape))
            batch_size = max(1, max_area // first.mask.numel()) if self._can_batch else 1
            yield from batched(indices, batch_size, strict=False)

    def _retry_on_failure(self, prepared: PreparedRequest, result: GenerationResult) -> np.ndarray:
        """`result` is that of the first attempt. Further attempts run unbatched."""
        for _ in range(MAX_GENERATION_ATTEMPTS - 1):
            if isinstance(result, GenerationFailure):
                [result] = self._run_model([prepared._replace(is_retry=True)])
        if isinstance(result, GenerationFailure):
            raise PaintingError(result.value.format(index=prepared.request.index, attempts=MAX_GENERATION_ATTEMPTS))
        return result

    def _prepare_request(self, request: PaintRequest) -> PreparedRequest:
        crop = self._select_crop(request)
        image = crop.extract_view(self._compose_initial_image(request))
        mask, holes = self._compute_cell_mask(crop, request.mask), self._compute_cell_mask(crop, request.holes)
        conditions = [annotate(request, crop, mask) for annotate in self._annotators]
        if conditions:
            request.notes["condition"] = crop.paste_view(to_image(conditions[0]), np.zeros_like(request.canvas))
        prompt = self._prompts.get_prompt(request.index, request.shot.number)
        return PreparedRequest(request, crop, image, mask, holes, conditions, prompt, self._make_generator(request))

    def _compute_cell_mask(self, crop: Crop, mask: np.ndarray) -> Tensor:
        """Crop a bool [H,W] mask and expand it to latent cells, bool [1,1,h,w]. Subsampling would drop thin regions."""
        pixels, size = to_tensor(crop.extract_view(mask * np.uint8(255)), "cpu") > 0, crop.cell_size
        return self._masker.compute_latent_mask(pixels, size).repeat_interleave(size, 2).repeat_interleave(size, 3)

    def _make_generator(self, request: PaintRequest) -> torch.Generator:
        generator = torch.Generator(self._generator_device).set_state(self._generator_state)
        # A pan is inpainted strip by strip, so identical noise at the same coordinates would produce bands.
        if self._fresh_noise and not np.array_equal(request.holes, request.edit):
            generator.manual_seed(draw_random_seed(generator) + request.index - request.shot.start)
        return generator

    @abstractmethod
    def _select_crop(self, request: PaintRequest) -> Crop: ...

    @abstractmethod
    def _compose_initial_image(self, request: PaintRequest) -> np.ndarray:
        """Combine `request.canvas` and `request.source` into the uint8 [H,W,3] frame that the model starts from."""

    @abstractmethod
    def _run_model(self, batch: list[PreparedRequest]) -> list[GenerationResult]:
        """Make one attempt per request, with noise from its `generator`. A result has the shape of its `image`."""


def select_results(
    images: Iterable[Any], finite_flags: Sequence[bool], blocked_flags: Sequence[bool] | None
) -> list[GenerationResult]:
    """Convert the model's `images` to uint8 [H,W,3], and replace those that are non-finite or blocked."""
    results: list[GenerationResult] = []
    for index, image in enumerate(images):
        if not finite_flags[index]:
            results.append(GenerationFailure.NON_FINITE)
        elif blocked_flags is not None and blocked_flags[index]:
            results.append(GenerationFailure.BLOCKED)
        else:
            results.append(as_rgb(image))
    return results


def draw_random_seed(generator: torch.Generator | None = None) -> int:
    """Draw from `generator`, or from torch's global CPU generator."""
    return int(torch.randint(2**62, (), generator=generator, device=None if generator is None else generator.device))


def compute_refinement_schedule(steps: int, strength: float) -> tuple[int, float]:
    """Derive the step count and strength of a refinement from those of a full frame. At least one step runs."""
    steps = max(steps // 2, min(steps, MIN_REFINEMENT_STEPS))
    return steps, max(min(strength, REFINEMENT_STRENGTH), min(1, 1.5 / steps))
