from pathlib import Path

from videocontrolnet.ui.messages import format_error


def test_unexpected_error_details_are_logged_and_not_displayed(capsys):
    assert "private" not in format_error(KeyError("private"), Path("/root"))
    assert "private" in capsys.readouterr().err


def test_out_of_memory_error_suggests_lower_resolution():
    assert "processing resolution" in format_error(RuntimeError("CUDA out of memory. Tried to"), Path("/root"))
