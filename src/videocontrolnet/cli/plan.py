"""The `plan` command."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..components.storage.overwrite_policy import check_not_input
from ..jobs.inputs import Inputs, list_input_paths, open_inputs
from ..jobs.output_validation import check_frame_paths
from ..jobs.settings import Job
from ..writing import write_images
from .options import UsageError
from .terminal import log_message, open_progress_bar

if TYPE_CHECKING:
    from ..components.engine.plan import Plan


def run_plan(
    source: Path,
    as_json: bool = False,
    export_frames: Path | None = None,
    frame: Sequence[int] = (),
    prompt_at: Sequence[tuple[int, str]] = (),
    **settings: Any,
) -> None:
    if frame and export_frames is None:
        raise UsageError("--frame requires --export-frames")
    inputs = open_inputs(Job(source, Path("unused"), prompt="", **settings))  # the same validation as `translate`
    video, input_paths, has_keyframes = inputs.video, list_input_paths(inputs.job), inputs.job.keyframes is not None
    indices = {video.get_index(number, "--frame") for number in frame}
    prompts = {0: ""} | {video.get_index(number, "--prompt-at"): text for number, text in prompt_at}
    if export_frames is not None:
        check_not_input(export_frames, input_paths)
    inputs.check_aspect_ratios()

    plan = _compute_plan(inputs, prompts)
    report = _build_report(plan, video.numbers, has_keyframes=has_keyframes)
    print(json.dumps(report) if as_json else "\n".join(_format_report(report)))
    if export_frames is not None:
        suggested = {plan.paint_next, *(shot.paint_next for shot in plan.shots if shot.lacks_keyframe)}
        indices = indices or {index for index in (suggested if has_keyframes else plan.key_frames) if index is not None}
        check_frame_paths(export_frames, [video.numbers[index] for index in indices], input_paths, "input frame")
        images = ((video.numbers[index], image) for index, image in enumerate(video) if index in indices)
        write_images(export_frames, images, inputs=input_paths, purpose="input frame")
        log_message(f"Wrote {export_frames}: {len(indices)} input frame(s) to paint over")


def _compute_plan(inputs: Inputs, prompts: dict[int, str]) -> "Plan":
    from ..components.diffusion.prompts import PromptSchedule
    from ..components.engine.plan import plan
    from ..jobs.devices import choose_device
    from ..jobs.renderer import build_engine_options, load_job_flow

    job, device = inputs.indexed_job, choose_device(inputs.job.device)
    flow = load_job_flow(job, device)
    with open_progress_bar() as update_progress:

        def iterate_frames() -> Iterator[Any]:
            for finished_count, image in enumerate(inputs.video, 1):
                yield image
                update_progress(finished_count, len(inputs.video))

        return plan(
            iterate_frames(),
            keyframes=inputs.keyframes if job.keyframes else None,
            mask=inputs.iterate_masks(flow=flow, device=device, on_note=log_message),
            repaint_at=PromptSchedule(prompts, None).change_indices,
            device=device,
            **build_engine_options(job, flow),
        )


def _build_report(plan: "Plan", numbers: range, *, has_keyframes: bool) -> dict[str, Any]:
    """Return the output of --json, which uses frame numbers, as file names do, instead of indices."""

    def get_number(index: int | None) -> int | None:
        return None if index is None else numbers[index]

    rows: list[dict[str, Any]] = []
    for shot in plan.shots:
        first, last, keyframes = numbers[shot.frames[0]], numbers[shot.frames[-1]], [*map(get_number, shot.key_frames)]
        rows.append({"first": first, "last": last, "key_frames": keyframes})
        rows[-1] |= {"model_calls": shot.model_calls, "repairs": shot.repairs}
        if has_keyframes:
            rows[-1] |= {"painted": [*map(get_number, shot.painted)], "covered": round(shot.covered or 0, 3)}
            rows[-1] |= {"paint_next": get_number(shot.paint_next), "gain": round(shot.gain, 3)}
    report: dict[str, Any] = {"shots": rows, "key_frames": [*map(get_number, plan.key_frames)]}
    report["model_calls"] = plan.model_calls
    if has_keyframes:
        report["unpainted_shots"] = [index for index, shot in enumerate(plan.shots) if shot.lacks_keyframe]
        report["paint_next"] = get_number(plan.paint_next)
    return report


def _format_report(report: dict[str, Any]) -> Iterator[str]:
    for index, shot in enumerate(report["shots"]):
        yield f"Shot {index}: frames {shot['first']} to {shot['last']}"
        yield f"  keyframes: {_join_numbers(shot['key_frames'])}"
        yield f"  model calls: {shot['model_calls']}, of which {shot['repairs']} are repairs"
        if index in report.get("unpainted_shots", ()):
            yield f"  no user keyframe; frame {shot['paint_next']} would cover {shot['gain']:.0%} of the shot"
        elif shot.get("painted"):
            hint = "" if shot["paint_next"] is None else f"; frame {shot['paint_next']} would add {shot['gain']:.0%}"
            yield f"  user keyframes: {_join_numbers(shot['painted'])}, covering {shot['covered']:.0%}{hint}"
    if "paint_next" in report:
        yield "All shots are covered." if report["paint_next"] is None else f"Paint frame {report['paint_next']} next."


def _join_numbers(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))
