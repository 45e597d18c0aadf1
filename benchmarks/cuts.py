"""Compare the cut detector with two detectors of PySceneDetect. Requires `pip install scenedetect`."""

import argparse
from collections.abc import Sequence

import cv2
import numpy as np

from videocontrolnet.components.footage.scene_detection import mark_shots
from videocontrolnet.components.footage.source_frames import DEFAULT_MAX_AREA, read_frames

from .clips import add_clips_argument, load_clips

KNOWN_CUTS = {"street-cuts": {30, 76}}


def detect_cuts(clip: Sequence[np.ndarray], detector_name: str) -> set[int]:
    if detector_name == "videocontrolnet":
        frames = mark_shots(read_frames(clip, None, feather=0, max_area=DEFAULT_MAX_AREA))
        return {frame.shot.start for frame in frames} - {0}
    import scenedetect  # optional, and not needed for --help

    detector = getattr(scenedetect, detector_name)(min_scene_len=1)
    times = [scenedetect.FrameTimecode(index, 24.0) for index in range(len(clip))]
    results = [detector.process_frame(time, frame[..., ::-1].copy()) for time, frame in zip(times, clip, strict=True)]
    return {cut.frame_num for cuts in (*results, detector.post_process(times[-1])) for cut in cuts}


def build_cases(clips: dict[str, np.ndarray]) -> dict[str, list[tuple[Sequence[np.ndarray], set[int]]]]:
    """Return, by case title, pairs of a clip and its expected cut indices."""
    shots = [[cv2.resize(frame, (256, 144)) for frame in clip[:20]] for clip in clips.values()]
    pairs = list(zip(shots, shots[1:] + shots[:1], strict=True))
    return {
        "unmodified clips": [(list(clip), KNOWN_CUTS.get(name, set())) for name, clip in clips.items()],
        "cut in the middle": [(first + second, {20}) for first, second in pairs],
        "cuts at frame 1 and the last frame": [([first[0], *second, first[0]], {1, 21}) for first, second in pairs],
        "flash": [([*shot[:10], cv2.add(shot[10], np.full(3, 140.0)), *shot[11:]], set()) for shot in shots],
        "4× speed": [(list(clip[::4]), set()) for name, clip in clips.items() if name not in KNOWN_CUTS],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_clips_argument(parser)
    for title, examples in build_cases(load_clips(parser.parse_args().clips, area=256 * 144)).items():
        for detector_name in ("videocontrolnet", "ContentDetector", "AdaptiveDetector"):
            results = [(detect_cuts(clip, detector_name), expected) for clip, expected in examples]
            false_negatives = sum(len(expected - detected) for detected, expected in results)
            false_positives = sum(len(detected - expected) for detected, expected in results)
            print(f"{title}, {detector_name}: {false_negatives} false negatives, {false_positives} false positives")


if __name__ == "__main__":
    main()
