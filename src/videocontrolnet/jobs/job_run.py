"""Execution of one job: rendering its unfinished frames and finalizing its output."""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..components.footage.source_frames import compute_processing_shape
from ..components.propagation.output import OutputFrame
from ..components.user_keyframes.validation import describe_shots_without_keyframe
from ..media.dropped_features import describe_dropped_features
from ..roles import read_roles, write_exports
from ..writing import join_segments, write_images
from .inputs import Inputs, list_input_paths
from .journal import Journal, RenderPass, plan_passes
from .listener import Listener
from .output_validation import check_frame_paths, check_output_paths
from .provenance import format_embedded_settings, write_record
from .renderer import Renderer, get_max_area
from .resume_directory import ResumeDirectory, RunIdentity, initialize_store
from .resume_store import group_consecutive_indices
from .settings import DEMO_PROMPTS_MESSAGE, DEMO_STYLES


class JobRun:
    def __init__(self, inputs: Inputs, identity: RunIdentity, renderer: Renderer, listener: Listener) -> None:
        self.inputs, self.identity, self.renderer, self.listener = inputs, identity, renderer, listener
        self.job = job = inputs.job
        self._input_paths = list_input_paths(job)
        self._shots: list[range] = []  # cached, because scene detection decodes the entire video
        self.resume_directory = ResumeDirectory(job.output)
        self.store = self.resume_directory.get_store(identity, job.seed)
        self.needs_keyframes = renderer.pipe is None and bool(inputs.opaque_keyframe_indices) and not job.layer_only

    def describe_limits(self) -> Iterator[str | None]:
        """Yield log messages about downscaling, dropped features and unsupported prompts."""
        job, video = self.job, self.inputs.video
        yield from video.log_messages
        height, width = compute_processing_shape((video.height, video.width), get_max_area(job))
        # Without a model, user keyframes are propagated at full resolution.
        if (height, width) != (video.height, video.width) and job.template is not None:
            sizes = f"processing at {width}×{height} and upscaling the result to {video.width}×{video.height}"
            yield f"{video.path}: {sizes}; --size changes this."
        if not job.preview:
            yield describe_dropped_features(job.output, like=video, encoding=self.inputs.encoding)
        if job.template == "demo" and job.model is None:
            prompts = (*job.prompts_by_frame.values(), *job.shot_prompt)
            if not all(any(style in prompt.lower() for style in DEMO_STYLES) for prompt in prompts):
                yield DEMO_PROMPTS_MESSAGE

    def prepare_store(self) -> bool:
        """Create or repair the resume store. Return False if the output is already complete for these settings."""
        job, directory, log = self.job, self.resume_directory, self.listener.on_note
        if directory.is_complete(self.store):
            write_record(job, self.identity.description)
            log(f"{job.output} is already complete.")
            return False
        check_output_paths(self.inputs, self._input_paths, overwrite=job.overwrite)
        if names := directory.list_differing_settings(self.identity, job.seed):
            log(f"Ignoring resume state with a different {', '.join(names)}; it remains in {directory.path}.")
        if initialize_store(self.store, self.identity):
            log(f"Found corrupt files in {directory.path}; their frames will be rendered again.")
        if finished_count := len(self.store.list_finished_indices()):
            log(f"Resuming {job.output}: {finished_count} of {len(self.inputs.video)} frames are finished.")
        return True

    def find_shots(self) -> list[range]:
        """Return the shots' frame ranges. Raise if a shot needs a user keyframe and has none."""
        inputs = self.inputs
        if not self._shots:
            shots = self.renderer.find_shots(inputs)
            if self.needs_keyframes:
                indices, edited = inputs.opaque_keyframe_indices, inputs.find_edited_frames()
                if message := describe_shots_without_keyframe(shots, indices, edited, inputs.video.numbers):
                    raise ValueError(f"{self.job.keyframes}: {message}; `videocontrolnet plan` suggests keyframes")
            self._shots = shots
        return self._shots

    def render_shots(self, shots: Mapping[int, range] | None = None) -> None:
        """Render the unfinished frames of `shots` (shot index -> frame range), by default of all shots."""
        finished, total_count = self.store.list_finished_indices(), len(self.inputs.video)
        if shots is None and not finished:  # cuts are detected during the pass; the frame count bounds the shot count
            passes, finished_count = [RenderPass(range(total_count), 0, None, total_count - 1, ends_shot=True)], 0
        else:
            shots = dict(enumerate(self.find_shots())) if shots is None else shots
            passes = plan_passes(shots, finished, self.store.list_indices("checkpoints"))
            total_count = sum(map(len, shots.values()))
            finished_count = sum(index in finished for shot in shots.values() for index in shot)
        self.listener.on_progress(finished_count, total_count)
        for render_pass in passes:
            with closing(self._run_pass(render_pass, finished)) as frames:
                for frame in frames:
                    finished.add(frame.index)
                    finished_count += 1
                    self._report_frame(frame, finished_count, total_count)

    def _run_pass(self, render_pass: RenderPass, finished: Collection[int]) -> Generator[OutputFrame]:
        """Yield new frames. Finished frames after the checkpoint are recomputed to restore the engine's state."""
        video, index = self.inputs.video, render_pass.checkpoint_index
        resume = None if index is None else (index, self.store.load_checkpoint(index))
        frames = self.renderer.stream(self.inputs, shots=set(render_pass.shot_indices), resume=resume)
        with closing(frames), Journal(self.store, render_pass, video, self.inputs.encoding) as journal:
            for gop in _split_into_gops(frames):
                new_frames = [frame for frame in gop if frame.index not in finished]
                exports = [frame for frame in new_frames if frame.origin and self.job.export_keyframes]
                journal.add_gop(gop, exports=exports)
                yield from new_frames
                if gop[-1].index >= render_pass.last_index and render_pass.last_index < len(video) - 1:
                    return
                del gop, new_frames, exports  # about 1 GB at 4K

    def finalize_output(self) -> None:
        job, video, store = self.job, self.inputs.video, self.store
        check_output_paths(self.inputs, self._input_paths, overwrite=job.overwrite)  # files may have appeared since
        if pending := store.list_indices("frames") - store.list_indices("segments"):
            for shot in self.find_shots():
                for span in group_consecutive_indices(index for index in shot if index in pending):
                    store.save_segment(span, {}, video, self.inputs.encoding)
        if job.export_keyframes is not None:
            self._export_keyframes(job.export_keyframes)
        join_segments(
            job.output,
            store.list_files("segments").values(),
            like=video,
            encoding=self.inputs.encoding,
            comment=format_embedded_settings(job, self.identity.description) if job.embed_settings else None,
            inputs=self._input_paths,
            overwrite=job.overwrite,
        )
        self.resume_directory.write_marker(store, self.identity)
        write_record(job, self.identity.description)
        store.delete_files()
        self.listener.on_note(f"Wrote {job.output}")  # the web UI filters messages by this prefix

    def write_previews(self) -> None:
        shots, output, numbers = self.find_shots(), self.job.output, self.inputs.video.numbers
        check_frame_paths(output, [numbers[shot.start] for shot in shots], self._input_paths, "result")

        def render_images() -> Iterator[tuple[int, np.ndarray]]:
            self.listener.on_progress(0, len(shots))
            for finished_count, frame in enumerate(self.renderer.render_previews(self.inputs, shots), 1):
                self._report_frame(frame, finished_count, len(shots))
                yield numbers[frame.index], frame.image

        write_images(output, render_images(), inputs=self._input_paths)
        write_record(self.job, self.identity.description)
        self.listener.on_note(f"Wrote {output}: the first frame of {len(shots)} shot(s), usable as --keyframes")

    def _export_keyframes(self, directory: Path) -> None:
        load_export, numbers = partial(self.store.load_image, "exports"), self.inputs.video.numbers
        roles = {numbers[index]: role for index, role in read_roles(self.store.list_files("exports").values()).items()}
        directory.parent.mkdir(parents=True, exist_ok=True)
        write_exports(directory, roles, lambda number: load_export(numbers.index(number)), inputs=self._input_paths)

    def _report_frame(self, frame: OutputFrame, finished_count: int, total_count: int) -> None:
        if self.job.debug is not None and (frame.kind != "B" or frame.repairs):
            from ..debug import write_debug_picture

            write_debug_picture(self.job.debug, replace(frame, index=self.inputs.video.numbers[frame.index]))
        self.listener.on_frame(frame)
        self.listener.on_progress(finished_count, total_count)
        self.listener.raise_if_cancelled()


def _split_into_gops(frames: Iterable[OutputFrame]) -> Iterator[list[OutputFrame]]:
    gop = []
    for frame in frames:
        frame.image.flags.writeable = False  # listeners receive it while another thread saves it
        gop.append(frame)
        if frame.kind != "B":
            yield gop
            gop = []
