from pathlib import Path

import pytest
from diffusers import StableDiffusionXLControlNetInpaintPipeline, StableDiffusionXLInpaintPipeline

from videocontrolnet.cli.options import build_parser
from videocontrolnet.components.diffusers_backend.translator import DiffusersTranslator
from videocontrolnet.components.diffusion.pipeline_signature import IMG2IMG_STRENGTH
from videocontrolnet.components.hub.template_format import PipelineTemplate
from videocontrolnet.job import Job
from videocontrolnet.jobs.settings import format_option
from videocontrolnet.ui.form import LABELS, NUMERIC_FIELDS, make_default_form, parse_form, replace_options_with_labels
from videocontrolnet.ui.session import AppContext, Session


def parse_with_cli(name, text):
    options = vars(build_parser().parse_args(["translate", "in", "-o", "out", f"{format_option(name)}={text}"]))
    return getattr(Job(Path(), Path(), prompt="ink", **{name: options[name]}), name)


def parse_with_form(name, text):
    return getattr(Job(Path(), Path(), **parse_form(make_default_form() | {"prompt": "ink", name: text})), name)


@pytest.mark.parametrize("name", NUMERIC_FIELDS)
def test_field_accepts_and_rejects_same_values_as_cli_option(name):
    for text in ("0", "1", " 7 ", "-1", "0.5", "2.5", "0,5", "1e3", "abc", "nan", "inf", str(2**64 - 1), str(2**64)):
        try:
            expected = parse_with_cli(name, text)
        except ValueError:
            with pytest.raises(ValueError) as error:
                parse_with_form(name, text)
            assert replace_options_with_labels(str(error.value)).startswith(f"“{LABELS[name]}” must be")
        else:
            assert parse_with_form(name, text) == expected


def test_only_options_with_a_field_are_replaced_by_labels():
    message = replace_options_with_labels("--steps 1 at --strength 0.5, with --mask-feather")
    assert message == "“Steps” 1 at “Strength” 0.5, with --mask-feather"


@pytest.mark.parametrize(
    ("pipeline_class", "strength"),
    [(StableDiffusionXLControlNetInpaintPipeline, 1), (StableDiffusionXLInpaintPipeline, IMG2IMG_STRENGTH)],
)
def test_default_strength_matches_cli_default_for_model(pipeline_class, strength, tmp_path):
    pipe = DiffusersTranslator(object.__new__(pipeline_class), PipelineTemplate("base"), flow=None)
    form = Session(AppContext(pipe, {}, None, tmp_path)).form
    assert parse_form(form | {"prompt": "ink"})["strength"] == strength
