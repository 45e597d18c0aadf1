"""Image operations with no dependency on video or diffusion code."""
