"""Running jobs that differ only in their paths. Torch is imported only after the paths are validated."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..components.storage.overwrite_policy import check_replaceable
from ..media.formats import FORMATS
from ..reading import open_video
from .inputs import Inputs, list_input_paths, open_inputs
from .listener import Listener
from .output_validation import check_output_paths
from .process_group import ProcessGroup
from .provenance import describe_job
from .resume_directory import ResumeDirectory, RunIdentity
from .settings import Job

if TYPE_CHECKING:
    from .job_run import JobRun
    from .renderer import Renderer


@contextmanager
def open_batch(job: Job, sources: Sequence[Path]) -> Iterator[list[Job]]:
    """Yield one job per source. With several, `job.output` is a directory, which is removed if new and left empty."""
    if len(sources) == 1:
        yield [job]
        return
    directory, jobs = job.output, dict[str, Job]()
    if directory.suffix.lower() in FORMATS or directory.is_file():
        raise ValueError(f"{directory}: the output must be a directory for {len(sources)} inputs")
    for source in sources:
        name = _derive_output_name(source, is_preview=job.preview)
        if (key := name.casefold()) in jobs:  # many file systems are case-insensitive
            raise ValueError(f"{jobs[key].source} and {source} would both be written to {directory / name}")
        debug, exports = (parent and parent / name for parent in (job.debug, job.export_keyframes))
        jobs[key] = replace(job, source=source, output=directory / name, debug=debug, export_keyframes=exports)
        if (directory / name).is_file():  # the name is derived, so --overwrite applies only to earlier outputs
            check_replaceable(directory / name, inputs=sources)
    is_new = not directory.exists()
    directory.mkdir(exist_ok=True)
    try:
        yield list(jobs.values())
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()


def _derive_output_name(source: Path, *, is_preview: bool) -> str:
    stem = source.resolve().name if source.is_dir() else source.stem
    if is_preview:
        return stem.replace(".", "_")  # a name with an extension would be treated as a video file
    if source.suffix.lower() in FORMATS:
        return stem + source.suffix
    return stem + (".mov" if open_video(source).prores_profile else ".mp4")


def run_batch(jobs: Sequence[Job], pipe: Any, listener: Listener, group: ProcessGroup) -> list[Job]:
    """Run `jobs` with one set of models and one seed, and return them with that seed."""
    batch_inputs = [open_inputs(job) for job in jobs]
    input_paths = list({path for job in jobs for path in list_input_paths(job)})
    with ExitStack() as stack:
        for inputs in batch_inputs if group.is_leader else ():
            directory = ResumeDirectory(inputs.job.output)
            check_output_paths(inputs, input_paths, overwrite=inputs.job.overwrite or directory.is_complete())
            stack.enter_context(directory.acquire_lock())
        for inputs in batch_inputs:
            inputs.check_aspect_ratios()

        from .devices import describe_device
        from .renderer import Renderer

        renderer = Renderer(jobs[0], pipe, local_rank=group.local_rank, listener=listener)
        if pipe is None:
            listener.on_note(describe_device(renderer.device))
        group.connect_processes(stack)
        runs = _create_runs(batch_inputs, renderer, listener, group)
        if jobs[0].preview:
            for run in runs[group.rank :: group.size]:
                run.write_previews()
            group.all_gather()
        else:
            _execute_runs(runs, listener, group)
    return [run.job for run in runs]


def _create_runs(
    batch_inputs: list[Inputs], renderer: Renderer, listener: Listener, group: ProcessGroup
) -> list[JobRun]:
    from .job_run import JobRun

    models, models_without_checker = renderer.describe_models()
    descriptions = [describe_job(inputs.job) for inputs in batch_inputs]
    identities = [RunIdentity(settings | models, settings | models_without_checker) for settings in descriptions]
    if any(rank_identities != identities for rank_identities in group.all_gather(identities)):
        raise ValueError("the processes of this run differ in their input files, settings, models, device or --dtype")
    seed, saved_seeds = batch_inputs[0].job.seed, []
    for inputs, identity in zip(batch_inputs, identities, strict=True) if group.is_leader else ():
        directory = ResumeDirectory(inputs.job.output)
        directory.migrate_stores(identity, seed)
        if (saved_seed := directory.find_latest_seed(identity)) is not None:
            saved_seeds.append(saved_seed)
    if seed is None and renderer.pipe is not None:
        seed = group.all_gather(saved_seeds[0] if saved_seeds else secrets.randbelow(2**31))[0]
        listener.on_note(f"Using --seed {seed}")
    runs = [
        JobRun(replace(inputs, job=replace(inputs.job, seed=seed)), identity, renderer, listener)
        for inputs, identity in zip(batch_inputs, identities, strict=True)
    ]
    for message in dict.fromkeys(text for run in runs for text in run.describe_limits() if text):
        listener.on_note(message)
    return runs


def _execute_runs(runs: list[JobRun], listener: Listener, group: ProcessGroup) -> None:
    pending_indices = [index for index, run in enumerate(runs) if group.is_leader and run.prepare_store()]
    pending_runs = [runs[index] for index in group.all_gather(pending_indices)[0]]
    if group.size == 1:
        for run in pending_runs:
            if run.needs_keyframes:
                run.find_shots()  # raises for a shot without a keyframe before anything is rendered
        for run in pending_runs:
            run.render_shots()
            run.finalize_output()
    else:
        _render_distributed(pending_runs, group)
        listener.on_note("Waiting for the other processes.")
        group.all_gather()
        for run in pending_runs if group.is_leader else ():
            run.finalize_output()
    for run in runs if group.is_leader else ():
        run.resume_directory.delete_state(run.store)


def _render_distributed(runs: list[JobRun], group: ProcessGroup) -> None:
    local_tasks = {}  # (run index, shot index) -> (frame range, unfinished frame count)
    for run_index in range(group.rank, len(runs), group.size):
        finished = runs[run_index].store.list_finished_indices()
        for shot_index, frames in enumerate(runs[run_index].find_shots()):
            local_tasks[run_index, shot_index] = frames, sum(index not in finished for index in frames)
    tasks = {key: task for rank_tasks in group.all_gather(local_tasks) for key, task in rank_tasks.items()}
    assigned = sorted(group.assign_tasks({key: cost for key, (_, cost) in tasks.items()}))
    for run_index, run in enumerate(runs):
        if shots := {shot: tasks[index, shot][0] for index, shot in assigned if index == run_index}:
            run.render_shots(shots)
