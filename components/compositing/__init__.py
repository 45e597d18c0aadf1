"""The stage after generation: upscaling, the detail of user keyframes, retouches and layers."""
