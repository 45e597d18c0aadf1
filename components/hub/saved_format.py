"""The directory layout that `save_pretrained` writes, and its validation. docs/hub.md describes the layout."""

import json
import re
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline

from ..flow.flowformer.model import FlowFormer
from ..flow.raft import RaftFlow
from ..storage.manifest import open_model_directory
from ..storage.overwrite_policy import check_replaceable
from .families import check_stable_diffusion_family
from .fetching import choose_variant, list_model_files
from .flatten import build_community_source
from .model_card import CARD_START, write_model_card
from .weightless_components import DisFlow, FrameFusion, RepaintMasker

SAVED_FORMAT_VERSION = 1
SAVED_CLASS_NAME = ["videocontrolnet", "VideoControlNetPipeline"]
# diffusers lets a caller override a component only if its library is already imported. It imports the directory's
# videocontrolnet.py under this module name, so overriding works without this package.
SAVED_LIBRARY = "diffusers_modules.local.videocontrolnet"
PIPELINE_CODE_FILENAMES = ("pipeline.py", "videocontrolnet.py")
CUSTOM_COMPONENT_CLASSES: dict[str, Any] = {
    cls.__name__: cls for cls in (DisFlow, FlowFormer, RaftFlow, RepaintMasker, FrameFusion)
}
UNSAVABLE_ADAPTER_MESSAGE = "This pipeline has {0}, which `save_pretrained` does not support. Nothing was saved. {1}"


def build_portable_index(pipe: DiffusionPipeline) -> dict[str, Any]:
    """Return a model_index.json that diffusers can load without this package."""
    config = json.loads(pipe.to_json_string())
    index = {name: value for name, value in config.items() if name[0] != "_" or name == "_diffusers_version"}
    internal_packages = ("videocontrolnet", "diffusers_modules", __name__.split(".")[0])
    for name in pipe.components:
        library, class_name = index[name]
        if class_name in CUSTOM_COMPONENT_CLASSES and library.split(".")[0] in internal_packages:
            index[name] = [SAVED_LIBRARY, class_name]
    # diffusers saves additional ControlNets in sibling directories, but downloads only those that the index lists.
    for controlnet_index in range(1, len(getattr(pipe.controlnet, "nets", ()))):
        index[f"controlnet_{controlnet_index}"] = ["diffusers", "ControlNetModel"]
    return index | {"_class_name": SAVED_CLASS_NAME, "_format_version": SAVED_FORMAT_VERSION}


def find_custom_components(index: Mapping[str, Any]) -> dict[str, str]:
    """Map component names to class names, for the classes that this package defines."""
    return {name: entry[1] for name, entry in index.items() if isinstance(entry, list) and entry[:1] == [SAVED_LIBRARY]}


def check_model_index(index: Mapping[str, Any]) -> None:
    check_stable_diffusion_family(index)
    version = index.get("_format_version", SAVED_FORMAT_VERSION)
    if version != SAVED_FORMAT_VERSION:
        raise ValueError(
            f"The saved pipeline has _format_version={version!r}; expected {SAVED_FORMAT_VERSION}. "
            "Upgrade videocontrolnet, or run the code saved with the pipeline: "
            "`DiffusionPipeline.from_pretrained(..., trust_remote_code=True)`."
        )


def write_pipeline_code(directory: Path, index: Mapping[str, Any]) -> None:
    """Every loading path of diffusers expects a different filename, and none downloads imported files."""
    source_code = build_community_source().encode()
    component_filenames = [f"{name}/{SAVED_LIBRARY}.py" for name in find_custom_components(index)]
    for filename in (*PIPELINE_CODE_FILENAMES, *component_filenames):
        (directory / filename).parent.mkdir(parents=True, exist_ok=True)
        (directory / filename).write_bytes(source_code)
    flow_library = index["flow"][0]
    if flow_library not in (SAVED_LIBRARY, None):
        warnings.warn(
            f"The flow estimator's code is not saved. To load it elsewhere, add it as flow/{flow_library}.py.",
            stacklevel=2,
        )


def strip_local_paths(directory: Path, index: Mapping[str, Any]) -> None:
    """A component's config records the path that it was loaded from, which must not be published."""
    for name in index:
        for path in (directory / name).glob("*config.json"):
            config = json.loads(path.read_text("utf-8"))
            stripped = {key: value for key, value in config.items() if key not in ("_name_or_path", "name_or_path")}
            if stripped != config:
                path.write_text(json.dumps(stripped, indent=2) + "\n", "utf-8")


def load_custom_component(directory: Path, class_name: str, dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
    """Instantiate this package's class, so that no code from `directory` is executed."""
    if class_name not in CUSTOM_COMPONENT_CLASSES:
        raise ValueError(f"Unknown component class {class_name!r}. Upgrade videocontrolnet.")
    component_class = CUSTOM_COMPONENT_CLASSES[class_name]
    if not issubclass(component_class, torch.nn.Module):
        return component_class.from_pretrained(directory)
    variant = options.get("variant")
    if variant in (None, "fp16"):
        variant = choose_variant(list_model_files(directory), ["."], prefer_fp16=variant == "fp16")
    return component_class.from_pretrained(
        str(directory), dtype=dtype, variant=variant, use_safetensors=options["use_safetensors"]
    )


def check_no_adapters(pipe: DiffusionPipeline) -> None:
    """diffusers would save adapter weights under keys that no loader reads."""
    models = [component for component in pipe.components.values() if isinstance(component, torch.nn.Module)]
    layers = [layer for model in models for layer in model.modules()]
    if any(type(layer).__module__.startswith("peft.") for layer in layers):
        hint = "To merge it into the weights, call `pipe.fuse_lora()` and `pipe.unload_lora_weights()` first."
        raise ValueError(UNSAVABLE_ADAPTER_MESSAGE.format("a LoRA", hint))
    if any(isinstance(getattr(layer, "processor", None), torch.nn.Module) for layer in layers):
        hint = "Call `pipe.unload_ip_adapter()` first, and reload the adapter after loading the pipeline."
        raise ValueError(UNSAVABLE_ADAPTER_MESSAGE.format("an IP-Adapter or another attention adapter", hint))


def open_staging_directory(directory: Path) -> AbstractContextManager[Path]:
    """Yield a temporary directory whose files move to `directory`, unless one would overwrite a user file."""
    for name in ("model_index.json", *PIPELINE_CODE_FILENAMES):
        check_replaceable(directory / name)  # fail before writing gigabytes
    return open_model_directory(directory / "model_index.json", SAVED_CLASS_NAME, is_owned=_has_model_card)


def stage_model_card(pipe: DiffusionPipeline, staging_directory: Path, directory: Path) -> None:
    """Preserve the text around an existing card. A README without the card markers is left unmodified."""
    readme_path = directory / "README.md"
    if readme_path.exists():
        if not _has_model_card(readme_path):
            warnings.warn(f"{readme_path} has no videocontrolnet markers, so no model card is written.", stacklevel=3)
            return
        (staging_directory / "README.md").write_bytes(readme_path.read_bytes())
    write_model_card(pipe, staging_directory)


def check_no_stale_weights(staging_directory: Path, directory: Path, variant: str | None) -> None:
    """Raise FileExistsError if a loader would read files of a previous save along with, or instead of, the new ones."""
    infix = re.escape(f".{variant}") if variant else ""
    weights_pattern = re.compile(rf"\w+{infix}(-\d+-of-\d+)?\.safetensors|\w+\.safetensors\.index{infix}\.json")
    stale_paths = [
        path
        for component_directory in staging_directory.iterdir()
        for path in (directory / component_directory.name).glob("*")
        if weights_pattern.fullmatch(path.name) and not (component_directory / path.name).exists()
    ]
    controlnet_count = len(list(staging_directory.glob("controlnet*")))
    if controlnet_count > 1:
        stale_paths += directory.glob(f"controlnet_{controlnet_count}")
    if stale_paths:
        raise FileExistsError(f"{stale_paths[0]} would be loaded with this pipeline. Remove it, or save elsewhere.")


def _has_model_card(path: Path) -> bool:
    return path.name == "README.md" and CARD_START.encode() in path.read_bytes()
