"""Device and dtype selection, with torch's GPU queries mocked."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from tests.support.command_line import make_fast_options
from tests.support.tiny import make_tiny_pipeline
from tests.support.tiny_hub_models import translate_tiny_clip
from videocontrolnet import cli
from videocontrolnet.components.diffusion import attention_memory, samplers
from videocontrolnet.jobs.devices import choose_device, choose_dtype
from videocontrolnet.jobs.errors import is_out_of_memory


def test_run_logs_device(clip, fast_model, tmp_path, capsys):
    options = [*make_fast_options(fast_model), "--prompt", "ink sketch", "--preview", "--device", "cpu"]
    assert cli.main(list(map(str, ["translate", clip, "-o", tmp_path / "out", *options]))) == 0
    assert "Running on the CPU.\n" in capsys.readouterr().err


@pytest.mark.parametrize(("cuda_version", "cause"), [(None, "built without CUDA"), ("13.0", "driver may be too old")])
def test_undetected_gpu_warns_with_install_hint(monkeypatch, cuda_version, cause):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    with pytest.warns(UserWarning, match=f"{cause}.*falling back to the CPU.*pytorch.org"):
        assert choose_device(None).type == "cpu"


def test_unsupported_gpu_falls_back_to_cpu_unless_requested(monkeypatch):
    def raise_cuda_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore lines")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    with pytest.warns(UserWarning, match=r"no kernel image.*device\); falling back to the CPU.*pytorch.org"):
        assert choose_device(None).type == "cpu"
    with pytest.raises(ValueError, match=r"--device cuda: .*no kernel image.*pytorch.org.*--device cpu"):
        choose_device("cuda")


def test_template_sets_default_gpu_dtype():
    gpu = torch.device("cuda")
    assert [choose_dtype(None, gpu), choose_dtype(None, gpu, "bfloat16")] == [torch.float16, torch.bfloat16]
    assert choose_dtype("float32", gpu, "bfloat16") == torch.float32


def test_chunked_attention_is_bounded_and_preserves_output(monkeypatch):
    pipe, score_counts = make_tiny_pipeline(), []
    expected = translate_tiny_clip(pipe).astype(int)

    class AttentionRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            if function is F.scaled_dot_product_attention and len(args) > 5 and not args[5]:
                score_counts.append(args[0][..., 0].numel() * args[1].shape[-2])
            return function(*args, **kwargs or {})

    monkeypatch.setattr(attention_memory, "MAX_ATTENTION_SCORES", 50_000)
    monkeypatch.setattr(samplers, "limit_attention_memory", lambda pipe: attention_memory.ChunkedAttention())
    with AttentionRecorder():
        assert abs(translate_tiny_clip(pipe) - expected).mean() < 0.1
    assert 40_000 < max(score_counts) <= 50_000


def test_metal_out_of_memory_error_is_recognized():
    assert is_out_of_memory(RuntimeError("Invalid buffer size: 4.30 GB"))
