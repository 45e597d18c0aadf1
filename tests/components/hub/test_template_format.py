import json

import pytest

from videocontrolnet.components.hub.template_format import PipelineTemplate, read_template

CONTROLNETS = [{"id": "a/net", "condition": "canny"}]
FIELDS = {"base": "a/b", "controlnets": CONTROLNETS, "guidance_scale": 2.0, "description": "Café"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["t.json", "T.JSON", "t.json.txt"])
def test_template_loads_with_any_encoding_and_extension(tmp_path, encoding, name):
    (tmp_path / name).write_text(json.dumps(FIELDS, ensure_ascii=False, indent=1), encoding, newline="\r\n")
    assert read_template(tmp_path / name) == PipelineTemplate(**FIELDS)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"guidance_scale": "2.5"}, {"guidance_scale": 2.5}),
        ({"guidance_scale": None, "flow": None, "depth": ""}, {"guidance_scale": None}),
        ({"flow": "RAFT", "controlnets": [{"id": "a/net", "condition": "Canny"}]}, {"flow": "raft"}),
        ({"base": " a/c ", "controlnets": CONTROLNETS[0]}, {"base": "a/c"}),
        ({"pipeline": "Flux2KleinPipeline", "steps": "4"}, {"pipeline": "Flux2KleinPipeline", "steps": 4}),
    ],
)
def test_field_values_are_normalized(tmp_path, overrides, expected):
    (tmp_path / "t.json").write_text(json.dumps(FIELDS | overrides))
    assert read_template(tmp_path / "t.json") == PipelineTemplate(**FIELDS | expected)


@pytest.mark.parametrize("base", ["./models/custom", ".\\models\\custom"])
def test_paths_resolve_relative_to_template_file(tmp_path, base):
    (tmp_path / "t.json").write_text(json.dumps(FIELDS | {"base": base}))
    assert read_template(tmp_path / "t.json").base == str(tmp_path / "models" / "custom")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        *(
            (json.dumps(FIELDS | {"guidance_scale": invalid}), "guidance_scale.*number")
            for invalid in ("2,5", True, -1, [])
        ),
        (json.dumps(FIELDS | {"guidance_scale": float("nan")}), "expected a finite number.*got NaN"),
        (json.dumps(FIELDS | {"base": 3}), '"base", expected a non-empty string, got 3'),
        (json.dumps(FIELDS | {"controlnets": [{"id": "a/net"}]}), '"condition" is missing'),
        (json.dumps(FIELDS | {"controlnets": []}), '"controlnets" is required'),
        (json.dumps(FIELDS | {"pipeline": "utils"}), 'no pipeline "utils"'),
        (json.dumps(FIELDS | {"steps": 4}), 'require "pipeline"'),
        (json.dumps(FIELDS | {"repair": 0.2}), 'require "pipeline"'),
        ('{"base": "a/b", "base": "a/c"}', 'duplicate key "base"'),
        ('{"base": "a/b"\n"flow": "dis"}', "line 2"),
        ('{"description": "Café"}', "UTF-8"),
        ("[]", "expected an object"),
    ],
)
def test_invalid_template_raises_single_line_error(tmp_path, text, reason):
    (tmp_path / "t.json").write_text(text, "cp1252")
    with pytest.raises(ValueError, match=rf"\A.*t\.json is not a valid template: .*{reason}.*\Z"):
        read_template(tmp_path / "t.json")
