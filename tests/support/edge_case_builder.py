"""Generates small video files with common edge cases, and the expected properties of every file.

Requires ffmpeg 5.1 or later with libx264, libx265, libvpx, libopus and zscale.

An expectation has width, height, frames, duration (seconds; None for a directory), has_audio and bars, or else
"error", a substring of the error message. The lower half of every frame moves, and the upper half has four color bars.
"bars" lists [x, y, rgb] at their centers, with x and y as fractions of the display size. For HDR, rgb is the SDR
original (white at 203 nits).
"""

import struct
import subprocess
from pathlib import Path

BAR_COLORS = [(200, 40, 40), (40, 200, 40), (40, 40, 200), (200, 200, 200)]
H264 = "-c:v libx264 -crf 12 -pix_fmt yuv420p"
HEVC = "-c:v libx265 -crf 12 -x265-params log-level=none:pools=1 -tag:v hvc1 -pix_fmt yuv420p10le"
VP9 = "-c:v libvpx-vp9 -crf 12 -b:v 0"
SINE_INPUT = "-f lavfi -i sine=frequency=440:sample_rate=48000:duration=1.2"


def encode_outputs(directory: Path, input_options: str, outputs: dict[str, str]) -> None:
    """Write `outputs` (file name -> options) with one ffmpeg process. Options are split on whitespace."""
    command = ["ffmpeg", "-nostdin", "-v", "error", "-y", *input_options.split()]
    for name, options in outputs.items():
        command += [*options.split(), f"file:{name}"]
    subprocess.run(command, cwd=directory, check=True)


def make_pattern_input(size: str = "96x64", rate: str = "10") -> str:
    """Return ffmpeg input options for 12 RGB frames: color bars above, `testsrc` below."""
    planes = []
    for channel, name in enumerate("rgb"):
        bars = "+".join(f"{rgb[channel]}*eq(floor(4*X/W),{index})" for index, rgb in enumerate(BAR_COLORS))
        planes.append(f"{name}='if(lt(Y,H/2),{bars},{name}(X,Y))'")
    return f"-f lavfi -i testsrc=s={size}:r={rate},trim=end_frame=12,format=gbrp,geq={':'.join(planes)},format=rgb24"


def make_expectation(rotation: int = 0, **overrides: object) -> dict[str, object]:
    """Return the expectation for the default pattern, displayed with a clockwise `rotation` in degrees."""
    bars = []
    for index, rgb in enumerate(BAR_COLORS):
        x, y = (index + 0.5) / 4, 0.25
        for _ in range(rotation // 90):
            x, y = 1 - y, x
        bars.append([x, y, rgb])
    width, height = (64, 96) if rotation % 180 else (96, 64)
    defaults = {"width": width, "height": height, "frames": 12, "duration": 1.2, "has_audio": False, "bars": bars}
    return defaults | overrides


def set_display_matrix(mp4: bytes, a: int, b: int, c: int, d: int) -> bytes:
    """Patch the track header directly, because ffmpeg's option for this differs between versions."""
    start = mp4.index(b"tkhd") + 44
    matrix = struct.pack(">5i", a << 16, b << 16, 0, c << 16, d << 16)
    return mp4[:start] + matrix + mp4[start + len(matrix) :]


def make_yuv_options(matrix: str, color_range: str = "tv") -> str:
    scale = f"scale=out_color_matrix={matrix}:out_range={color_range}"
    return f"-vf {scale} -colorspace {matrix} -color_range {color_range}"


def make_hdr_options(transfer: str) -> str:
    zscale = f"zscale=tin=iec61966-2-1:pin=bt709:t={transfer}:p=bt2020:m=bt2020nc:r=tv:npl=203"
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    return f"-vf format=gbrp,{zscale}:agamma=0,format=yuv420p10le {tags} {HEVC}"


def build_edge_cases(directory: Path) -> dict[str, dict[str, object]]:
    """Write every case into `directory`, and return the expectations by file name."""
    expected: dict[str, dict[str, object]] = {}
    pattern, default, with_audio = make_pattern_input(), make_expectation(), make_expectation(has_audio=True)

    def encode_cases(input_options: str, cases: dict[str, tuple[str, dict[str, object]]]) -> None:
        encode_outputs(directory, input_options, {name: options for name, (options, _) in cases.items()})
        expected.update({name: expectation for name, (_, expectation) in cases.items()})

    def write_case(name: str, content: bytes, expectation: dict[str, object]) -> None:
        (directory / name).write_bytes(content)
        expected[name] = expectation

    variable_rate = "-vf setpts=N+2*clip(N-3\\,0\\,4) -fps_mode passthrough -bf 0"
    times = [(index + 2 * min(max(index - 3, 0), 4)) / 10 for index in range(12)]
    half_transparent = "-vf format=yuva420p,geq=lum=lum(X\\,Y):cb=cb(X\\,Y):cr=cr(X\\,Y):a=255*lt(Y\\,H/2)"
    video_cases = {
        "plain.mp4": (f"{H264} -movflags +faststart", default),
        "variable_rate.mp4": (f"{variable_rate} {H264}", make_expectation(duration=2.0, times=times)),
        "anamorphic.mp4": (f"-vf setsar=4/3 {H264}", make_expectation(width=128)),
        "ten_bit.mp4": (f"{make_yuv_options('bt709')} {HEVC}", default),
        "hdr_hlg.mov": (make_hdr_options("arib-std-b67"), default),
        "hdr_pq.mp4": (make_hdr_options("smpte2084"), default),
        "full_range.mp4": (f"{make_yuv_options('bt709', 'pc')} {H264}", default),
        "bars_bt709.mp4": (f"{make_yuv_options('bt709')} {H264}", default),
        "bars_bt601.mp4": (f"{make_yuv_options('smpte170m')} {H264}", default),
        "grayscale.mkv": ("-c:v ffv1 -pix_fmt gray", make_expectation(bars=[])),
        "alpha.webm": (f"{half_transparent} {VP9}", make_expectation(transparent="lower half")),
        "animated.gif": ("-vf split[a][b];[a]palettegen[p];[b][p]paletteuse", default),
        "single_frame.mp4": (f"-vf trim=end_frame=1 {H264}", make_expectation(frames=1, duration=0.1)),
        "bad_truncated.mp4": (f"{H264} -g 1 -movflags +faststart", {}),
        "bad_truncated.mkv": (f"{H264} -g 1", {}),
    }
    encode_cases(pattern, video_cases)
    encode_cases(make_pattern_input(rate="30000/1001"), {"ntsc_2997.mp4": (H264, make_expectation(duration=0.4004))})
    odd_size = f"{VP9} -pix_fmt yuv420p", make_expectation(width=97, height=65)
    encode_cases(make_pattern_input("97x65"), {"odd_size.webm": odd_size})

    video_and_art = "-map 0 -map 2 -c:0 libx264 -pix_fmt:0 yuv420p -c:1 png -disposition:1 attached_pic"
    audio_and_art = "-map 1 -map 2 -c:a aac -c:v png -disposition:v attached_pic"
    multi_stream_cases = {
        "aac_audio.mp4": (f"-map 0 -map 1 {H264} -c:a aac", with_audio),
        "pcm_audio.mov": (f"-map 0 -map 1 {H264} -c:a pcm_s16le", with_audio),
        "opus_audio.webm": (f"-map 0 -map 1 {VP9} -pix_fmt yuv420p -c:a libopus", with_audio),
        "late_start.ts": (f"-map 0 -map 1 {H264} -c:a aac -output_ts_offset 5", with_audio),
        "cover_art.mp4": (video_and_art, default),
        "bad_audio_only.mp4": ("-map 1 -c:a aac", {"error": "no video stream"}),
        "bad_audio_with_cover.m4a": (audio_and_art, {"error": "no video stream, only cover art"}),
    }
    encode_cases(f"{pattern} {SINE_INPUT} -f lavfi -i color=white:s=200x200:r=1:d=1", multi_stream_cases)

    sequence = directory / "image_sequence"
    sequence.mkdir(exist_ok=True)
    names = [f"frame{index + 1}.{('png', 'PNG', 'jpg', 'JPEG')[index % 4]}" for index in range(12)]
    outputs = {name: f"-vf trim=start_frame={index} -frames:v 1 -q:v 2 -update 1" for index, name in enumerate(names)}
    encode_outputs(sequence, pattern, outputs)
    (sequence / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    expected[sequence.name] = make_expectation(duration=None)

    plain = (directory / "plain.mp4").read_bytes()
    for rotation, (cos, sin) in {90: (0, 1), 180: (-1, 0), 270: (0, -1)}.items():
        write_case(f"rotate_{rotation}.mp4", set_display_matrix(plain, cos, sin, -sin, cos), make_expectation(rotation))
    write_case("my café 100% (take %d).mp4", plain, default)
    write_case("bad_empty.mp4", b"", {"error": "empty file"})
    write_case("bad_text.mp4", b"This is a text file.\n" * 30, {"error": "not a video"})
    for name in ("bad_truncated.mp4", "bad_truncated.mkv"):
        content = (directory / name).read_bytes()
        write_case(name, content[: len(content) * 2 // 3], {"error": "is truncated"})
    content = (directory / "bars_bt709.mp4").read_bytes()
    write_case("bad_no_index.mp4", content[: content.rindex(b"moov") - 4], {"error": "incomplete recording"})
    return expected
