"""A diffusers pipeline as a painter."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from diffusers import DiffusionPipeline

from ..compat import get_execution_device
from ..diffusion.attention_memory import limit_attention_memory
from ..diffusion.conditioning import (
    Condition,
    ControlInput,
    DepthComponents,
    infer_conditions,
    make_annotator,
    parse_control_inputs,
)
from ..diffusion.crop import Crop
from ..diffusion.painter import (
    DiffusionPainter,
    GenerationFailure,
    GenerationResult,
    PreparedRequest,
    compute_refinement_schedule,
    draw_random_seed,
    select_results,
)
from ..diffusion.pipeline_signature import PipelineSignature, get_latent_cell_size, get_native_side
from ..diffusion.prompts import EMBEDDING_NAMES, PromptSchedule, VideoPrompt, embed_prompts, is_within_token_limit
from ..flow.registration import align_image
from ..hub.library_warnings import suppress_library_warnings
from ..hub.templates import DEPTH_MODEL, load_depth
from ..ops.images import resize_image, scale_to_area, to_image
from ..propagation.inpaint_mask import InpaintMasker
from ..propagation.painter import PainterTraits, PaintRequest

# The painter sets these for every image.
RESERVED_CALL_ARGUMENTS = (
    *("image", "mask_image", "control_image", "height", "width", "generator", "latents", "padding_mask_crop"),
    *("output_type", "return_dict", "num_images_per_prompt"),
)
PER_IMAGE_ARGUMENTS = {
    "image",
    "mask_image",
    "control_image",
    "generator",
    "prompt",
    "negative_prompt",
    *EMBEDDING_NAMES,
}


class DiffusersPainter(DiffusionPainter):
    """A painter for `propagate` that runs a diffusers inpainting, image-to-image or editing pipeline.

    An image depends only on the seed and the request, so previews and resumed runs match an uninterrupted run.
    Calling it with a request returns a frame, and with a list of requests a list of frames.

    Args:
        pipe: The pipeline, on its target device.
        prompt: Text, or {frame: text}, where a new text fades in over the 12 frames before its index.
        shot_prompts: Instead of `prompt`, one text per shot; the last applies to all remaining shots.
        condition: The ControlNet's input: a name such as "canny", a function of a PIL frame, or a list with one entry
            per ControlNet. By default it is inferred from the ControlNets' names.
        conditioning_frames: Precomputed conditions, one per frame. For several ControlNets, a list of such
            sequences, with None where the condition is to be computed.
        depth: A transformers inverse depth model and its processor. By default, "depth" downloads Depth Anything.
        seed: By default, drawn from torch's global generator.
        native_area: Images below half this area are upsampled to it. By default, the model's training resolution.
        overscan: Pixels generated beyond the frame and discarded, because models produce artifacts at the border.
        options: Passed to every pipeline call, such as `num_inference_steps`, `strength` or `negative_prompt`.

    Raises:
        ValueError: The pipeline does not accept an input image, or one of `options`.
    """

    def __init__(
        self,
        pipe: DiffusionPipeline,
        prompt: VideoPrompt = None,
        *,
        shot_prompts: Sequence[str] | None = None,
        condition: Condition | Sequence[Condition] | None = None,
        conditioning_frames: Any = None,
        depth: DepthComponents | None = None,
        seed: int | None = None,
        native_area: int | None = None,
        overscan: int = 24,
        **options: Any,
    ) -> None:
        signature, device = PipelineSignature.from_class(type(pipe)), get_execution_device(pipe)
        signature.check_accepts_image()
        is_unet_inpainting = signature.accepts("mask_image") and hasattr(pipe, "unet")
        if is_unet_inpainting and pipe.vae.config.get("latents_mean") is not None:
            raise ValueError(f"{type(pipe).__name__} does not support a VAE with `latents_mean`, such as Playground's.")
        if (prompt is None) == (not shot_prompts):
            raise ValueError("Pass exactly one of `prompt` and `shot_prompts`.")
        if reserved := [name for name in options if name in RESERVED_CALL_ARGUMENTS]:
            raise ValueError(f"`{reserved[0]}` is set by the painter. Use `seed` or `native_area` instead.")
        self._pipe, self._signature, self._prompts = pipe, signature, PromptSchedule(prompt, shot_prompts)
        is_distilled = getattr(pipe, "config", {}).get("is_distilled", False)
        self._options = signature.resolve_call_options(options, is_distilled=is_distilled)
        self._native_side = (get_native_side(pipe) or 0) if native_area is None else math.isqrt(native_area)
        self._overscan = 0 if signature.is_editor else overscan  # an editor would treat mirrored borders as content
        # A CPU generator makes the noise independent of the device.
        generator = torch.Generator().manual_seed(draw_random_seed() if seed is None else seed)
        controls = self._parse_controls(condition, conditioning_frames)
        if depth is None and any(control.condition == "depth" and control.frames is None for control in controls):
            estimator, processor = load_depth(DEPTH_MODEL, torch.float32, {}).values()
            depth = estimator.to(device), processor
        annotators = [make_annotator(control, device, depth) for control in controls]
        super().__init__(annotators, InpaintMasker(), generator, fresh_noise=True)
        ignores_source = self._options.get("strength") == 1 and not signature.is_editor
        has_reference_argument = signature.accepts("image_reference") and "image_reference" not in options
        self.traits = PainterTraits(
            is_aligned=True,
            is_illumination_invariant=ignores_source and all(control.is_illumination_invariant for control in controls),
            takes_reference=has_reference_argument or signature.accepts_image_list,
            min_repair_cost=float(signature.is_editor),
            repaint_at=self._prompts.change_indices,
            accepts_batches=True,
        )
        # With several ControlNets, a list of control images has one entry per ControlNet.
        self._is_multi_controlnet = hasattr(getattr(pipe, "controlnet", None), "nets")
        self._can_batch = signature.supports_batches(self._options) and not self._is_multi_controlnet

    def _parse_controls(self, condition: Any, frames: Any) -> list[ControlInput]:
        if not self._signature.accepts("control_image"):
            if condition is not None or frames is not None:
                name = type(self._pipe).__name__
                raise ValueError(f"{name} has no ControlNet and does not accept `condition` or `conditioning_frames`.")
            return []
        controlnet = getattr(self._pipe, "controlnet", None)  # None if the denoiser has a built-in control input
        if condition is None:
            condition = infer_conditions(controlnet) if controlnet is not None and frames is None else "canny"
        return parse_control_inputs("condition", condition, frames, len(getattr(controlnet, "nets", [controlnet])))

    def _select_crop(self, request: PaintRequest) -> Crop:
        cell_size = get_latent_cell_size(self._pipe)
        crop = Crop.from_mask(request.edit, native_side=self._native_side, cell_size=cell_size, overscan=self._overscan)
        # An editor needs the full scene to follow its instruction.
        return crop.restrict_to_repair(request.mask) if request.is_repair and not self._signature.is_editor else crop

    def _compose_initial_image(self, request: PaintRequest) -> np.ndarray:
        if self._signature.is_editor:  # it must not apply its edit to pixels that are already edited
            use_source = request.mask if self._signature.accepts("mask_image") else np.ones_like(request.mask)
        else:
            use_source = request.holes if self._options["strength"] < 1 else np.zeros_like(request.mask)
        return np.where(use_source[..., None], request.source, request.canvas)

    def _run_model(self, batch: list[PreparedRequest]) -> list[GenerationResult]:
        sampling_arguments = self._build_sampling_arguments(batch[0])
        calls = [self._build_image_arguments(prepared) | sampling_arguments for prepared in batch]
        results = self._call_pipeline(_merge_call_arguments(calls) if len(calls) > 1 else calls[0])[: len(batch)]
        for index, (prepared, result) in enumerate(zip(batch, results, strict=True)):
            if not isinstance(result, GenerationFailure):
                # Some pipelines return a different resolution, and editors shift and rescale the content.
                results[index] = align_image(resize_image(result, prepared.image.shape), prepared.image)
        return results

    def _call_pipeline(self, arguments: dict[str, Any]) -> list[GenerationResult]:
        with limit_attention_memory(self._pipe), suppress_library_warnings():
            output = self._pipe(**arguments)
        finite_flags = [bool(np.isfinite(np.asarray(image)).all()) for image in output.images]
        return select_results(output.images, finite_flags, getattr(output, "nsfw_content_detected", None))

    def _build_image_arguments(self, prepared: PreparedRequest) -> dict[str, Any]:
        height, width = self._signature.compute_output_shape(prepared.image.shape[:2])
        # A PIL image cannot represent the −1 that marks masked pixels for an inpainting ControlNet.
        controls = [image if image.min() < 0 else PIL.Image.fromarray(to_image(image)) for image in prepared.conditions]
        arguments: dict[str, Any] = {
            "image": PIL.Image.fromarray(prepared.image),
            "mask_image": PIL.Image.fromarray(prepared.mask[0, 0].numpy() * np.uint8(255)),
            "control_image": controls if self._is_multi_controlnet else next(iter(controls), None),
            "height": height,
            "width": width,
            "generator": prepared.generator,
            "output_type": "np",  # preserves NaN
            # Without these two, Kontext uses different input and output resolutions.
            "max_area": height * width,
            "_auto_resize": False,
        }
        if (reference := prepared.request.reference) is not None and self.traits.takes_reference:
            shape = min(reference.shape[:2], scale_to_area(reference.shape, prepared.image[..., 0].size))
            # The pipeline would center-crop it to a multiple of the cell size.
            arguments["image_reference"] = PIL.Image.fromarray(prepared.crop.pad_image(resize_image(reference, shape)))
            if self._signature.accepts_image_list:
                arguments["image"] = [arguments["image"], arguments["image_reference"]]
        return {name: value for name, value in arguments.items() if self._signature.accepts(name)}

    def _build_sampling_arguments(self, prepared: PreparedRequest) -> dict[str, Any]:
        pipe, signature, options = self._pipe, self._signature, dict(self._options)
        if prepared.is_refinement and not signature.is_editor and signature.accepts("num_inference_steps"):
            steps, strength = (signature.defaults | options)["num_inference_steps"], options["strength"]
            options["num_inference_steps"], options["strength"] = compute_refinement_schedule(steps, strength)
        prompt, negative_prompt = prepared.prompt, options.pop("negative_prompt", None)
        texts = {"prompt": prompt} | ({} if negative_prompt is None else {"negative_prompt": negative_prompt})
        uses_clip = all(hasattr(pipe, name) for name in ("unet", "encode_prompt", "maybe_convert_prompt"))
        if not uses_clip or all(is_within_token_limit(pipe, text) for text in texts.values()):
            return options | texts
        lora_scale = (options.get("cross_attention_kwargs") or {}).get("scale")
        return options | embed_prompts(pipe, prompt, negative_prompt, lora_scale)  # diffusers would truncate the text


def _merge_call_arguments(calls: list[dict[str, Any]]) -> dict[str, Any]:
    """Combine the arguments of single-image calls into those of one batched call."""
    merged = dict(calls[0])
    for name in PER_IMAGE_ARGUMENTS & merged.keys():
        values = [arguments[name] for arguments in calls]
        merged[name] = torch.cat(values) if isinstance(values[0], torch.Tensor) else values
    return merged
