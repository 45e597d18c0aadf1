"""Edge case videos, and utilities that generate and measure test media."""

import subprocess

import av
import numpy as np
import pytest

from tests.support.edge_case_builder import build_edge_cases
from tests.support.system import require_program, skip_or_fail

VALID_CASES = [
    *("plain.mp4", "rotate_90.mp4", "rotate_180.mp4", "rotate_270.mp4", "my café 100% (take %d).mp4"),
    *("variable_rate.mp4", "ntsc_2997.mp4", "odd_size.webm", "anamorphic.mp4", "ten_bit.mp4", "hdr_hlg.mov"),
    *("hdr_pq.mp4", "full_range.mp4", "bars_bt709.mp4", "bars_bt601.mp4", "grayscale.mkv", "alpha.webm"),
    *("animated.gif", "aac_audio.mp4", "pcm_audio.mov", "opus_audio.webm", "late_start.ts", "cover_art.mp4"),
    *("single_frame.mp4", "image_sequence"),
]
INVALID_CASES = [
    *("bad_empty.mp4", "bad_text.mp4", "bad_audio_only.mp4", "bad_audio_with_cover.m4a"),
    *("bad_truncated.mp4", "bad_truncated.mkv", "bad_no_index.mp4"),
]


@pytest.fixture(scope="session")
def edge_case_videos(tmp_path_factory):
    """File name -> (path, expected properties)."""
    if b"zscale" not in subprocess.check_output([require_program("ffmpeg"), "-v", "error", "-filters"]):
        skip_or_fail("requires ffmpeg with the zscale filter")
    directory = tmp_path_factory.mktemp("edge_cases")
    expected = build_edge_cases(directory)
    assert sorted(expected) == sorted(VALID_CASES + INVALID_CASES)
    return {name: (directory / name, expectation) for name, expectation in expected.items()}


def run_ffmpeg(options, output, source=None):
    """Run the ffmpeg executable. `options` is split on whitespace, so it must not contain paths."""
    inputs = [] if source is None else ["-i", source]
    subprocess.run(
        [require_program("ffmpeg"), "-nostdin", "-v", "error", *inputs, *options.split(), output], check=True
    )
    return output


def make_counter_input(seconds=3, rate=10, size="64x48"):
    """Return ffmpeg input options for a clip whose frame n is uniform gray with value 8n."""
    return f"-f lavfi -i color=s={size}:r={rate}:d={seconds},format=gbrp,geq=r=8*N:g=8*N:b=8*N,format=yuv420p"


def read_counter_values(frames):
    """Return the indices that frames of `make_counter_input` encode."""
    return [round(frame.mean() / 8) for frame in frames]


def measure_color_bar_error(frame, expected):
    """Return the maximum error on the color bars, in 8-bit levels."""
    height, width = frame.shape[:2]
    errors = [np.abs(frame[int(y * height), int(x * width)].astype(int) - rgb).max() for x, y, rgb in expected["bars"]]
    return max(errors, default=0)


def measure_audio_span(path):
    """Return the audio's onset (amplitude > 0.2) and end, in seconds after the first video frame."""
    with av.open(path) as container:
        origin = next(container.decode(video=0)).time
    onset = None
    with av.open(path) as container:
        for frame in container.decode(audio=0):
            samples = av.AudioResampler("fltp").resample(frame)[0].to_ndarray()[0]
            if onset is None and np.abs(samples).max() > 0.2:
                onset = frame.time + np.argmax(np.abs(samples) > 0.2) / frame.sample_rate - origin
    return onset, frame.time + frame.samples / frame.sample_rate - origin
