"""Restyle and edit video with Stable Diffusion and optical flow."""

from importlib import import_module
from pathlib import Path
from typing import Any

# A wheel holds the pipeline, components/ and the templates in this directory. A checkout has them in its root.
if not Path(__file__).with_name("pipeline_videocontrolnet.py").exists():
    __path__.append(str(Path(__file__).parents[2]))

# Imported on first use, so that `videocontrolnet --help` does not wait for torch.
_EXPORT_MODULES = {
    "CachedFlow": ".components.flow.cache",
    "DiffusersPainter": ".components.diffusers_backend.painter",
    "DiffusersTranslator": ".components.diffusers_backend.translator",
    "DisFlow": ".components.hub.weightless_components",
    "FlowEstimator": ".components.flow.estimator",
    "FlowFormer": ".components.flow.flowformer.model",
    "FrameFusion": ".components.hub.weightless_components",
    "PRESETS": ".components.propagation.presets",
    "PaintRequest": ".components.propagation.painter",
    "PainterTraits": ".components.propagation.painter",
    "PaintingError": ".components.diffusion.painter",
    "RaftFlow": ".components.flow.raft",
    "RepaintMasker": ".components.hub.weightless_components",
    "VideoControlNetPipeline": ".pipeline_videocontrolnet",
    "open_video": ".reading",
    "plan": ".components.engine.plan",
    "propagate": ".components.engine.propagate",
    "write_video": ".writing",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name], __name__), name)
