"""Differences between Linux, macOS and Windows. This module must not import the package."""

import os
import shutil
import sys

import pytest

CAN_FORK = sys.platform == "linux"  # macOS has fork(), but its system libraries are not fork-safe


def skip_or_fail(reason):
    """Skip the test for a missing dependency. CI provides every dependency, so there the test fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_program(name):
    return shutil.which(name) or skip_or_fail(f"needs {name} on PATH")


def create_symlink(path, target):
    try:
        path.symlink_to(target, (path.parent / target).is_dir())
    except OSError:
        skip_or_fail("needs symbolic links, which Windows allows only in Developer Mode")
    return path


def disable_mps():
    """Tests compare the command's pixels with CPU results, and no environment variable disables MPS."""
    if sys.platform == "darwin":
        import torch

        torch.accelerator.current_accelerator = lambda check_available=False: None
