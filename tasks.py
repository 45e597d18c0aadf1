"""Install into .venv, and run the demonstration or the checks. It needs only Python, on Linux, macOS or Windows."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent
VENV = CHECKOUT / os.environ.get("VENV", ".venv")
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PREFERRED_PYTHON = "python" + (CHECKOUT / ".python-version").read_text("utf-8").strip()
TEST_ENVIRONMENT = {
    "PYTHONUTF8": "1",
    # The pytest workers already occupy every core.
    "OMP_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # By default, glibc returns large blocks to the kernel, so that every new tensor causes page faults.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}


def run_module(module: str, *arguments: str, **environment: str) -> None:
    if status := subprocess.call([str(PYTHON), "-m", module, *arguments], cwd=CHECKOUT, env=os.environ | environment):
        sys.exit(status)


def install_requirement(requirement: str, marker_path: Path) -> None:
    if marker_path.exists() and marker_path.stat().st_mtime >= (CHECKOUT / "pyproject.toml").stat().st_mtime:
        return
    if not PYTHON.exists():
        subprocess.run(
            [shutil.which(PREFERRED_PYTHON) or sys.executable, "-m", "venv", str(VENV)], cwd=CHECKOUT, check=True
        )
    run_module("pip", "install", "--editable", requirement)
    marker_path.touch()


def run_demo() -> None:
    install_requirement(".", VENV / ".installed")
    run_module("videocontrolnet", "demo")


def run_checks() -> None:
    install_requirement(".[dev]", VENV / ".installed-dev")
    run_module("ruff", "check")
    run_module("ruff", "format", "--check")
    # mypy finds modules by their directories, so it checks the package in the wheel's layout.
    run_module(
        "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--upgrade", "--target", "build/wheel", "."
    )
    run_module("mypy", "build/wheel/videocontrolnet", "benchmarks", "training", "tasks.py")
    parallel = ("--numprocesses", "auto", "--maxprocesses", "4", "--dist", "loadgroup", "--no-loadscope-reorder")
    run_module("pytest", *parallel, **TEST_ENVIRONMENT)


if __name__ == "__main__":
    tasks = {"demo": run_demo, "test": run_checks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    selected_task = tasks[parser.parse_args().task]
    if sys.version_info < (3, 13) and not shutil.which(PREFERRED_PYTHON):
        sys.exit(f"This is Python {sys.version.split()[0]}. Install {PREFERRED_PYTHON}, and run this again with it.")
    selected_task()
