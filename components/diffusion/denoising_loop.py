"""The denoising loop of `VideoControlNetPipeline`."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from diffusers.pipelines.controlnet.pipeline_controlnet_inpaint import retrieve_latents
from torch import Tensor

from ..ops.images import to_tensor
from .options import GenerationOptions
from .painter import REFINEMENT_STRENGTH, PreparedRequest, compute_refinement_schedule
from .samplers import Sampler, compute_noise_weights

# Stands for the diffusers pipeline. A second subclass of it in the flattened file would make the loader ambiguous.
_DenoisingBase: Any = object
NoisePredictor = Callable[..., Tensor]  # `predict_noise`, or a `StepGraphs`


class DenoisingInterrupted(Exception):
    """A callback set the pipeline's `_interrupt`."""


class ControlSchedule(NamedTuple):
    """The weight of one ControlNet, and the interval in which it is active, as fractions of the denoising steps."""

    scale: float
    start: float
    end: float

    def get_scale(self, step: int, step_count: int) -> float:
        return self.scale * (step / step_count >= self.start and (step + 1) / step_count <= self.end)


class DenoisingConfig(NamedTuple):
    options: GenerationOptions
    sampler: Sampler
    control_schedules: Sequence[ControlSchedule]
    image_embeds: list[Tensor] | None = None  # one per IP-Adapter, with the negative embedding first


class DenoisingMixin(_DenoisingBase):
    """Precedes `StableDiffusionControlNetInpaintPipeline` among the pipeline's base classes."""

    def denoise_latents(
        self,
        batch: Sequence[PreparedRequest],
        embeddings: Sequence[Tensor],
        config: DenoisingConfig,
        predict: NoisePredictor,
    ) -> Tensor:
        """Return the latents, [B,4,h,w], of requests with one `batch_key`.

        `embeddings` are the positive and the negative prompt embedding, both [1,T,C].
        """
        options, sampler, first, batch_size = config.options, config.sampler, batch[0], len(batch)
        generator = [prepared.generator for prepared in batch] if batch_size > 1 else first.generator
        device, dtype, (height, width) = self.execution_device, self.unet.dtype, first.image.shape[:2]
        steps, strength = sampler.steps, options.strength
        if first.is_refinement:
            steps, strength = compute_refinement_schedule(steps, strength)
        initial_noise = None if first.is_refinement or first.is_retry else options.latents
        self.scheduler.set_timesteps(steps)  # on the CPU, or every step would synchronize with the GPU
        timesteps = self.get_timesteps(steps, strength, device)[0] if strength < 1 else self.scheduler.timesteps
        # Callbacks may read and modify these.
        self._guidance_scale, self._num_timesteps = sampler.guidance_scale, len(timesteps)
        self._cross_attention_kwargs = options.cross_attention_kwargs

        # An inpainting UNet takes the unmasked region as extra channels. Otherwise it is restored after every step.
        is_inpainting_unet = self.unet.config.in_channels > self.vae.config.latent_channels
        restores_unmasked = not is_inpainting_unet and not bool(first.holes.all())
        image = 2 * torch.cat([to_tensor(prepared.image, device) for prepared in batch]) - 1
        mask = torch.cat([prepared.mask for prepared in batch]).to(device)
        holes = torch.cat([prepared.holes for prepared in batch]).to(device)
        latents, noise, *image_latents = self.prepare_latents(
            *(batch_size, self.vae.config.latent_channels, height, width, dtype, device, generator),
            latents=None if initial_noise is None else torch.cat([initial_noise.to(dtype)] * batch_size),
            image=image,
            timestep=timesteps[:1],
            is_strength_max=strength == 1,
            return_noise=True,
            return_image_latents=restores_unmasked,
        )
        constants: dict[str, Any] = {"mask_channels": (), "image_embeds": config.image_embeds}
        if is_inpainting_unet:
            arguments = (mask.float(), image * ~mask, batch_size, height, width, dtype, device, generator, False)
            constants["mask_channels"] = self.prepare_mask_latents(*arguments)

        @cache  # the condition embedding is cached by tensor identity, and a callback may change `repeat_count`
        def stack_conditions(repeat_count: int) -> list[Tensor]:
            per_controlnet = zip(*(prepared.conditions for prepared in batch), strict=True)
            return [torch.cat(images * repeat_count).to(device, self.controlnet.dtype) for images in per_controlnet]

        latent_mask = self.masker.compute_latent_mask(mask, self.vae_scale_factor)
        latent_holes = self.masker.compute_latent_mask(holes, self.vae_scale_factor)
        prompt_embeds = torch.cat([embeddings[1], embeddings[0]]) if self.do_classifier_free_guidance else embeddings[0]
        tensors, device_timesteps = {"prompt_embeds": prompt_embeds}, timesteps.float().to(device)
        step_options = self.prepare_extra_step_kwargs(generator, options.eta)

        for step, timestep in enumerate(timesteps):
            scales = [schedule.get_scale(step, len(timesteps)) for schedule in config.control_schedules]
            inputs = self.scheduler.scale_model_input(latents, timestep), device_timesteps[step]
            # A single request's condition broadcasts to both guidance branches.
            constants["conditions"] = stack_conditions(len(tensors["prompt_embeds"]) if batch_size > 1 else 1)
            prediction = predict(self, *inputs, tensors["prompt_embeds"], scales=scales, **constants)
            latents = self.scheduler.step(prediction, timestep, latents, **step_options, return_dict=False)[0]
            if restores_unmasked:
                image_weight, noise_weight = compute_noise_weights(self.scheduler, timesteps[step + 1 : step + 2])
                active = latent_holes if len(timesteps) - step > REFINEMENT_STRENGTH * steps else latent_mask
                latents = torch.where(active, latents, image_weight * image_latents[0] + noise_weight * noise)
            if options.callback_on_step_end is not None:
                tensors["latents"] = latents
                requested = {name: tensors[name] for name in options.callback_tensor_names}
                tensors |= options.callback_on_step_end(self, step, timestep, requested)
                latents = tensors["latents"]
            if self.interrupt:
                raise DenoisingInterrupted
        return latents

    def _encode_vae_image(self, image: Tensor, generator: torch.Generator | list[torch.Generator]) -> Tensor:
        """Given a list of generators, the inherited method would call the VAE once per image."""
        return self.vae.config.scaling_factor * retrieve_latents(self.vae.encode(image), generator)
