"""Every patch of another library and every use of its private names. Check these when upgrading a dependency."""

import importlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


@contextmanager
def replace_attribute(target: object, name: str, value: object) -> Iterator[None]:
    """Set `target.name` within the context. On exit, restore the entry of `vars(target)`, or its absence."""
    was_set, original = name in vars(target), vars(target).get(name)
    setattr(target, name, value)
    try:
        yield
    finally:
        if was_set:
            setattr(target, name, original)
        else:
            delattr(target, name)


def get_execution_device(pipe: Any) -> torch.device:
    """Return the device on which a diffusers pipeline runs, even if offloaded; the CPU for any other object."""
    # Test the class: an AttributeError raised inside the property must propagate instead of selecting the CPU.
    return pipe._execution_device if hasattr(type(pipe), "_execution_device") else torch.device("cpu")


def get_signature_keys(pipeline_class: Any) -> tuple[list[str], list[str]]:
    """Return the names of a diffusers pipeline class's components and of its optional constructor arguments."""
    return pipeline_class._get_signature_keys(pipeline_class)


def offload_models(pipe: object) -> None:
    """Move all models to the CPU if `enable_model_cpu_offload` is active. diffusers does so only after a call."""
    for hook in getattr(pipe, "_all_hooks", ()):
        hook.offload()


def has_offload_hook(model: nn.Module) -> bool:
    return hasattr(model, "_hf_hook") or hasattr(model, "_diffusers_hook")


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_compiled_module(model: nn.Module) -> bool:
    return any(module._compiled_call_impl is not None or hasattr(module, "_orig_mod") for module in model.modules())


def unwrap_compiled_model(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """Copy in place, with one fused kernel on CUDA."""
    torch._foreach_copy_(destinations, sources)


def list_nested_tensors(tree: Sequence[object]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def clone_nested_tensors(tree: Sequence[object]) -> Any:
    return tree_map_only(Tensor, Tensor.clone, tree)


# The next two functions use importlib because diffusers' loader requires every module named in an import statement.
def import_controlnet_aux() -> ModuleType:
    """Import `controlnet_aux.processor`. It needs the decorator `torch.jit.script`, which torch has removed."""
    with warnings.catch_warnings(action="ignore"), replace_attribute(torch.jit, "script", lambda function: function):
        return importlib.import_module("controlnet_aux.processor")


def allow_torchmetrics_pickle() -> AbstractContextManager[None]:
    """Let `torch.load` unpickle files inside the torchmetrics package, which are as trusted as its code.

    torch 2.16 cannot read the bundled LPIPS weights with `weights_only=True`. All other files are loaded with it.
    """
    load, package_directory = torch.load, Path(str(importlib.import_module("torchmetrics").__file__)).parent

    def load_weights(path: Any, **options: Any) -> Any:
        options["weights_only"] = not (isinstance(path, str) and Path(path).is_relative_to(package_directory))
        return load(path, **options)

    return replace_attribute(torch, "load", load_weights)


def stop_gradio_queue(blocks: Any) -> None:
    """Stop the event queue of a launched `gr.Blocks`. Even when unused, its 1 kHz polling loop slows rendering."""
    blocks._queue.close()
