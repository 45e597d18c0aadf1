"""Presentation timestamps, trimming and timecodes. Times are exact fractions of seconds.

A video's `boundaries` are the presentation times of its frames, followed by the end time of the last frame.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, groupby, pairwise
from statistics import median_low

MAX_FRAME_INTERVAL = Fraction(1, 8)  # a frame with a longer duration is a freeze frame
MIN_TIMESTAMP_RESET = Fraction(1, 4)  # a smaller backward jump is jitter
MATROSKA_TOLERANCE = Fraction(3, 2000)  # Matroska rounds timestamps to milliseconds
# Browsers replace GIF and APNG frame delays of at most 10 ms with 100 ms.
MAX_IGNORED_DELAY, BROWSER_DEFAULT_DELAY = Fraction(1, 100), Fraction(1, 10)


def to_fraction(value: float | Fraction) -> Fraction:
    """Round off the binary representation error: the float 0.1 is greater than the timestamp 1/10."""
    return Fraction(value).limit_denominator(1_000_000)


def parse_frame_rate(rate: float | Fraction) -> Fraction:
    if not 0.001 <= rate <= 1000:
        raise ValueError(f"the frame rate must be in [0.001, 1000], got {rate}")
    return to_fraction(rate)


def normalize_timestamps(timestamps: Sequence[Fraction | None], interval: Fraction) -> list[Fraction]:
    """Sort the timestamps of decoded frames. A frame follows its predecessor by `interval` if its timestamp is
    missing (elementary streams) or resets (concatenated recordings)."""
    times: list[Fraction] = []
    offset = Fraction(0)
    for timestamp in timestamps:
        expected_time = times[-1] + interval if times else Fraction(0)
        if times and timestamp is not None and timestamp + offset < times[-1] - MIN_TIMESTAMP_RESET:
            offset = expected_time - timestamp
        times.append(expected_time if timestamp is None else timestamp + offset)
    return sorted(times)


def compute_frame_boundaries(times: Sequence[Fraction], last_duration: Fraction, rate: Fraction) -> list[Fraction]:
    """Return boundaries from 0. Frames with equal times divide their interval; a rounded constant rate is restored."""
    runs = [(time - times[0], len(list(run))) for time, run in groupby(times)]
    runs.append((runs[-1][0] + last_duration * runs[-1][1], 1))
    boundaries = [
        start + (end - start) * index / count for (start, count), (end, _) in pairwise(runs) for index in range(count)
    ]
    boundaries.append(runs[-1][0])
    if all(abs(time - index / rate) <= MATROSKA_TOLERANCE for index, time in enumerate(boundaries)):
        return [index / rate for index in range(len(boundaries))]
    return boundaries


def clamp_gif_frame_delays(boundaries: Sequence[Fraction]) -> list[Fraction]:
    delays = (end - start for start, end in pairwise(boundaries))
    clamped = (BROWSER_DEFAULT_DELAY if delay <= MAX_IGNORED_DELAY else delay for delay in delays)
    return list(accumulate(clamped, initial=boundaries[0]))


def trim_boundaries(boundaries: Sequence[Fraction], start: Fraction, end: Fraction) -> tuple[int, list[Fraction]]:
    """Return the index of the first frame in [`start`, `end`), and the boundaries of that interval.

    Trim points snap to the next boundary, which preserves a constant frame rate. Inside a freeze frame they are exact.
    """
    interval = min(median_low(later - earlier for earlier, later in pairwise(boundaries)), MAX_FRAME_INTERVAL)

    def snap_time(time: Fraction) -> Fraction:
        next_boundary = boundaries[bisect_left(boundaries, time)]
        return next_boundary if next_boundary - time <= interval else time

    end = min(end, boundaries[-1])
    start, end = (snap_time(start), snap_time(end)) if snap_time(start) < snap_time(end) else (start, end)
    first_index = bisect_right(boundaries, start) - 1
    return first_index, [start, *boundaries[first_index + 1 : bisect_left(boundaries, end)], end]


def advance_timecode(timecode: str, offset: Fraction, rate: Fraction) -> str | None:
    """Add `offset` seconds to an SMPTE timecode (HH:MM:SS:FF, or ;FF for drop-frame). Return None if it is invalid."""
    match = re.fullmatch(r"(\d+):(\d+):(\d+)([:;.])(\d+)", timecode)
    if match is None or (nominal_rate := round(rate)) == 0:
        return None
    hours, minutes, seconds, frame = map(int, match.group(1, 2, 3, 5))
    # Drop-frame timecode skips the first frame numbers of every minute that is not a multiple of 10.
    skipped = 0 if match[4] == ":" else nominal_rate // 15
    minutes += 60 * hours
    count = (60 * minutes + seconds) * nominal_rate + frame - skipped * (minutes - minutes // 10) + round(offset * rate)

    frames_per_minute = 60 * nominal_rate - skipped
    ten_minute_blocks, remainder = divmod(count, 10 * frames_per_minute + skipped)
    count += skipped * (9 * ten_minute_blocks + max(remainder - skipped, 0) // frames_per_minute)
    seconds, frame = divmod(count, nominal_rate)
    return f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{match[4]}{frame:02}"
