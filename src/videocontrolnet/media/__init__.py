"""Decoding and encoding of video, audio and image files."""
