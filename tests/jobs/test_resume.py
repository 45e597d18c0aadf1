"""An interrupted run resumes from its last saved frame, and only with matching settings."""

import errno
import json
import multiprocessing
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import load_file, save_file
from transformers import CLIPConfig, CLIPImageProcessor

from benchmarks.endurance import KILLED_STATUS, start_command
from tests.support.command_line import CUT_INDEX, FRAME_COUNT, make_fast_options, read_frames, save_image
from tests.support.mock_hub import get_process_runner
from tests.support.system import CAN_FORK
from tests.support.tiny import reduce_overscan
from tests.support.tiny_hub_models import TINY_TRANSFORMER_CONFIG
from videocontrolnet import VideoControlNetPipeline
from videocontrolnet.job import Job
from videocontrolnet.jobs import provenance, resume_directory
from videocontrolnet.runner import Cancelled, run_job


@pytest.fixture
def job(clip, fast_model, shared_pipeline, tmp_path):
    return Job(clip, tmp_path / "out", template="demo", model=str(fast_model), prompt="ink", steps=1, gop_size=3)


def run_killable_command(arguments, log_path, kill_index):
    """Runs in an isolated process. It has imported the libraries, so the command needs no second fork server."""
    patch = pytest.MonkeyPatch()
    reduce_overscan(patch)
    if CAN_FORK:
        fork_context = multiprocessing.get_context("fork")
        patch.setattr(multiprocessing, "get_context", lambda _=None: fork_context)
    process = start_command(arguments, log_path, kill_index)
    process.join()
    return process.exitcode


def test_killed_runs_resume_to_identical_frames(clip, fast_model, tmp_path):
    def run_process(name, kill_index=None):
        arguments = ["translate", clip, "-o", tmp_path / name, *make_fast_options(fast_model), "--prompt", "ink"]
        arguments += ["--seed", 1, "--device", "cpu"]
        return get_process_runner().run(run_killable_command, arguments, tmp_path / f"{name}.log", kill_index)

    assert run_process("uninterrupted") == 0
    for index in (2, CUT_INDEX, 10):  # a B-frame, an I-frame and a P-frame, all before their checkpoints are saved
        assert run_process("out", kill_index=index) == KILLED_STATUS
        assert not (tmp_path / "out").exists()
    assert run_process("out") == 0
    assert np.array_equal(read_frames(tmp_path / "out"), read_frames(tmp_path / "uninterrupted"))
    rendered = list(map(int, (tmp_path / "out.log").read_text().split()))
    assert rendered == [0, 1, 2, 3, 1, 2, 3, 4, 5, 6, 7, 7, 8, 9, 10, 8, 9, 10, 11]
    assert not (tmp_path / "out.unfinished").exists()


def test_resume_restores_random_seed(translate, interrupted_translate, saved_indices, tmp_path):
    seed_message = interrupted_translate(seed=None).lines[0]
    assert translate(seed=None).lines[0] == seed_message
    assert saved_indices == list(range(4, FRAME_COUNT))
    translate(output="uninterrupted", seed=seed_message.split()[-1])
    assert np.array_equal(read_frames(tmp_path / "out"), read_frames(tmp_path / "uninterrupted"))


def test_resume_with_tracked_mask_and_keyframes(translate, interrupted_translate, saved_indices, clip, tmp_path):
    save_image(tmp_path / "keyframes" / "6.png", 255 - read_frames(clip)[6])
    mask = save_image(tmp_path / "mask.png", np.pad(np.full((24, 32), 255, np.uint8), [(12, 12), (16, 16)]))
    options = ("--keyframes", tmp_path / "keyframes", "--mask", mask, "--track-mask", "--invert-mask")
    interrupted_translate(*options)
    translate(*options)
    assert saved_indices == list(range(4, FRAME_COUNT))
    translate(*options, output="uninterrupted")
    assert np.array_equal(read_frames(tmp_path / "out"), read_frames(tmp_path / "uninterrupted"))


def test_different_prompt_neither_uses_nor_deletes_resume_state(
    translate, interrupted_translate, saved_indices, tmp_path
):
    interrupted_translate()
    assert "a different prompt; it remains" in translate("--overwrite", prompt="ink skecth").lines[0]
    assert saved_indices == list(range(FRAME_COUNT))
    saved_indices.clear()
    translate("--overwrite")
    assert saved_indices == list(range(4, FRAME_COUNT))
    assert not (tmp_path / "out.unfinished").exists()


@pytest.mark.parametrize("change", ["seed", "steps", "source", "mask", "keyframes", "models", "format"])
def test_changed_setting_prevents_resume(change, interrupted_translate, fast_model, clip, tmp_path, monkeypatch):
    source, model = read_frames(clip), shutil.copytree(fast_model, tmp_path / "model")
    images = {
        "source": clip / "00011.png",
        "mask": tmp_path / "mask.png",
        "keyframes": tmp_path / "keyframes" / "8.png",
    }
    for path in images.values():
        save_image(path, source[11, ..., 0])
    options = ["--model", model, "--mask", images["mask"], "--keyframes", tmp_path / "keyframes", "--gop-size", 1]
    interrupted_translate(*options, index=1)
    if change in images:
        save_image(images[change], source[10, ..., 0])
    elif change == "models":
        weights = model / "unet" / "diffusion_pytorch_model.safetensors"
        tensors = load_file(weights.rename(tmp_path / "old"))  # Windows cannot overwrite a memory-mapped file
        save_file(tensors | {"conv_in.weight": 1.01 * tensors["conv_in.weight"]}, weights)
    elif change == "format":
        monkeypatch.setattr(resume_directory, "FORMAT_VERSION", resume_directory.FORMAT_VERSION + 1)
        monkeypatch.setattr(resume_directory, "SUPPORTED_FORMAT_VERSIONS", (resume_directory.FORMAT_VERSION,))
    else:
        options += [f"--{change}", 2]
    message = interrupted_translate(*options, index=0).lines[0]  # a resumed run would skip frame 0
    assert f"a different {change}; it remains" in message


def test_resume_after_moving_files_and_upgrading_libraries(
    translate, interrupted_translate, saved_indices, clip, fast_model, tmp_path, monkeypatch
):
    interrupted_translate("--end", 0.05, index=1)
    monkeypatch.setattr(provenance, "version", lambda _: "9.9")
    model = shutil.copytree(fast_model, tmp_path / "model")
    translate("--end", 0.05, "--model", model, sources=[clip.rename(tmp_path / "moved")])
    assert saved_indices == [1]


def test_full_disk_during_finalization_loses_no_frames(translate, saved_indices, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("videocontrolnet.jobs.job_run.join_segments", raise_disk_full)
        assert "disk is full" in translate("--end", 0.1, status=1).lines[-1]
    translate("--end", 0.1)
    assert saved_indices == [0, 1, 2] and len(read_frames(tmp_path / "out")) == 3


def test_resume_state_is_versioned_and_contains_no_pickle(interrupted_translate, tmp_path):
    interrupted_translate(index=1)
    (store_path,) = tmp_path.glob("out.unfinished/*-1")
    assert {path.suffix for path in store_path.rglob("*") if path.is_file()} == {".json", ".png", ".safetensors"}
    assert json.loads((store_path / "settings.json").read_text())["format"] == resume_directory.FORMAT_VERSION


def test_concurrent_run_on_same_output_fails(job, translate):
    job, lines = replace(job, end=0.1), []
    run_job(job, on_frame=lambda frame: frame.index == 1 and lines.extend(translate(status=1).lines))
    assert lines == [f"error: {job.output}: another run is writing this output"]
    assert len(read_frames(job.output)) == 3


def test_file_created_during_run_is_not_overwritten(job, tmp_path):
    job = replace(job, output=tmp_path / "out.mp4", end=0.05)
    with pytest.raises(FileExistsError):
        run_job(job, on_frame=lambda _: job.output.write_text("user data"))
    assert job.output.read_text() == "user data"


def test_preloaded_pipeline_reports_progress_and_supports_cancellation(job, fast_model):
    pipe, cancel, progress = VideoControlNetPipeline.from_template("demo", base=fast_model), threading.Event(), []
    job = replace(job, model="not loaded")
    free_calls, pipe.maybe_free_model_hooks = [], lambda: free_calls.append(True)
    with pytest.raises(Cancelled) as error_info:
        run_job(job, pipe, cancel=cancel, on_frame=lambda frame: frame.index == 4 and cancel.set())
    assert error_info.traceback and free_calls
    finished_job = run_job(job, pipe, on_progress=lambda *state: progress.append(state))
    assert progress == [(count, FRAME_COUNT) for count in range(7, FRAME_COUNT + 1)]  # frame 4's GoP ends at 6
    assert finished_job.seed is not None


def test_resumed_batch_skips_complete_outputs(translate, interrupted_translate, saved_indices, clip, tmp_path):
    short_clip = shutil.copytree(clip, tmp_path / "short_clip", ignore=lambda _, names: sorted(names)[2:])
    interrupted_translate(sources=[short_clip, clip], seed=None)
    assert "--overwrite" in translate(sources=[short_clip, clip], prompt="neon", status=1).lines[-1]
    translate(sources=[short_clip, clip], seed=None)
    assert saved_indices == list(range(4, FRAME_COUNT))
    frame_counts = {path.name: len(read_frames(path)) for path in tmp_path.glob("out/*.mp4")}
    assert frame_counts == {"short_clip.mp4": 2, "clip.mp4": FRAME_COUNT}
    assert not list(tmp_path.glob("out/*.unfinished"))


def test_clip_has_two_shots_with_inpainted_p_frames(job):
    rendered = []
    run_job(job, on_frame=rendered.append)
    assert "".join(frame.kind for frame in rendered) == "IBBPBBPIBBPP"
    assert rendered[3].record.request is not None


def test_run_without_safety_checker_reuses_checked_frames_but_not_conversely(
    translate, interrupted_translate, saved_indices, clip, fast_model, tmp_path, monkeypatch
):
    config = CLIPConfig(
        text_config=TINY_TRANSFORMER_CONFIG,
        vision_config=TINY_TRANSFORMER_CONFIG | {"image_size": 32, "patch_size": 16},
    )
    components = {"safety_checker": StableDiffusionSafetyChecker(config), "feature_extractor": CLIPImageProcessor()}
    VideoControlNetPipeline.from_template("demo", base=fast_model, **components).save_pretrained(tmp_path / "model")
    monkeypatch.setattr(
        StableDiffusionSafetyChecker, "forward", lambda _, images, **__: (images, [len(saved_indices) > CUT_INDEX])
    )
    short_clip = shutil.copytree(clip, tmp_path / "short_clip", ignore=lambda _, names: sorted(names)[1:])
    model, batch = ("--model", tmp_path / "model"), {"sources": [short_clip, clip], "seed": None}

    assert "--no-safety-checker" in translate(*model, **batch, status=1).lines[-1]
    lines = interrupted_translate(*model, "--no-safety-checker", **batch, index=CUT_INDEX).lines
    assert lines[1].endswith("short_clip.mp4 is already complete.")
    assert lines[2].endswith(f"{CUT_INDEX} of {FRAME_COUNT} frames are finished.")
    lines = interrupted_translate(*model, "--overwrite", **batch, index=1).lines
    assert any("Ignoring resume state" in line for line in lines)


def test_keyframes_path_given_as_str_is_fingerprinted_by_content(clip, saved_indices, tmp_path):
    job = Job(str(clip), str(tmp_path / "out.mp4"), template=None, keyframes=str(tmp_path / "keyframes"), end=0.1)
    save_image(tmp_path / "keyframes" / "0.png", read_frames(clip)[0])
    saved_indices.failure = 1, Cancelled()
    with pytest.raises(Cancelled):
        run_job(job)
    save_image(tmp_path / "keyframes" / "0.png", 255 - read_frames(clip)[0])
    run_job(job)
    assert saved_indices == [0, 1, 2]
