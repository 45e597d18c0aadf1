"""Hierarchical B-frames: planned on the source, and then rendered with the painter."""
