from pathlib import Path

import pytest

from videocontrolnet.components.storage.manifest import wrap_with_overwrite_check


class Component:
    config_name = "config.json"

    def save_without_manifest(self, directory, weights):
        Path(directory, self.config_name).write_text('{"_class_name": "Component"}')
        Path(directory, "model.safetensors").write_bytes(weights)

    save_pretrained = wrap_with_overwrite_check(save_without_manifest)


def test_weights_listed_in_manifest_are_replaced(tmp_path):
    for weights in (b"first", b"second"):
        Component().save_pretrained(tmp_path, weights)
    assert (tmp_path / "model.safetensors").read_bytes() == b"second"


def test_save_without_manifest_is_not_replaced(tmp_path):
    Component().save_without_manifest(tmp_path, b"first")
    with pytest.raises(FileExistsError, match="did not create"):
        Component().save_pretrained(tmp_path, b"second")
    assert (tmp_path / "model.safetensors").read_bytes() == b"first"
