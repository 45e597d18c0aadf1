"""Subcommand dispatch and error reporting. Subcommands import their dependencies lazily."""

import errno
import gc
import glob
import json
import math
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..jobs.errors import is_out_of_memory
from ..jobs.settings import Job
from .options import UsageError, build_parser
from .terminal import log_message, open_progress_bar, redirect_warnings

OUT_OF_MEMORY_HINTS = {
    "translate": "Try a smaller --size (such as 640x360), --offload, --dtype float16, --flow dis or --gop-size 10.",
    "propagate": "Try a smaller --size (such as 640x360), --flow dis or --gop-size 10.",
}


def run_program() -> int:
    """The process entry point. At the default threshold, garbage collection during imports takes seconds."""
    gc.set_threshold(20_000)
    return main()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    command = ""
    try:
        options = vars(build_parser().parse_args(arguments))
        command = options.pop("command")
        with redirect_warnings():
            COMMANDS[command](**options)
    except KeyboardInterrupt:
        log_message(f"Interrupted. {_get_resume_hint(command)}")
        return 130
    except Exception as error:
        if (message := _format_error(error, command)) is None:
            raise  # an unexpected error is a bug, and its report needs the traceback
        log_message(f"error: {message}")
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _get_resume_hint(command: str) -> str:
    return "Run the same command again to resume." if COMMANDS.get(command) is _run_jobs else ""


def _format_error(error: Exception, command: str) -> str | None:
    if is_out_of_memory(error):
        return f"out of memory. {OUT_OF_MEMORY_HINTS.get(command, 'Close other programs, or try --device cpu.')}"
    if isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"the disk is full ({message}). Free some space. {_get_resume_hint(command)}"
        return message
    # PaintingError is matched by name, because importing it would import torch.
    is_expected = isinstance(error, ValueError | ImportError) or type(error).__name__ == "PaintingError"
    return str(error) if is_expected else None


def _run_jobs(sources: list[Path], output: Path, **settings: Any) -> None:
    sources = [path for source in sources for path in _expand_wildcards(source)]
    first_job = Job(sources[0], output, **settings)

    from ..jobs.batch import open_batch, run_batch
    from ..jobs.listener import Listener
    from ..jobs.process_group import ProcessGroup

    group = ProcessGroup.from_environment()
    with open_batch(first_job, sources) as jobs, open_progress_bar() as update_progress:
        listener = Listener(on_progress=update_progress, on_note=log_message) if group.is_leader else Listener()
        run_batch(jobs, None, listener, group)


def _expand_wildcards(pattern: Path) -> list[Path]:
    """Windows shells do not expand wildcards."""
    names = [] if os.path.lexists(pattern) else sorted(glob.glob(str(pattern).replace("[", "[[]")))  # noqa: PTH207
    return list(map(Path, names)) or [pattern]


def _run_evaluate(
    source: Path,
    output: Path,
    start: float | None = None,
    end: float | None = None,
    device: str | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    from ..reading import open_video

    source_video, output_video = open_video(source, start=start, end=end), open_video(output)
    if len(source_video) != len(output_video):
        counts = f"{output} has {len(output_video)} frames, but {source} has {len(source_video)}"
        raise ValueError(f"{counts}; if the input was trimmed, pass the same --start and --end")

    from ..evaluation import evaluate
    from ..jobs.devices import choose_device

    height, width = source_video.height, source_video.width
    is_padded = (output_video.height, output_video.width) == (height + height % 2, width + width % 2)  # by H.264
    output_frames = (frame[:height, :width] for frame in output_video) if is_padded else output_video
    scores = evaluate(source_video, output_frames, device=str(choose_device(device)), **options)
    if as_json:
        print(json.dumps({name: score if math.isfinite(score) else None for name, score in scores.items()}))
    else:
        print("\n".join(f"{name:<24}{score:.5g}" for name, score in scores.items()))


def _run_ui(**settings: Any) -> None:
    if find_spec("gradio") is None:
        raise ImportError("the web UI requires the extra `ui`: in the checkout, run pip install -e '.[ui]'")

    from ..ui.server import run_server

    run_server(**settings)


def _write_community_file(output: Path, overwrite: bool = False) -> None:
    if output.suffix != ".py":
        raise ValueError(f"{output}: diffusers requires the extension .py")
    if output.resolve() == Path("videocontrolnet.py").resolve():
        raise ValueError(f"{output}: this file would shadow the videocontrolnet package; choose another name")
    if output.exists() and not overwrite:
        raise FileExistsError(f"{output}: the output already exists; pass --overwrite to replace it")

    from ..components.hub.flatten import build_community_source
    from ..components.storage.atomic_write import write_file

    write_file(output, build_community_source(), overwrite=overwrite)
    log_message(f"Wrote {output}")


COMMANDS: dict[str, Callable[..., None]] = {
    "translate": _run_jobs,
    "propagate": _run_jobs,
    "plan": lambda **settings: import_module(".plan", __package__).run_plan(**settings),
    "demo": lambda **settings: import_module(".demo", __package__).run_demo(**settings),
    "evaluate": _run_evaluate,
    "ui": _run_ui,
    "community-file": _write_community_file,
}
