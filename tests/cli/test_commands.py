"""The commands' outputs and log messages."""

import json
from pathlib import Path

import av
import numpy as np
import pytest

from tests.support.command_line import FRAME_COUNT, HEIGHT, WIDTH, read_frames, save_image
from videocontrolnet import sample
from videocontrolnet.cli import demo
from videocontrolnet.job import Job
from videocontrolnet.writing import write_video


def test_dropped_audio_is_logged(translate, edge_case_videos):
    lines = translate("--end", 0.01, sources=[edge_case_videos["aac_audio.mp4"][0]], output="out.gif").lines
    assert any("will not have the input's audio" in line for line in lines[:-1])


def test_frame_numbers_are_preserved_in_options_and_file_names(translate, clip, tmp_path):
    for index, frame in enumerate(read_frames(clip)[:3]):
        save_image(tmp_path / "shot" / f"sh010_v002.{1001 + index}.png", frame)
    image_options = "--debug", tmp_path / "debug", "--export-keyframes", tmp_path / "keyframes"
    options = {"sources": [tmp_path / "sh?t"], "prompt": None}  # Windows shells pass wildcards unexpanded
    assert "first frame requires a prompt" in translate("--prompt-at", 1002, "ink", **options, status=1).lines[0]
    translate("--prompt-at", 1001, "ink", "--repair", 0, *image_options, **options)
    translate("--prompt-at", 1001, "ink", "--preview", output="preview", **options)
    numbers = {"out": [1001, 1002, 1003], "debug": [1001, 1003], "keyframes": [1001, 1003], "preview": [1001]}
    assert {name: sorted(int(path.stem) for path in (tmp_path / name).iterdir()) for name in numbers} == numbers


def test_job_accepts_str_paths_and_scalar_repeatable_options():
    job = Job("in.mp4", "out.mp4", prompt="ink", condition_frames="edges", lora=Path("a.safetensors"), lora_scale=1)
    assert (job.source, job.condition_frames, job.lora) == (Path("in.mp4"), [Path("edges")], ["a.safetensors"])


def test_record_reproduces_output_and_embedded_settings_contain_no_path(translate, clip, tmp_path):
    prompt = """ink {0} 100% "café" $(true) \\n"""
    options = "--end", 0.05, "--mask", save_image(tmp_path / "secret.png", np.full((HEIGHT, WIDTH), 255, np.uint8))
    lines = translate(*options, "--embed-settings", output="first.mp4", prompt=prompt, seed=None).lines
    settings = json.loads((tmp_path / "first.mp4.videocontrolnet.json").read_text())["settings"]
    assert lines == [f"Using --seed {settings['seed']}", f"Wrote {tmp_path / 'first.mp4'}"]
    assert (settings["prompt"], settings["source"]) == (prompt, str(clip))
    with av.open(tmp_path / "first.mp4") as container:
        comment = container.metadata["comment"]
    embedded = json.loads(comment)["videocontrolnet"]
    assert (embedded["seed"], embedded["prompt"], embedded["template"]) == (settings["seed"], prompt, "demo")
    assert not any(private_text in comment for private_text in ("/", "secret", "fast_model"))

    translate(*options, output="again.mp4", prompt=prompt, seed=settings["seed"])
    assert np.array_equal(read_frames(tmp_path / "again.mp4"), read_frames(tmp_path / "first.mp4"))
    translate(*options, "--overwrite", output="again.mp4", prompt=prompt, seed=None)
    assert not np.array_equal(read_frames(tmp_path / "again.mp4"), read_frames(tmp_path / "first.mp4"))


def test_demo_overwrites_only_earlier_demo_output(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sample, "FRAME_COUNT", 1)
    small_clip = [sample.make_sample_clip()[0][128:192, :96]]
    monkeypatch.setattr(demo, "make_sample_clip", lambda: small_clip)
    assert command("demo", "--steps", 1).status == 0
    (first,) = read_frames("demo.mp4").astype(int)
    left, right = np.hsplit(first, 2)
    assert np.abs(left - small_clip[0]).mean() < 5 < np.abs(right - small_clip[0]).mean()
    assert command("demo", "--steps", 1, "--prompt", "neon lights").status == 0
    assert not np.array_equal(read_frames("demo.mp4")[0], first)

    write_video("demo.mp4", small_clip)  # has a valid checksum trailer, but is not a demo
    assert "--overwrite" in command("demo").lines[0]
    (tmp_path / "demo.mp4").write_text("user data")
    assert "--overwrite" in command("demo").lines[0]
    assert (tmp_path / "demo.mp4").read_text() == "user data"


def test_evaluate_detects_flicker_and_checks_frame_count(command, clip, tmp_path):
    odd_sized = read_frames(clip)[:4, :47, :63]
    write_video(tmp_path / "in", odd_sized)
    write_video(tmp_path / "flicker.mp4", [frame // (1 + index % 2) for index, frame in enumerate(odd_sized)])
    consistent = json.loads(command("evaluate", tmp_path / "in", tmp_path / "in", "--json").stdout)
    table = dict(map(str.split, command("evaluate", tmp_path / "in", tmp_path / "flicker.mp4").stdout.splitlines()))
    assert float(table["warp_error"]) > 10 * consistent["warp_error"]
    assert f"has {FRAME_COUNT}" in command("evaluate", clip, tmp_path / "in").lines[0]
    assert command("evaluate", clip, tmp_path / "in", "--end", 0.15).status == 0


def test_evaluate_forwards_options(command, clip, monkeypatch):
    received = {}
    monkeypatch.setattr(
        "videocontrolnet.evaluation.evaluate", lambda *_, **options: received.update(options) or {"x": np.nan}
    )
    result = command(
        "evaluate", clip, clip, "--prompt", "ink", "--metrics", "clipsim", "fid", "--device", "cpu", "--json"
    )
    assert received == {"prompt": "ink", "metrics": ["clipsim", "fid"], "device": "cpu"}
    assert json.loads(result.stdout) == {"x": None}


def test_community_file_must_not_shadow_package(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "would shadow" in command("community-file", "videocontrolnet.py").lines[0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("prompt", "is_logged"), [("An Ink Sketch", False), ("a cat", True)])
def test_unsupported_demo_prompt_is_logged(prompt, is_logged, command, clip, tmp_path):
    options = ("--template", "demo", "--prompt", prompt, "--steps", 1, "--end", 0.01)
    lines = command("translate", clip, "-o", tmp_path / "out", *options).lines
    assert any("supports only" in line for line in lines) == is_logged


def test_community_file_requires_overwrite_for_existing_file(command, tmp_path):
    path = tmp_path / "flat.py"
    path.write_text("user data")
    assert command("community-file", path).status == 1 and path.read_text() == "user data"
    assert command("community-file", path, "--overwrite").status == 0
    assert "class VideoControlNetPipeline(" in path.read_text(encoding="utf-8")
