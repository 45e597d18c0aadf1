from typing import get_protocol_members

from diffusers import StableDiffusionControlNetInpaintPipeline

from tests.support.tiny import make_tiny_components, make_tiny_pipeline
from videocontrolnet import DiffusersTranslator, DisFlow
from videocontrolnet.components.diffusion.backend import Backend
from videocontrolnet.components.hub.template_format import PipelineTemplate


def make_translator():
    template = PipelineTemplate("base", controlnets=[{"id": "net", "condition": "canny"}], steps=7)
    return DiffusersTranslator(StableDiffusionControlNetInpaintPipeline(**make_tiny_components()), template, DisFlow())


def test_both_backends_implement_protocol():
    """mypy cannot check this for the pipeline, whose diffusers base class is untyped."""
    for backend in (make_tiny_pipeline(), make_translator()):
        assert not [name for name in get_protocol_members(Backend) if not hasattr(backend, name)]


def test_fingerprint_settings_match_stored_format():
    assert make_tiny_pipeline().fingerprint_settings == ["canny", 7.5]
    assert make_translator().fingerprint_settings == ["canny", 7.5, "StableDiffusionControlNetInpaintPipeline", 7, None]
