"""Inpainting, image-to-image and editing pipelines from diffusers as painters."""
