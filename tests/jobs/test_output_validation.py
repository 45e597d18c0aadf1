"""Jobs never overwrite user files, and write errors name their directory."""

import errno
import json
import shutil
import tempfile

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.command_line import CUT_INDEX, FIRST_FRAME, read_frames, save_image
from tests.support.system import create_symlink
from videocontrolnet.components.storage import atomic_write
from videocontrolnet.job import Job
from videocontrolnet.jobs.batch import open_batch
from videocontrolnet.writing import write_video


@pytest.fixture
def user_image(clip, tmp_path):
    return save_image(tmp_path / "keyframes" / "00000.png", np.full_like(read_frames(clip)[0], 255))


@pytest.mark.parametrize("option", ["--debug", "--export-keyframes"])
def test_image_directory_never_overwrites_user_file(option, user_image, translate, saved_indices, tmp_path):
    original = user_image.read_bytes()
    assert "00000.png: videocontrolnet did not create" in translate(option, user_image.parent, status=1).lines[0]
    assert "the input" in translate(option, user_image.parent, "--mask", user_image, "--overwrite", status=1).lines[0]
    assert user_image.read_bytes() == original and not saved_indices


def test_input_image_is_detected_through_symlink(user_image, translate, tmp_path):
    link = create_symlink(tmp_path / "link", user_image.parent)
    assert "the input" in translate("--debug", link, "--mask", user_image, status=1).lines[0]


def test_debug_sheet_is_overwritten_unless_modified(translate, tmp_path):
    options = *FIRST_FRAME, "--debug", tmp_path / "debug", "--overwrite"
    translate(*options)
    translate(*options)
    Image.open(tmp_path / "debug" / "00000.png").rotate(180).save(tmp_path / "debug" / "00000.png")
    assert "changed since" in translate(*options, status=1).lines[0]
    same_directory = "--debug", tmp_path / "new", "--export-keyframes", tmp_path / "new"
    assert "requires a separate directory" in translate(*options, *same_directory, status=1).lines[0]


def test_preview_overwrites_only_generated_images(translate, user_image, tmp_path):
    translate("--preview")
    extra_image = user_image.rename(tmp_path / "out" / "00003.png")
    translate("--preview", "--overwrite", *FIRST_FRAME)
    assert sorted(path.name for path in extra_image.parent.iterdir()) == ["00000.png", extra_image.name]
    retouched = extra_image.rename(extra_image.with_stem(f"{CUT_INDEX:05}"))
    original = retouched.read_bytes()
    assert retouched.name in translate("--preview", "--overwrite", status=1).lines[-1]
    assert retouched.read_bytes() == original


def test_images_with_another_purpose_are_not_overwritten(command, translate, clip, tmp_path):
    translate(*FIRST_FRAME, "--export-keyframes", tmp_path / "keyframes")
    original = {path: path.read_bytes() for path in tmp_path.glob("*/00000.png")}
    for option, directory in (("--debug", "keyframes"), ("--debug", "out"), ("--export-keyframes", "out")):
        message = translate(option, tmp_path / directory, "--overwrite", output="other", status=1).lines[0]
        assert "cannot replace an output of type" in message
    arguments = "plan", clip, "--export-frames", tmp_path / "keyframes", "--frame"
    assert (command(*arguments, 0).status, command(*arguments, 2).status) == (1, 0)
    assert original == {path: path.read_bytes() for path in tmp_path.glob("*/00000.png")}


def test_output_may_be_next_to_keyframes_but_not_contain_other_outputs(command, translate, clip, user_image, tmp_path):
    options = "--keyframes", user_image.parent, "-o", user_image.with_name("out.mp4"), "--overwrite", *FIRST_FRAME
    assert [command("propagate", clip, *options).status for _ in range(2)] == [0, 0]
    for option, directory in (("--flow-cache", "out/flows"), ("--debug", "out.videocontrolnet.json")):
        assert "requires a separate directory" in translate(option, tmp_path / directory, status=1).lines[0]


def test_batch_overwrite_applies_only_to_earlier_outputs(clip, tmp_path):
    def check_batch():
        with open_batch(Job(clip, tmp_path / "out", prompt="ink", overwrite=True), [clip, second_clip]) as jobs:
            assert jobs[1].output == result

    second_clip, result = shutil.copytree(clip, tmp_path / "second_clip"), tmp_path / "out" / "second_clip.mp4"
    result.parent.mkdir()
    write_video(result, read_frames(clip)[:1])
    check_batch()
    result.write_text("user data")
    with pytest.raises(FileExistsError, match=r"second_clip\.mp4: videocontrolnet did not create"):
        check_batch()


def test_record_overwrites_only_unmodified_record(translate, tmp_path):
    record = tmp_path / "out.videocontrolnet.json"
    translate(*FIRST_FRAME)
    translate(*FIRST_FRAME, "--overwrite")
    for content in ("user data", '{"settings": {}}'):
        record.write_text(content)
        assert record.name in translate("--overwrite", status=1).lines[0] and record.read_text() == content


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv", "out"])
def test_settings_are_stored_only_in_record(name, translate, tmp_path):
    translate(*FIRST_FRAME, output=name, prompt="a secret ink sketch")
    record = json.loads((tmp_path / f"{name}.videocontrolnet.json").read_text())
    content = (tmp_path / (name if "." in name else f"{name}/00000.png")).read_bytes()
    assert record["settings"]["prompt"] == "a secret ink sketch"
    assert not any(text.encode() in content for text in ("secret", record["depends_on"]["source"], tmp_path.name))


def test_codec_and_quality_options_are_applied(translate, tmp_path):
    assert "got prores" in translate("--codec", "prores", output="out.mp4", status=1).lines[0]
    translate(*FIRST_FRAME, "--codec", "prores", "--quality", "best", output="out.mov")
    with av.open(tmp_path / "out.mov") as video:
        assert (video.streams.video[0].codec_context.name, video.streams.video[0].profile) == ("prores", "HQ")


@pytest.mark.parametrize("directory", ["cache", "temporary", "debug", "out.unfinished"])
def test_disk_full_error_names_directory(directory, command, clip, tmp_path, monkeypatch):
    def raise_disk_full(path=directory, purpose="result"):
        if directory in str(path).removeprefix(str(tmp_path)):
            raise OSError(errno.ENOSPC, "No space left on device")
        original_append(path, purpose)

    original_append = atomic_write.append_trailer_and_sync
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(atomic_write, "append_trailer_and_sync", raise_disk_full)
    if directory == "temporary":
        monkeypatch.setattr("pickle.dump", lambda *_: raise_disk_full())
    keyframes = save_image(tmp_path / "keyframes" / "2.png", np.flip(read_frames(clip)[2], 2)).parent
    options = "--keyframes", keyframes, "--flow-cache", tmp_path / "cache", "--debug", tmp_path / "debug", "--end", 0.1
    line = command("propagate", clip, "-o", tmp_path / "out", *options).lines[-1]
    assert line.startswith("error: the disk is full") and f"the directory {tmp_path / directory}" in line
