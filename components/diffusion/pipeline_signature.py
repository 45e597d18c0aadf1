"""The arguments and behavior of a diffusers pipeline, derived from its class before any weights are downloaded."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..ops.images import scale_to_area

# Substrings of class names, for properties that a signature does not reveal.
EDITOR_NAMES = ("Edit", "Kontext", "Flux2", "Pix2Pix")
IMAGE_LIST_PIPELINE_NAMES = ("Flux2Pipeline", "Flux2KleinPipeline", "Flux2KleinKV", "QwenImageEditPlus")
# The classes that treat lists of inputs as a batch, and the options that apply equally to all of its rows.
BATCH_PIPELINE_PATTERN = r"StableDiffusion(XL)?(ControlNet)?(Img2Img|Inpaint)Pipeline"
BATCH_SAFE_OPTIONS = {
    *("num_inference_steps", "strength", "guidance_scale", "eta", "negative_prompt", "cross_attention_kwargs"),
    *("ip_adapter_image", "callback_on_step_end"),
}
IMG2IMG_STRENGTH = 0.6  # without a ControlNet, only starting from the source preserves its structure
DISTILLED_OPTIONS = {"num_inference_steps": 4, "guidance_scale": 1.0}  # the class's defaults are the teacher model's
PER_CONTROLNET_ARGUMENTS = {"controlnet_conditioning_scale", "control_guidance_start", "control_guidance_end"}
# Values that have no effect, and which a form submits for unmodified fields. Every pipeline tolerates them.
NEUTRAL_ARGUMENT_VALUES = {"negative_prompt": "", "guidance_scale": 1, "strength": 1}
TRANSFORMER_NATIVE_SIDE = 1024
MIN_CELL_SIZE = 8  # many pipelines require multiples of 8 regardless of their VAE


@dataclass(frozen=True)
class PipelineSignature:
    class_names: tuple[str, ...]  # in method resolution order
    defaults: dict[str, Any]  # of every parameter of `__call__`
    supports_lora: bool

    @classmethod
    def from_class(cls, pipeline_class: type) -> Self:
        defaults: dict[str, Any] = {}
        for base in pipeline_class.__mro__:
            if "__call__" in vars(base):
                _, *parameters = inspect.signature(base.__call__).parameters.values()
                defaults = {
                    parameter.name: parameter.default
                    for parameter in parameters
                    if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
                } | defaults
                if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
                    break  # without **kwargs, the base classes' parameters are unreachable
        names = tuple(base.__name__ for base in pipeline_class.__mro__)
        return cls(names, defaults, hasattr(pipeline_class, "load_lora_weights"))

    def accepts(self, argument: str) -> bool:
        return argument in self.defaults

    def supports_feature(self, feature: str, model_index: Mapping[str, Any]) -> bool:
        """See `Backend.supports_feature`."""
        if feature == "guidance_scale":
            return self.accepts(self.guidance_argument) and not model_index.get("is_distilled")
        return self.supports_lora if feature == "lora" else self.accepts(feature)

    def supports_batches(self, options: Mapping[str, Any]) -> bool:
        """Whether a call with `options` can generate several independent images. A subclass may not."""
        return (
            re.fullmatch(BATCH_PIPELINE_PATTERN, self.class_names[0]) is not None
            and options.keys() <= BATCH_SAFE_OPTIONS | PER_CONTROLNET_ARGUMENTS
            and not isinstance(options.get("negative_prompt"), list)
            and not hasattr(options.get("callback_on_step_end"), "tensor_inputs")  # diffusers' callbacks assume one row
        )

    def check_accepts_image(self) -> None:
        is_image_a_condition = self.accepts("controlnet_conditioning_scale") and not self.accepts("control_image")
        if not self.accepts("image") or is_image_a_condition:
            raise ValueError(f"{self.class_names[0]} is not an inpainting, image-to-image or editing pipeline.")

    @property
    def is_editor(self) -> bool:
        """Whether `image` conditions the model, rather than only initializing the latents."""
        return not self.accepts("strength") or self._matches_name(*EDITOR_NAMES)

    @property
    def accepts_image_list(self) -> bool:
        """Whether `image` may be a list whose later entries are reference images."""
        return self._matches_name(*IMAGE_LIST_PIPELINE_NAMES)

    @property
    def guidance_argument(self) -> str:
        """Qwen ignores `guidance_scale`, which it reserves for guidance-distilled models."""
        is_ignored = self.accepts("true_cfg_scale") and self.defaults.get("guidance_scale") is None
        return "true_cfg_scale" if is_ignored else "guidance_scale"

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Qwen's editors resize their input to a fixed area, and zoom if the output has a different size."""
        if not self._matches_name("QwenImageEdit"):
            return shape
        return tuple(32 * round(side / 32) for side in scale_to_area(shape, TRANSFORMER_NATIVE_SIDE**2))

    def resolve_call_options(self, options: dict[str, Any], *, is_distilled: bool) -> dict[str, Any]:
        """Validate `options`, and add defaults where the pipeline's are unsuitable for video frames."""
        options = {self.guidance_argument if key == "guidance_scale" else key: value for key, value in options.items()}
        if unknown := [f"`{name}`" for name in options if not self.accepts(name)]:
            raise ValueError(f"{self.class_names[0]} does not accept {', '.join(unknown)}.")
        if is_distilled and (scale := options.get("guidance_scale", 1)) > 1:
            raise ValueError(f"`guidance_scale` must be at most 1 for a distilled model, got {scale}.")
        for name in PER_CONTROLNET_ARGUMENTS & options.keys():  # diffusers requires a float, or a list for several
            values = np.ravel(options[name]).astype(float).tolist()
            options[name] = values[0] if len(values) == 1 else values
        defaults: dict[str, Any] = {
            "strength": 1.0 if self.is_editor or self.accepts("control_image") else IMG2IMG_STRENGTH,
            "controlnet_conditioning_scale": 1.0,  # the output must align with the source to follow its flow
            **(DISTILLED_OPTIONS if is_distilled else {}),
        }
        if (self.defaults | options).get("true_cfg_scale", 1) > 1:
            defaults["negative_prompt"] = " "  # guidance is disabled without a negative prompt
        return {name: value for name, value in defaults.items() if self.accepts(name)} | options

    def _matches_name(self, *substrings: str) -> bool:
        return any(substring in name for substring in substrings for name in self.class_names)


def get_latent_cell_size(pipe: object) -> int:
    """Return the side, in pixels, of a latent cell or transformer token. Sizes and masks are multiples of it."""
    if not hasattr(pipe, "vae_scale_factor"):
        return 1
    return max(MIN_CELL_SIZE, pipe.vae_scale_factor * (2 if hasattr(pipe, "transformer") else 1))


def get_native_side(pipe: object) -> int | None:
    """Return the side, in pixels, of the model's training resolution, or None for an unknown architecture."""
    if hasattr(pipe, "unet") and hasattr(pipe, "vae_scale_factor"):
        return int(np.min(pipe.unet.config.sample_size)) * pipe.vae_scale_factor
    return TRANSFORMER_NATIVE_SIDE if hasattr(pipe, "transformer") else None
