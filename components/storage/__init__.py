"""Atomic writes, the overwrite policy, checksum trailers, weights manifests and the spool. Imports no torch."""
