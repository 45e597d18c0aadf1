"""VideoControlNet (Hu and Xu, 2023; arXiv:2307.14073) as a diffusers pipeline."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import PIL.Image
import torch
from diffusers import (
    AutoencoderKL,
    ControlNetModel,
    ModelMixin,
    MultiControlNetModel,
    SchedulerMixin,
    StableDiffusionControlNetInpaintPipeline,
    UNet2DConditionModel,
)
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from diffusers.utils import BaseOutput, replace_example_docstring
from torch import Tensor
from transformers import (
    BaseImageProcessor,
    CLIPImageProcessor,
    CLIPTextModel,
    CLIPTokenizer,
    CLIPVisionModelWithProjection,
    PreTrainedModel,
)

from videocontrolnet.components.compat import get_execution_device
from videocontrolnet.components.diffusion.conditioning import align_conditioning_frames, infer_conditions
from videocontrolnet.components.diffusion.controlnet_painter import ControlNetPainter
from videocontrolnet.components.diffusion.denoiser import get_controlnets
from videocontrolnet.components.diffusion.denoising_loop import DenoisingInterrupted, DenoisingMixin
from videocontrolnet.components.diffusion.options import GenerationOptions, split_stream_options
from videocontrolnet.components.diffusion.prompts import VideoPrompt
from videocontrolnet.components.engine.propagate import propagate_with_config
from videocontrolnet.components.flow.estimator import FlowEstimator
from videocontrolnet.components.footage.output_size import OutputSize
from videocontrolnet.components.footage.source_frames import (
    DEFAULT_MAX_AREA,
    align_to_frame_numbers,
    check_image_count,
    check_video,
)
from videocontrolnet.components.hub.families import SDXL_UNSUPPORTED_MESSAGE
from videocontrolnet.components.hub.loading import LoadingMixin
from videocontrolnet.components.hub.weightless_components import DisFlow, FrameFusion, RepaintMasker
from videocontrolnet.components.ops.images import to_tensor
from videocontrolnet.components.propagation.output import Checkpoint, OutputFrame
from videocontrolnet.components.propagation.presets import Preset, get_preset
from videocontrolnet.components.user_keyframes.roles import Role

EXAMPLE_DOC_STRING = """
        Examples:
            ```py
            >>> import torch
            >>> from videocontrolnet import VideoControlNetPipeline, open_video

            >>> pipe = VideoControlNetPipeline.from_template("demo")
            >>> frames = pipe(open_video("input.mp4"), "ink sketch", generator=torch.manual_seed(0)).frames[0]
            >>> frames[-1].save("last.png")
            ```
"""
OUTPUT_CONVERTERS: dict[str, tuple[Callable[[np.ndarray], Any], Callable[[list[Any]], Any]]] = {
    # By `output_type`: a function that converts one frame, and one that stacks frames into a batch of one clip.
    "pil": (PIL.Image.fromarray, lambda frames: [frames]),
    "np": (lambda image: image / np.float32(255), lambda frames: np.stack(frames)[None]),
    "pt": (lambda image: to_tensor(image, "cpu")[0], lambda frames: torch.stack(frames)[None]),
}


@dataclass
class VideoControlNetOutput(BaseOutput):
    """
    Args:
        frames: A batch of one clip: nested lists of PIL images, or [1,F,H,W,3] or [1,F,3,H,W] in [0, 1].
        frame_types: "I", "P" or "B" per frame.
    """

    frames: list[list[PIL.Image.Image]] | np.ndarray | Tensor
    frame_types: str


class VideoControlNetPipeline(LoadingMixin, DenoisingMixin, StableDiffusionControlNetInpaintPipeline):
    """Translates a video by generating keyframes with Stable Diffusion and propagating them by optical flow.

    The first frame of a shot (I) is generated entirely. Later keyframes (P) are warped from earlier ones and inpainted
    where the prediction fails. The frames between keyframes (B) are fused from both neighbors, without diffusion.

    Args:
        unet: With 4 input channels, or 9 for an inpainting checkpoint.
        flow: A `FlowEstimator`. None selects OpenCV's DIS.
        masker: A `RepaintMasker`. None selects the preset's values.
        fusion: A `FrameFusion`. None selects the preset's values.
        depth_estimator, depth_processor: A transformers inverse depth model, for the condition "depth".
        conditions: One condition per ControlNet, joined by "+", such as "canny" or "canny+depth". None infers them
            from the ControlNets' names.
        default_guidance_scale: Used when a call omits `guidance_scale`.
        lcm_lora: The Hub id or directory of the LoRA for the preset "fast". None selects that of Stable Diffusion 1.5
            if the UNet is compatible.
    """

    _optional_components: ClassVar = [
        *StableDiffusionControlNetInpaintPipeline._optional_components,
        *("flow", "masker", "fusion", "depth_estimator", "depth_processor"),
    ]
    model_cpu_offload_seq = "text_encoder->image_encoder->unet->vae->safety_checker"
    _exclude_from_cpu_offload: ClassVar = ["safety_checker", "flow"]
    _callback_tensor_inputs: ClassVar = ["latents", "prompt_embeds"]

    # A component with a default value could not be overridden in `DiffusionPipeline.from_pretrained`.
    def __init__(
        self,
        vae: AutoencoderKL,
        text_encoder: CLIPTextModel,
        tokenizer: CLIPTokenizer,
        unet: UNet2DConditionModel,
        controlnet: ControlNetModel | list[ControlNetModel] | MultiControlNetModel,
        scheduler: SchedulerMixin,
        safety_checker: StableDiffusionSafetyChecker,
        feature_extractor: CLIPImageProcessor,
        image_encoder: CLIPVisionModelWithProjection,
        flow: ModelMixin | SchedulerMixin,
        masker: SchedulerMixin,
        fusion: SchedulerMixin,
        depth_estimator: PreTrainedModel,
        depth_processor: BaseImageProcessor,
        conditions: str | None = None,
        default_guidance_scale: float = 7.5,
        lcm_lora: str | None = None,
        requires_safety_checker: bool = True,
    ) -> None:
        if unet.config.addition_embed_type == "text_time":
            raise ValueError(SDXL_UNSUPPORTED_MESSAGE)
        super().__init__(
            *(vae, text_encoder, tokenizer, unet, controlnet, scheduler, safety_checker, feature_extractor),
            image_encoder=image_encoder,
            requires_safety_checker=requires_safety_checker,
        )
        self.register_modules(
            flow=flow or DisFlow(),
            masker=masker or RepaintMasker(),
            fusion=fusion or FrameFusion(),
            depth_estimator=depth_estimator,
            depth_processor=depth_processor,
        )
        conditions = conditions or infer_conditions(self.controlnet)
        self.register_to_config(conditions=conditions, default_guidance_scale=default_guidance_scale, lcm_lora=lcm_lora)

    # These members, with `flow`, `components` and `stream`, implement the `Backend` protocol.
    default_strength = GenerationOptions.strength

    @property
    def fingerprint_settings(self) -> list[Any]:
        return [self.config.conditions, self.config.default_guidance_scale]

    @property
    def pipeline_name(self) -> str:
        return type(self).__name__

    @property
    def execution_device(self) -> torch.device:
        return get_execution_device(self)

    @property
    def denoiser_dtype(self) -> torch.dtype:
        return self.unet.dtype

    @property
    def controlnet_count(self) -> int:
        return len(get_controlnets(self))

    def supports_feature(self, feature: str) -> bool:
        return True

    @replace_example_docstring(EXAMPLE_DOC_STRING)
    def __call__(
        self,
        video: Iterable[Any],
        prompt: VideoPrompt = None,
        *,
        height: int | None = None,
        width: int | None = None,
        preset: str | Preset = "balanced",
        shot_prompts: Sequence[str] | None = None,
        negative_prompt: str | None = None,
        prompt_embeds: Tensor | None = None,
        negative_prompt_embeds: Tensor | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        strength: float = 1.0,
        eta: float = 0.0,
        generator: torch.Generator | list[torch.Generator] | None = None,
        latents: Tensor | None = None,
        conditions: Any = None,
        conditioning_frames: Any = None,
        controlnet_conditioning_scale: float | Sequence[float] = 1.0,
        control_guidance_start: float | Sequence[float] = 0.0,
        control_guidance_end: float | Sequence[float] = 1.0,
        ip_adapter_image: Any = None,
        cross_attention_kwargs: dict[str, Any] | None = None,
        callback_on_step_end: Callable[..., dict[str, Any]] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        cuda_graphs: bool = False,
        keyframes: Mapping[int, Any] | None = None,
        roles: Mapping[int, Role] | None = None,
        layer_only: bool = False,
        gop_size: int | None = None,
        repair: float | None = None,
        mask: Any = None,
        mask_feather: int = 1,
        repaint_at: Collection[int] = (),
        max_area: int = DEFAULT_MAX_AREA,
        flow: FlowEstimator | None = None,
        masker: RepaintMasker | None = None,
        fusion: FrameFusion | None = None,
        device: torch.device | str | None = None,
        shots: Collection[int] | None = None,
        records: bool = False,
        resume: Checkpoint | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
    ) -> VideoControlNetOutput | tuple[Any, str]:
        """Translate a complete clip. Use `stream` for a video that does not fit in memory.

        Args:
            video: Any iterable of PIL images or arrays, an [F,H,W,3] array or an [F,3,H,W] tensor.
            prompt: Text of any length, or {frame: text}, where a new text fades in over the 12 frames before its index.
            height: The output height; by default, the input's.
            width: The output width. If only one of `height` and `width` is set, the aspect ratio is preserved.
            preset: "balanced", "fast", "paper" or a `Preset`.
            shot_prompts: Instead of `prompt`, one text per shot; the last applies to all remaining shots.
            negative_prompt: Has no effect if `guidance_scale` is 1 or less.
            prompt_embeds: Instead of `prompt`, its embedding, [1,T,C].
            negative_prompt_embeds: Instead of `negative_prompt`, its embedding.
            num_inference_steps: Denoising steps per keyframe. If None, the preset selects them and may replace DDIM.
            guidance_scale: The classifier-free guidance weight; by default, `default_guidance_scale`.
            strength: Below 1, denoising starts from the source frame and preserves more of its colors.
            eta: DDIM's η. Other schedulers ignore it.
            generator: The source of all noise.
            latents: The initial noise of every keyframe. Disables overscan.
            conditions: Overrides the pipeline's: a name, a function of a PIL frame, or a list with one per ControlNet.
            conditioning_frames: Precomputed conditions, one per frame. For several ControlNets, a list of such
                sequences, with None where the condition is to be computed.
            controlnet_conditioning_scale: One weight for all ControlNets, or one per ControlNet.
            control_guidance_start: The fraction of the steps at which the ControlNets start, in the same format.
            control_guidance_end: The fraction of the steps at which they stop.
            ip_adapter_image: The style reference for a loaded IP-Adapter.
            cross_attention_kwargs: Passed to the attention processors, such as `{"scale": 0.8}` for a LoRA.
            callback_on_step_end: Called as `(pipe, step, timestep, tensors)`, and returns the tensors to replace.
                `step` restarts at 0 for every keyframe and batch of repairs. "latents" has one row per repair, and
                "prompt_embeds" one per guidance branch.
            callback_on_step_end_tensor_inputs: The keys of `tensors`: "latents", "prompt_embeds" or both.
            cuda_graphs: Replay denoising steps as CUDA graphs, unless a callback, a hook or offloading is active.
            keyframes: Finished images by frame index. They are reproduced exactly and propagated in both directions.
                An image with transparency is a layer, composited over the output.
            roles: The `role` of each exported frame of an earlier run, when those frames are passed as `keyframes`.
            layer_only: Return only the layers, with alpha, and generate nothing.
            gop_size: The keyframe interval within a shot, in frames. None selects the preset's.
            repair: A cap on the mean fraction of each frame that is inpainted between keyframes, spent on the worst
                errors first. 0 disables repairs. By default there is no cap.
            mask: One image, or one per frame. White is edited and black keeps the source.
            mask_feather: The feather radius of the mask's edge, in pixels.
            repaint_at: Indices of frames that are regenerated entirely, with a cross-fade over the previous 12.
            max_area: The processing resolution, in pixels. Larger frames are downsampled for flow and generation.
            flow: Overrides the pipeline's flow estimator for this call.
            masker: Overrides its `RepaintMasker`.
            fusion: Overrides its `FrameFusion`.
            device: The device for warping, masks and fusion; by default, that of the models.
            shots: The numbers of the shots to translate, from 0; all by default.
            records: For `stream`: attach a `record` to every keyframe, which enables its `checkpoint()`.
            resume: A keyframe's `checkpoint()`. Only the frames after it are translated.
            output_type: "pil", "np" or "pt".
            return_dict: If False, return the two output fields as a tuple.

        Examples:

        Returns:
            A `VideoControlNetOutput`, whose `frames[0]` is the clip.
        """
        stream = self.stream(
            video=video,
            prompt=prompt,
            height=height,
            width=width,
            preset=preset,
            shot_prompts=shot_prompts,
            negative_prompt=negative_prompt,
            prompt_embeds=prompt_embeds,
            negative_prompt_embeds=negative_prompt_embeds,
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            strength=strength,
            eta=eta,
            generator=generator,
            latents=latents,
            conditions=conditions,
            conditioning_frames=conditioning_frames,
            controlnet_conditioning_scale=controlnet_conditioning_scale,
            control_guidance_start=control_guidance_start,
            control_guidance_end=control_guidance_end,
            ip_adapter_image=ip_adapter_image,
            cross_attention_kwargs=cross_attention_kwargs,
            callback_on_step_end=callback_on_step_end,
            callback_on_step_end_tensor_inputs=callback_on_step_end_tensor_inputs,
            cuda_graphs=cuda_graphs,
            keyframes=keyframes,
            roles=roles,
            layer_only=layer_only,
            gop_size=gop_size,
            repair=repair,
            mask=mask,
            mask_feather=mask_feather,
            repaint_at=repaint_at,
            max_area=max_area,
            flow=flow,
            masker=masker,
            fusion=fusion,
            device=device,
            shots=shots,
            records=records,
            resume=resume,
            output_type=output_type,
        )
        outputs, frame_types = [], ""
        for frame in stream:
            outputs.append(frame.output)
            frame_types += frame.kind
        frames = OUTPUT_CONVERTERS[output_type][1](outputs) if outputs else [[]]
        return VideoControlNetOutput(frames, frame_types) if return_dict else (frames, frame_types)

    @torch.no_grad()
    def stream(self, video: Iterable[Any], prompt: VideoPrompt = None, **options: Any) -> Iterator[OutputFrame]:
        """Lazily yield frames with `.index`, `.kind`, `.image` (uint8 [H,W,3]) and `.output` (in `output_type`).

        `options` are the keyword arguments of `__call__`, except `return_dict`.

        Examples:
            ```py
            >>> from videocontrolnet import VideoControlNetPipeline, open_video, write_video

            >>> pipe = VideoControlNetPipeline.from_template("demo")
            >>> video = open_video("input.mp4")
            >>> write_video("output.mp4", pipe.stream(video, "ink sketch"), like=video)
            ```
        """
        config, options = split_stream_options(options)
        controls = align_conditioning_frames(video, options.pop("conditioning_frames", None), self.controlnet_count)
        generation = GenerationOptions(conditioning_frames=controls, **options)
        if (output_type := generation.output_type) not in OUTPUT_CONVERTERS:
            raise ValueError(
                f"`output_type` must be 'pil', 'np' or 'pt', got {output_type!r}. B-frames have no latents."
            )
        if unknown := sorted(set(generation.callback_tensor_names) - set(self._callback_tensor_inputs)):
            raise ValueError(
                f"`callback_on_step_end_tensor_inputs` must be in {self._callback_tensor_inputs}, got {unknown}."
            )
        preset, size = get_preset(config.preset), OutputSize(generation.height, generation.width)
        painter = ControlNetPainter(self, prompt, generation, preset)
        config = replace(
            config,
            painter=painter,
            preset=replace(preset, blind_painter=painter.traits.is_illumination_invariant),
            flow=config.flow or self.flow,
            masker=config.masker or self.masker,
            fusion=config.fusion or self.fusion,
            device=config.device or self.execution_device,
        )
        frame_count = len(video) if isinstance(video, Sized) else None
        if size.height or size.width:  # resizing discards the video's frame numbers and length, so use them first
            check_video(video)
            mask = align_to_frame_numbers(video, config.mask, are_masks=True)
            check_image_count(mask, video, "masks")
            config = replace(config, keyframes=align_to_frame_numbers(video, config.keyframes), mask=mask)
            video = map(size.resize_input, video)
        return self._convert_frames(propagate_with_config(video, config), frame_count, size, output_type)

    def _convert_frames(
        self, frames: Iterator[OutputFrame], frame_count: int | None, size: OutputSize, output_type: str
    ) -> Iterator[OutputFrame]:
        self._interrupt = False
        try:
            with self.progress_bar(total=frame_count or float("inf")) as progress:
                for frame in frames:
                    progress.update(frame.index + 1 - progress.n)
                    image = size.resize_output(frame.image)
                    yield replace(frame, image=image, output=OUTPUT_CONVERTERS[output_type][0](image))
                    if self.interrupt:
                        return
        except DenoisingInterrupted:
            return
        finally:
            self.maybe_free_model_hooks()
