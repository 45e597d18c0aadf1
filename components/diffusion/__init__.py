"""Stable Diffusion with ControlNets as a painter, and the code that all diffusion painters have in common."""
