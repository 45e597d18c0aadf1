"""The pipeline's extensions of diffusers' loading and saving methods."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import DiffusionPipeline
from huggingface_hub import file_exists

from ..diffusion.prompts import expand_inversions
from ..storage.atomic_write import write_file
from .families import check_stable_diffusion_family
from .fetching import get_component_dtype
from .model_card import write_model_card
from .saved_format import (
    SAVED_CLASS_NAME,
    build_portable_index,
    check_model_index,
    check_no_adapters,
    check_no_stale_weights,
    find_custom_components,
    load_custom_component,
    open_staging_directory,
    stage_model_card,
    strip_local_paths,
    write_pipeline_code,
)
from .single_files import detect_checkpoint_class, load_single_file
from .template_format import read_template
from .templates import NO_SAFETY_CHECKER_WARNING, load_template

UPLOAD_OPTIONS = ("repo_id", "commit_message", "private", "token", "create_pr")

# A typing placeholder for DiffusionPipeline: diffusers' loader rejects a module with two of its subclasses.
_PipelineBase: Any = object


class LoadingMixin(_PipelineBase):
    """Must precede `DiffusionPipeline` in the pipeline's base classes."""

    @classmethod
    def from_template(
        cls,
        template: str | os.PathLike[str] = "canny",
        *,
        base: str | os.PathLike[str] | None = None,
        flow: Any = None,
        dtype: torch.dtype | dict[str, torch.dtype] = torch.float32,
        **from_pretrained_options: Any,
    ) -> Self:
        """Load the pipeline that a template describes.

        Args:
            template: A name in model_index_templates/, or the path of a JSON file in that format.
            base: Overrides the template's base model: a Hub id, a directory or a single .safetensors file.
            flow: Overrides its flow estimator: "flowformer", "raft", "dis", a FlowFormer checkpoint or an estimator.
            dtype: The dtype of all models except the flow estimator. Half precision fetches fp16 files if they exist.
            from_pretrained_options: Such as `safety_checker=None`, `scheduler=`, `controlnet=` or `token=`.

        Raises:
            OSError: A model could not be fetched.
            ValueError: The template is unknown, or the base model is a pickle or of another family, such as SDXL.
        """
        return load_template(cls, read_template(template), base, flow, dtype=dtype, **from_pretrained_options)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **options: Any) -> Self:
        """As in diffusers. A saved pipeline is loaded with this code, so it needs no `trust_remote_code`."""
        options.setdefault("use_safetensors", True)
        if "torch_dtype" not in options:
            options.setdefault("dtype", torch.float32)  # the libraries' defaults differ
        source = pretrained_model_name_or_path
        directory = Path(source if Path(source).is_dir() else cls.download(str(source), **options))
        for name, class_name in find_custom_components(cls._dict_from_json_file(directory / cls.config_name)).items():
            if name not in options:
                # Flow is estimated in float32 unless a `dtype` dict overrides it.
                dtype = get_component_dtype(options["dtype"] if isinstance(options.get("dtype"), dict) else None, name)
                options[name] = load_custom_component(directory / name, class_name, dtype, options)
        pipe = super().from_pretrained(str(directory), **options)
        pipe.register_to_config(_name_or_path=str(source))
        return pipe

    @classmethod
    def from_single_file(cls, pretrained_model_link_or_path: str | os.PathLike[str], **options: Any) -> Self:
        """As in diffusers, for .safetensors files only. Pass `controlnet=`."""
        source = pretrained_model_link_or_path
        check_stable_diffusion_family({"_class_name": detect_checkpoint_class(source, options)})
        pipe = load_single_file(super().from_single_file, source, **options)
        if pipe.safety_checker is None and "safety_checker" not in options:
            warnings.warn(NO_SAFETY_CHECKER_WARNING, stacklevel=2)
        return pipe

    @classmethod
    def from_pipe(cls, pipeline: DiffusionPipeline, **options: Any) -> Self:
        """As in diffusers, but missing components get their defaults, and shared models preserve their dtype."""
        missing_components = {name: None for name in cls._optional_components if name not in pipeline.components}
        if "torch_dtype" not in options:
            options.setdefault("dtype", pipeline.unet.dtype)
        # diffusers would drop the source pipeline's flow network, and cast one that is passed as an argument.
        flow = options.pop("flow", pipeline.components.get("flow"))
        pipe = super().from_pipe(pipeline, **missing_components | options | {"flow": None})
        if flow is not None:
            pipe.register_modules(flow=flow)
        return pipe

    @classmethod
    def _dict_from_json_file(cls, json_file: str | os.PathLike[str]) -> dict[str, Any]:
        """Every loader of this class reads the index here, before it downloads any weights."""
        index = super()._dict_from_json_file(json_file)
        check_model_index(index)
        # The saved name would make diffusers execute the repository's code instead of this class.
        return index | {"_class_name": cls.__name__} if index.get("_class_name") == SAVED_CLASS_NAME else index

    @classmethod
    def load_config(cls, *args: Any, **options: Any) -> Any:
        """Return the index without the custom components, which `from_pretrained` loads itself."""
        result = super().load_config(*args, **options)
        index = result[0] if isinstance(result, tuple) else result
        index.update({name: [None, None] for name in find_custom_components(index)})
        return result

    @classmethod
    def extract_init_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        """The first method of this class that receives the index when `DiffusionPipeline` does the loading."""
        check_model_index(config_dict)
        index = {name: value for name, value in config_dict.items() if not re.fullmatch(r"controlnet_\d+", name)}
        return super().extract_init_dict(index, **options)

    def maybe_convert_prompt(self, prompt: str | list[str], tokenizer: Any) -> str | list[str]:
        return expand_inversions(prompt, tokenizer)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        safe_serialization: bool = True,
        variant: str | None = None,
        max_shard_size: int | str | None = None,
        push_to_hub: bool = False,
        **options: Any,
    ) -> None:
        """As in diffusers, with the code and a model card, so that the directory loads without this package.

        Raises:
            ValueError: A LoRA or an IP-Adapter is loaded.
            FileExistsError: A user file would be overwritten.
        """
        check_no_adapters(self)
        directory = Path(save_directory)
        upload_options = {name: options.pop(name) for name in UPLOAD_OPTIONS if name in options}
        with open_staging_directory(directory) as staging_directory:
            super().save_pretrained(str(staging_directory), safe_serialization, variant, max_shard_size, **options)
            check_no_stale_weights(staging_directory, directory, variant)
            strip_local_paths(staging_directory, build_portable_index(self))
            stage_model_card(self, staging_directory, directory)
        if push_to_hub:  # diffusers would upload the directory's other files too
            upload_options.setdefault("repo_id", directory.resolve().name)
            self.push_to_hub(safe_serialization=safe_serialization, variant=variant, **upload_options)

    def push_to_hub(self, repo_id: str, *args: Any, **options: Any) -> Any:
        check_no_adapters(self)  # before the repository is created
        return super().push_to_hub(repo_id, *args, **options)

    def save_config(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **options: Any) -> None:
        """Write the index and the code that it references. diffusers calls this after saving the components."""
        with open_staging_directory(Path(save_directory)) as staging_directory:
            write_pipeline_code(staging_directory, build_portable_index(self))
            super().save_config(str(staging_directory), push_to_hub, **{"repo_id": Path(save_directory).name} | options)

    def to_json_file(self, json_file_path: str | os.PathLike[str]) -> None:
        write_file(json_file_path, json.dumps(build_portable_index(self), indent=2, sort_keys=True) + "\n")

    def _upload_folder(self, working_dir: str | os.PathLike[str], repo_id: str, **options: Any) -> Any:
        # diffusers has already replaced the generated card with the repository's, or with an empty template.
        if not file_exists(repo_id, "README.md", token=options.get("token")):
            Path(working_dir, "README.md").unlink(missing_ok=True)
        write_model_card(self, Path(working_dir), repo_id)
        return super()._upload_folder(working_dir, repo_id, **options)
