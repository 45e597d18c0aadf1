import ast
import errno
import json
from pathlib import Path

import pytest

from videocontrolnet.components.storage.atomic_write import open_atomic_directory, open_atomic_file, write_file


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize(("name", "parse"), [("a.json", json.loads), ("a.py", ast.literal_eval)])
def test_output_is_replaceable_until_modified(tmp_path, name, parse):
    path = tmp_path / name
    for value in (1, 2):
        write_file(path, f"[{value}]")
    assert parse(path.read_text()) == [2]
    path.write_bytes(path.read_bytes().replace(b"[2]", b"[3]"))
    with pytest.raises(FileExistsError, match="did not create"):
        write_file(path, "[4]")
    assert parse(path.read_text()) == [3]
    write_file(path, "[4]", overwrite=True)
    assert parse(path.read_text()) == [4] and list_files(tmp_path) == [name]


def test_hard_link_to_input_with_valid_trailer_is_not_replaced(tmp_path):
    write_file(tmp_path / "a.md", "first")
    (tmp_path / "b.md").hardlink_to(tmp_path / "a.md")
    with (
        pytest.raises(ValueError, match="overwrite the input"),
        open_atomic_file(tmp_path / "b.md", inputs=[None, tmp_path / "a.md"], overwrite=True) as temporary_path,
    ):
        temporary_path.write_text("second")


def test_file_created_during_write_is_not_replaced(tmp_path):
    with pytest.raises(FileExistsError), open_atomic_file(tmp_path / "a.md") as temporary_path:
        temporary_path.write_text("output")
        (tmp_path / "a.md").write_text("user data")
    assert (tmp_path / "a.md").read_text() == "user data"


def test_directory_write_is_atomic(tmp_path, monkeypatch):
    def write_files(*names):
        with open_atomic_directory(tmp_path / "out", is_outdated=lambda path: path.stem.isdigit()) as staging:
            for name in names:
                (staging / name).parent.mkdir(exist_ok=True)
                (staging / name).write_text(" ".join(names))

    def rename_or_fail(path, target, rename=Path.rename):
        if path.name == "4.md":
            raise OSError(errno.EIO, "")
        return rename(path, target)

    write_files("1.md", "2.md", "other.md")
    (tmp_path / "out" / "7.md").write_text("user data")
    write_files("1.md", "nested/3.md")
    assert list_files(tmp_path / "out") == ["1.md", "7.md", "nested/3.md", "other.md"]
    expected = [(tmp_path / name).read_bytes() for name in list_files(tmp_path)]
    with pytest.raises(FileExistsError, match=r"7\.md"):
        write_files("1.md", "7.md")
    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(OSError, match="cannot write"):
        write_files("1.md", "4.md")
    assert [(tmp_path / name).read_bytes() for name in list_files(tmp_path)] == expected


@pytest.mark.parametrize("cause", [OSError(errno.ENOSPC, ""), RuntimeError(f"(os error {errno.ENOSPC})")])
def test_disk_full_error_names_innermost_directory(tmp_path, cause):
    (tmp_path / "cache").mkdir()
    with (
        pytest.raises(OSError) as error,
        open_atomic_file(tmp_path / "a.mp4"),
        open_atomic_file(tmp_path / "cache" / "b"),
    ):
        raise cause
    assert f"directory {tmp_path / 'cache'} (No space" in str(error.value) and error.value.errno == errno.ENOSPC
    assert not list_files(tmp_path)
