"""ControlNet conditioning images, computed only for the frames that are generated."""

import re
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
import torch
from torch import Tensor

from ..compat import import_controlnet_aux
from ..footage.source_frames import align_to_frame_numbers, check_image_count, iterate_per_frame
from ..ops.images import as_rgb, match_size, resize_image, to_tensor
from ..propagation.painter import PaintRequest
from .crop import Crop
from .depth import ShotDepthEstimator

# Maps a request, its crop and the bool [1,1,h,w] inpainting mask to a conditioning image, [1,3,h,w] in [0, 1].
Annotator = Callable[[PaintRequest, Crop, Tensor], Tensor]
Condition = str | Callable[[PIL.Image.Image], Any]  # one of CONDITION_NAMES, or a function of a frame
DepthComponents = tuple[Any, Any]  # a transformers inverse depth model and its image processor

CANNY_THRESHOLDS = (100, 200)
AUX_ANNOTATORS = {
    "midas": "depth_midas",
    "hed": "softedge_hed",
    "lineart": "lineart_realistic",
    "lineart_coarse": "lineart_coarse",
    "lineart_anime": "lineart_anime",
}
CONDITION_NAMES = ("canny", "depth", "inpaint", "source", *AUX_ANNOTATORS)
# Keywords in ControlNet names. The conditions in the last line have no annotator and require `conditioning_frames`.
CONDITION_BY_KEYWORD = {
    "canny": "canny",
    "depth": "depth",
    "inpaint": "inpaint",
    "tile": "source",
    "softedge": "hed",
    "hed": "hed",
    "lineart_anime": "lineart_anime",
    "lineart": "lineart",
    **{keyword: keyword for keyword in ("openpose", "scribble", "seg", "normal", "normalbae", "mlsd")},
}


class ControlInput(NamedTuple):
    """The input of one ControlNet. `frames`, unless None, replaces the computed `condition`."""

    condition: Condition
    frames: Iterable[Any] | None

    @property
    def is_illumination_invariant(self) -> bool:
        return isinstance(self.condition, str) and self.condition != "source"


def broadcast_per_controlnet(name: str, value: Any, controlnet_count: int) -> list[Any]:
    """Expand the argument `name`, a single value or a list, to one entry per ControlNet."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, controlnet_count):
        raise ValueError(f"`{name}` has {len(values)} entries, but the pipeline has {controlnet_count} ControlNet(s).")
    return values * controlnet_count if len(values) == 1 else values


def parse_control_inputs(name: str, conditions: Any, frames: Any, controlnet_count: int) -> list[ControlInput]:
    """Pair the argument `name`, whose value is `conditions`, with the argument `conditioning_frames`."""
    conditions = conditions.split("+") if isinstance(conditions, str) else conditions
    conditions = broadcast_per_controlnet(name, conditions, controlnet_count)
    if controlnet_count == 1:
        return [ControlInput(conditions[0], frames)]
    return list(map(ControlInput, conditions, broadcast_per_controlnet("conditioning_frames", frames, len(conditions))))


def align_conditioning_frames(video: Iterable[Any], frames: Any, controlnet_count: int) -> Any:
    """Match `conditioning_frames` to the frame numbers of `video`, and validate their length."""
    if controlnet_count > 1 and isinstance(frames, list | tuple):
        return [align_conditioning_frames(video, sequence, 1) for sequence in frames]
    frames = align_to_frame_numbers(video, frames)
    check_image_count(frames, video, "conditioning frames")
    return frames


def infer_conditions(controlnet: Any) -> str:
    """Infer the conditions, joined by "+", from the ControlNets' Hub ids or paths. Their configs do not record them."""
    nets = controlnet if isinstance(controlnet, list | tuple) else getattr(controlnet, "nets", [controlnet])
    conditions = [_infer_condition(str(net.config.get("_name_or_path", ""))) for net in nets]
    if None in conditions:
        warnings.warn(
            'Cannot infer the condition of a ControlNet from its name; using "canny". '
            'To override this, load the pipeline with `conditions=`, for example "depth".',
            stacklevel=2,
        )
    return "+".join(condition or "canny" for condition in conditions)


def _infer_condition(name_or_path: str) -> str | None:
    path = re.sub(r"[/\\]snapshots[/\\]\w+", "", name_or_path).lower()
    for name in reversed(re.split(r"[/\\]", path.rstrip("/\\"))[-2:]):  # the model's directory, then its repository
        for keyword, condition in CONDITION_BY_KEYWORD.items():
            if re.search(rf"(?<![a-z]){keyword}(ing)?(?![a-z])", name):
                return condition
    return None


def make_annotator(control: ControlInput, device: torch.device, depth: DepthComponents | None) -> Annotator:
    condition, frames = control
    if frames is not None:
        return partial(_annotate_crop, _make_conditioning_frame_reader(frames))
    if callable(condition):
        return partial(_annotate_crop, lambda request: condition(PIL.Image.fromarray(request.source)))
    match condition:
        case "canny":
            return compute_canny_condition
        case "inpaint":
            return compute_inpaint_condition
        case "source":
            return partial(_annotate_crop, lambda request: request.source)
        case "depth":
            return partial(_annotate_crop, _make_depth_annotator(depth, device))
        case name if name in AUX_ANNOTATORS:
            return partial(_annotate_crop, _make_aux_annotator(name, device))
    raise ValueError(
        f"Unknown condition {condition!r}. Expected one of {', '.join(CONDITION_NAMES)}, or conditioning frames."
    )


def compute_canny_condition(request: PaintRequest, crop: Crop, _: Tensor) -> Tensor:
    """Detect edges after cropping, so that they are one pixel wide at the model's resolution."""
    upscale_factor = max(1, crop.shape[0] / len(request.source[crop.window]))  # upsampling reduces all gradients
    low, high = (threshold / upscale_factor for threshold in CANNY_THRESHOLDS)
    return to_tensor(cv2.Canny(crop.extract_view(request.source), low, high), "cpu").expand(-1, 3, -1, -1)


def compute_inpaint_condition(request: PaintRequest, crop: Crop, mask: Tensor) -> Tensor:
    """The inpainting ControlNet expects the image with its masked pixels set to −1."""
    return to_tensor(crop.extract_view(request.canvas), "cpu").masked_fill(mask.cpu(), -1)


def _annotate_crop(annotate: Callable[[PaintRequest], Any], request: PaintRequest, crop: Crop, _: Tensor) -> Tensor:
    """`annotate` returns the condition of the full frame, at any resolution."""
    return to_tensor(crop.extract_view(resize_image(as_rgb(annotate(request)), request.source.shape)), "cpu")


def _make_conditioning_frame_reader(frames: Iterable[Any]) -> Callable[[PaintRequest], np.ndarray]:
    """Read `frames` once, lazily. The frames of the current GoP are cached for its repairs."""
    indexed_frames = enumerate(iterate_per_frame(frames, "conditioning frames"))
    cache: dict[int, np.ndarray] = {}

    def read_frame(request: PaintRequest) -> np.ndarray:
        for index in [index for index in cache if index < request.gop_start]:
            del cache[index]
        while request.index not in cache:
            index, image = next(indexed_frames)
            if index >= request.gop_start:
                cache[index] = match_size(as_rgb(image), request.source.shape, f"Conditioning frame {index}")
        return cache[request.index]

    return read_frame


def _make_depth_annotator(depth: DepthComponents | None, device: torch.device) -> ShotDepthEstimator:
    model, processor = depth or (None, None)
    if model is None or processor is None:
        raise ValueError(
            'The condition "depth" requires the components `depth_estimator` and `depth_processor`. '
            'Load the template "depth", or pass `conditions="midas"` or `conditioning_frames`.'
        )

    def estimate_depth(image: np.ndarray) -> Tensor:
        inputs = processor(images=PIL.Image.fromarray(image), return_tensors="pt").pixel_values
        return model(pixel_values=inputs.to(device, model.dtype)).predicted_depth

    return ShotDepthEstimator(estimate_depth)


def _make_aux_annotator(name: str, device: torch.device) -> Callable[[PaintRequest], Any]:
    processors = import_controlnet_aux()
    detector = processors.Processor(AUX_ANNOTATORS[name]).processor.to(device)
    options = processors.MODEL_PARAMS[AUX_ANNOTATORS[name]]

    def run_detector(request: PaintRequest) -> PIL.Image.Image:
        side = max(64, min(request.source.shape[:2]))
        return detector(PIL.Image.fromarray(request.source), detect_resolution=side, image_resolution=side, **options)

    def estimate_midas_depth(image: np.ndarray) -> Tensor:
        shape = [max(64, 64 * round(side * 384 / min(image.shape[:2]) / 64)) for side in image.shape[:2]]
        return detector.model(2 * to_tensor(resize_image(image, tuple(shape)), device) - 1)

    return ShotDepthEstimator(estimate_midas_depth, name) if name == "midas" else run_detector
