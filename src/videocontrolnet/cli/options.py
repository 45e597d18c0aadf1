"""The argument parser. It imports no large library, so that --help is fast."""

import argparse
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from ..jobs.settings import DEMO_STYLES, DTYPE_NAMES, PRESET_NAMES
from ..media.formats import CODECS, QUALITY_NAMES


class UsageError(ValueError):
    pass


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Omitted options are absent from the namespace, so that only `Job` defines their defaults.
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class AppendPromptAt(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        frame, text = values
        if not frame.isdecimal():
            raise argparse.ArgumentError(self, f"FRAME must be a non-negative integer, got {frame!r}")
        namespace.prompt_at = [*getattr(namespace, "prompt_at", ()), (int(frame), text)]


def make_tuple_parser(example: str) -> Callable[[str], tuple[int, ...]]:
    """Return a parser for integer tuples in the format of `example`, such as 960x540 or 10,20."""

    def parse_tuple(text: str) -> tuple[int, ...]:
        match = re.fullmatch(re.sub(r"\d+", r"(\\d+)", example), text.lower().replace("×", "x").replace(" ", ""))
        if not match:
            raise argparse.ArgumentTypeError(f"expected integers in the format {example}, got {text!r}")
        return tuple(map(int, match.groups()))

    return parse_tuple


def parse_path(text: str) -> Path:
    if not text:  # typically an unset shell variable; Path("") is the current directory
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def parse_optional_path(text: str) -> Path | None:
    return None if text == "-" else parse_path(text)


def define_option(metavar: Any, description: str, value_type: Any = None, **keywords: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": description, "type": value_type, **keywords}


def define_repeatable(metavar: Any, description: str, value_type: Any = None, **keywords: Any) -> dict[str, Any]:
    return define_option(metavar, description, value_type, action="append", **keywords)


def define_flag(description: str, **keywords: Any) -> dict[str, Any]:
    return {"action": "store_true", "help": description, **keywords}


# Keyword arguments of `add_argument`, for the options that are identical in every command that has them.
OPTIONS: dict[str, dict[str, Any]] = {
    "template": define_option(
        "NAME", "canny (default), depth, sdxl, flux-klein, qwen-edit, demo (no download), ... or a JSON file"
    ),
    "preset": {"choices": PRESET_NAMES, "help": "default: balanced"},
    "preview": define_flag("generate only the first frame of every shot, into the directory OUT"),
    "export-keyframes": define_option("DIR", "also write the generated frames, for retouching", parse_path),
    "overwrite": define_flag("replace OUT if it exists"),
    "keyframes": define_option("DIR", "user keyframes, named by frame number, such as 12.png", parse_path),
    "layer-only": define_flag("write only the transparent keyframes' layers, with an alpha channel"),
    "json": define_flag("print JSON", dest="as_json"),
    "export-frames": define_option(
        "DIR", "write input frames to paint over: the keyframes or, with --keyframes, the suggested ones", parse_path
    ),
    "frame": define_repeatable("N", "export this frame instead; repeatable", int),
    "metrics": define_option("NAME", "add clipsim, lpips, fid, is or fvd, which download weights", nargs="+"),
    "port": define_option("N", "default: 7860", int),
    "host": define_option("ADDRESS", "default: 127.0.0.1, which accepts only local connections"),
    "negative-prompt": define_option("TEXT", "what the output should not contain"),
    "prompt-at": define_option(("FRAME", "TEXT"), "change the prompt; repeatable", action=AppendPromptAt, nargs=2),
    "shot-prompt": define_repeatable("TEXT", "replaces --prompt; repeat it once per shot"),
    "strength": define_option("S", "denoising strength (default: 1); lower values preserve input colors", float),
    "guidance-scale": define_option("G", "classifier-free guidance scale (default: from the template)", float),
    "steps": define_option("N", "denoising steps per keyframe (default: from the preset)", int),
    "mask": define_option("PATH", "an image, directory or video; white pixels are edited", parse_path),
    "track-mask": define_option(
        "FRAME", "track the object from the frame of the mask, clicks or box (default: 0)", int, nargs="?", const=0
    ),
    "click": define_repeatable("X,Y", "select with SAM 2; repeatable", make_tuple_parser("120,80")),
    "box": define_option("X0,Y0,X1,Y1", "select with SAM 2", make_tuple_parser("10,20,110,90")),
    "invert-mask": define_flag("edit the region outside the mask"),
    "mask-feather": define_option("PIXELS", "feather width, 0 to 16 (default: 1)", int),
    "controlnet": define_repeatable(("MODEL", "CONDITION"), "add a ControlNet after the template's", nargs=2),
    "condition": define_repeatable("NAME", "conditioning type: canny, depth, hed, lineart, midas, ..."),
    "condition-frames": define_repeatable(
        "PATH", "per-frame conditioning images; - computes them", parse_optional_path
    ),
    "control-scale": define_repeatable("S", "conditioning scale (default: 1)", float),
    "control-start": define_repeatable("F", "fraction of the steps at which it starts (default: 0)", float),
    "control-end": define_repeatable("F", "fraction of the steps at which it ends (default: 1)", float),
    "model": define_option("MODEL", "another base model or a saved pipeline: a Hub id, directory or file"),
    "vae": define_option("MODEL", "another autoencoder, such as madebyollin/taesd: a Hub id, directory or file"),
    "lora": define_repeatable("FILE", "repeatable"),
    "lora-scale": define_repeatable("S", "one value, or one per --lora (default: 1)", float),
    "textual-inversion": define_repeatable("FILE", "repeatable; use its token in the prompt"),
    "no-safety-checker": define_flag("disable the safety checker"),
    "ip-adapter": define_option("FILE", "requires an image_encoder directory next to FILE"),
    "reference-image": define_option("IMAGE", "the style reference for the IP-Adapter", parse_path),
    "ip-adapter-scale": define_option("S", "default: 1", float),
    "start": define_option("SECONDS", "skip the input before this time", float),
    "end": define_option("SECONDS", "skip the input from this time on", float),
    "fps": define_option("RATE", "frame rate of a directory of frames (default: 24)", float),
    "size": define_option("WxH", "maximum processing area (default: 960x540)", make_tuple_parser("960x540")),
    "gop-size": define_option("N", "keyframe interval in frames (default: from the preset)", int),
    "repair": define_option(
        "FRACTION", "cap on the inpainted part of frames between keyframes, 0 to 1 (default: no cap)", float
    ),
    "flow": define_option("NAME", "optical flow estimator: flowformer, raft, dis or a FlowFormer checkpoint"),
    "flow-cache": define_option("DIR", "cache optical flow for later runs on the same input", parse_path),
    "codec": {"choices": [*CODECS], "help": "default: by the extension of OUT; ProRes for .mov from a ProRes input"},
    "quality": {"choices": QUALITY_NAMES, "help": "default: high, or the input's ProRes profile"},
    "embed-settings": define_flag("store the prompt and settings in the video's comment tag"),
    "debug": define_option("DIR", "write a debug contact sheet for every keyframe and repair", parse_path),
    "device": define_option("NAME", "cuda, cuda:1, mps or cpu (default: the GPU, if there is one)"),
    "dtype": {"choices": DTYPE_NAMES, "help": "default: the fastest dtype that is safe on the device"},
    "offload": define_flag("move idle models to the CPU to save VRAM"),
    "compile": define_flag("use torch.compile with CUDA graphs; faster only on long videos"),
    "cuda-graphs": define_flag("replay the denoising steps as CUDA graphs, without compiling"),
    "half-flow": define_flag("run the flow network in float16"),
}
# Help sections as (option names, title, optional description).
MASK_GROUP = "mask track-mask click box invert-mask mask-feather", "masks"
INPUT_GROUP = "start end fps size gop-size repair flow flow-cache", "input and motion"
ENCODING_GROUP = "codec quality embed-settings", "encoding"
MODEL_OPTIONS = "model vae lora lora-scale textual-inversion no-safety-checker"
MODEL_HEADING = "models", "FILE is a .safetensors file, or hf://OWNER/REPO/PATH."
SOURCE_HELP = "a video, a GIF or a directory of frames"


def build_parser() -> Parser:
    parser = Parser(
        prog="videocontrolnet",
        description="Restyle and edit video with Stable Diffusion and optical flow.",
        epilog="To get started, run: videocontrolnet demo",
    )
    parser.add_argument("--version", action="version", version=version("videocontrolnet"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, usage: str) -> Parser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return subparsers.add_parser(name, help=summary, description=description, usage=f"%(prog)s {usage}")

    demo = add_command("demo", "translate a sample clip offline with a small built-in model", "[options]")
    demo.add_argument("-o", "--output", **define_option("OUT", "side-by-side video (default: demo.mp4)", parse_path))
    demo.add_argument("--prompt", metavar="TEXT", help=f"{', '.join(DEMO_STYLES)} (default: {DEMO_STYLES[0]})")
    demo.add_argument("--seed", type=int, metavar="N", help="default: 0")
    _add_options(demo, "steps device overwrite")

    translate = add_command("translate", "restyle a video from a prompt", "IN -o OUT --prompt TEXT [options]")
    group = _add_main_group(translate)
    group.add_argument("--prompt", metavar="TEXT", help='the target style, such as "ink sketch"')
    group.add_argument("--seed", type=int, metavar="N", help="default: random, and recorded with the output")
    _add_options(group, "template preset preview export-keyframes overwrite")
    _add_options(translate, "negative-prompt prompt-at shot-prompt strength guidance-scale steps keyframes", "style")
    _add_options(translate, *MASK_GROUP)
    controlnet_options = "controlnet condition condition-frames control-scale control-start control-end"
    _add_options(translate, controlnet_options, "ControlNets", "Repeat an option once per ControlNet, in order.")
    _add_options(translate, f"{MODEL_OPTIONS} ip-adapter reference-image ip-adapter-scale", *MODEL_HEADING)
    _add_options(translate, *INPUT_GROUP)
    _add_options(translate, *ENCODING_GROUP)
    _add_options(translate, "debug device dtype offload compile cuda-graphs half-flow", "runtime")

    summary = "propagate hand-painted keyframes through a video, without a model"
    propagate = add_command("propagate", summary, "IN -o OUT --keyframes DIR [options]")
    propagate.set_defaults(template=None)
    group = _add_main_group(propagate)
    group.add_argument("--keyframes", required=True, **OPTIONS["keyframes"])
    _add_options(group, "layer-only preset overwrite")
    for section in (MASK_GROUP, INPUT_GROUP, ENCODING_GROUP, ("debug device", "runtime")):
        _add_options(propagate, *section)

    plan = add_command("plan", "list the shots and keyframes, and suggest the next frame to paint", "IN [options]")
    plan.add_argument("source", type=parse_path, metavar="IN", help=SOURCE_HELP)
    _add_options(plan, "keyframes json export-frames frame preset prompt-at device")
    _add_options(plan, *MASK_GROUP)
    _add_options(plan, *INPUT_GROUP)

    evaluate = add_command("evaluate", "compute metrics of an output against its input", "IN OUT [options]")
    evaluate.add_argument("source", type=parse_path, metavar="IN", help="the input video")
    evaluate.add_argument("output", type=parse_path, metavar="OUT", help="the output video")
    evaluate.add_argument("--prompt", metavar="TEXT", help="the prompt of OUT, for text similarity metrics")
    _add_options(evaluate, "metrics json start end device")

    ui = add_command("ui", "start the web UI; requires the extra `ui`", "[options]")
    _add_options(ui, "template port host device dtype offload")
    _add_options(ui, MODEL_OPTIONS, *MODEL_HEADING)

    community = add_command("community-file", "write the pipeline as one file for diffusers' custom_pipeline", "OUT.py")
    community.add_argument("output", type=parse_path, metavar="OUT.py")
    _add_options(community, "overwrite")
    return parser


def _add_options(parser: Any, names: str, *heading: str) -> None:
    """Add the space-separated `names` from OPTIONS, in a new help section if `heading` is given."""
    container = parser.add_argument_group(*heading) if heading else parser
    for name in names.split():
        container.add_argument(f"--{name}", **OPTIONS[name])


def _add_main_group(parser: Parser) -> Any:
    group = parser.add_argument_group("main options")
    group.add_argument("sources", nargs="+", type=parse_path, metavar="IN", help=f"{SOURCE_HELP}; repeatable")
    description = ".mp4, .mov, .mkv, .webm, .gif or a directory of frames; with several inputs, a directory of outputs"
    group.add_argument("-o", "--output", required=True, type=parse_path, metavar="OUT", help=description)
    return group
