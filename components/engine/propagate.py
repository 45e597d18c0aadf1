"""`propagate`: source frames are tracked, grouped into GoPs, generated and composited."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from ..compositing.compositor import Compositor
from ..propagation.output import OutputFrame
from ..propagation.synthesis import PatchPainter
from ..user_keyframes.validation import check_shots_have_keyframes
from .builder import EngineBuilder
from .config import PropagationConfig, accept_config_options
from .gop_loop import generate_gops


def propagate_with_config(video: Iterable[Any], config: PropagationConfig) -> Iterator[OutputFrame]:
    """Lazily yield one output frame per frame of `video`, in order and at the same resolution.

    `video` is an iterable of PIL images or arrays, an [F,H,W,3] array or an [F,3,H,W] tensor.
    """
    if config.painter is None and not config.keyframes:
        raise ValueError("There is nothing to propagate: pass `keyframes`, a `painter` or both.")
    if config.painter is None and len(config.repaint_at):
        raise ValueError("`repaint_at` requires a `painter`.")
    if config.layer_only:  # the frames under the layers are not output, so they are not generated
        config = replace(config, painter=None, repaint_at=())
    painter, shots = config.painter, config.shots
    engine = EngineBuilder(video, config, has_painter=painter is not None)
    keyframes = engine.keyframes
    if config.layer_only and not keyframes.layers:
        raise ValueError("`layer_only` requires a layer, but no keyframe has transparency.")
    frames = engine.read_source_frames()
    compositor = Compositor(
        keyframes, engine.build_motion_estimator(), has_painter=painter is not None, layer_only=config.layer_only
    )
    if painter is None:
        painter = PatchPainter(keyframes.references, engine.motion.device)
        if keyframes.references:
            check_shots_have_keyframes(video, engine.mask, keyframes, shots, config.max_area)
            frames = painter.observe_frames(frames)
    if shots is not None:
        last_shot = max(shots, default=-1)
        frames = takewhile(lambda frame: frame.shot.number <= last_shot, frames)
        frames = (frame for frame in frames if frame.shot.number in shots)
    keyframe_generator, b_frame_generator = engine.build_generators(painter)
    gops = generate_gops(
        compositor.track_user_images(frames),
        engine.planner,
        keyframe_generator,
        b_frame_generator.generate_b_frames,
        records=config.records,
        resume=config.resume,
    )
    return compositor.composite_gops(gops)


propagate = accept_config_options(propagate_with_config, PropagationConfig)
