"""Device and dtype selection."""

import shutil
import warnings

import torch

INSTALL_HINT = "Install a build of torch for your GPU and driver from https://pytorch.org/get-started/locally/"


def choose_device(name: str | None, local_rank: int = 0) -> torch.device:
    """Default to the GPU. If one is installed but unusable, warn and fall back to the CPU."""
    try:
        device = torch.device(name or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", local_rank % max(1, torch.cuda.device_count()))
        torch.ones(1, device=device).add_(1).item()  # an unsupported GPU fails only when a kernel runs
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on the missing backend
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if name is not None:
            hint = f"{INSTALL_HINT} or try" if name in ("cuda", "cuda:0") else "Try"
            raise ValueError(f"--device {name}: torch cannot use it ({cause}). {hint} --device cpu") from error
    else:
        if name is not None or device.type != "cpu" or not shutil.which("nvidia-smi"):  # installed with the driver
            return device
        cause = "it was built without CUDA" if torch.version.cuda is None else "the driver may be too old"
    message = f"torch {torch.__version__} cannot use the GPU ({cause}); falling back to the CPU, which is much slower"
    warnings.warn(f"{message}. {INSTALL_HINT}", stacklevel=2)
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"Running on {device} ({torch.cuda.get_device_name(device)})."
    return f"Running on {'the CPU' if device.type == 'cpu' else device}."


def choose_dtype(name: str | None, device: torch.device, gpu_default: str | None = None) -> torch.dtype:
    """`gpu_default` is the template's GPU dtype, if it specifies one."""
    if name is not None:
        return getattr(torch, name)
    if device.type != "cpu":
        return getattr(torch, gpu_default or "float16")
    # Without these instructions bfloat16 is emulated, and slower than float32.
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
