"""The structure of the source tree: import direction, the engine's dependencies and directory sizes."""

import ast
import subprocess
import sys
from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support.paths import CHECKOUT

PACKAGE = CHECKOUT / "src" / "videocontrolnet"
FILES = {CHECKOUT: [CHECKOUT / "pipeline_videocontrolnet.py", *CHECKOUT.glob("components/**/*.py")]}
FILES[PACKAGE] = list(PACKAGE.rglob("*.py"))
MODULES = {
    ".".join(("videocontrolnet", *path.relative_to(root).with_suffix("").parts)): path.read_text("utf-8")
    for root, paths in FILES.items()
    for path in paths
}
ENGINE_PROGRAM = """
import sys
import numpy as np
from videocontrolnet import PRESETS, CachedFlow, FlowEstimator, PaintRequest, plan, propagate

video = np.random.default_rng(0).integers(0, 256, (1, 48, 64, 3), np.uint8).repeat(3, axis=0)
assert len(list(propagate(video, keyframes={1: 255 - video[1]}))) == 3
assert len(list(propagate(video, painter=lambda request: 255 - request.source))) == 3
assert plan(video, keyframes={}).key_frames == [0, 2]
print(*{name.partition(".")[0] for name in sys.modules})
"""


def iterate_imports(module, source):
    """Includes imports inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def check_import_cycles(modules):
    """Return the dependency graph. At every level, an import is an edge between the siblings where the paths diverge.

    A subpackage that imports a module of an ancestor package also depends on that package's modules as a whole.
    """
    dependencies = defaultdict(set)
    for module, source in modules.items():
        for target in iterate_imports(module, source):
            importer, imported = module.split("."), target.split(".")
            pairs = enumerate(zip(importer, imported, strict=False), 1)
            depth = next((depth for depth, (first, second) in pairs if first != second), 0)
            if depth > 1:
                start, end = ".".join(importer[:depth]), ".".join(imported[:depth])
                dependencies[start].add(end)
                if depth > 2 and (start in modules) != (end in modules):
                    parent = ".".join([*importer[: depth - 1], "*"])
                    dependencies[parent if start in modules else start].add(parent if end in modules else end)
    TopologicalSorter(dependencies).prepare()
    return dependencies


def test_imports_have_no_cycle():
    dependencies = check_import_cycles(MODULES)
    assert "videocontrolnet.components.ops" in dependencies["videocontrolnet.components.propagation"]
    assert not dependencies["videocontrolnet.components"]


@pytest.mark.parametrize(
    "added_modules",
    [
        {"ops.new": "from ..propagation.presets import Preset"},
        {"propagation.nested.new": "from ..presets import Preset", "propagation.new": "from .nested.new import Preset"},
    ],
    ids=["sibling packages", "nested package"],
)
def test_package_cycle_is_detected_without_a_module_cycle(added_modules):
    with pytest.raises(CycleError):
        check_import_cycles(
            MODULES | {f"videocontrolnet.components.{name}": code for name, code in added_modules.items()}
        )


def test_engine_imports_neither_diffusers_nor_transformers_nor_pyav():
    imported = set(subprocess.check_output([sys.executable, "-c", ENGINE_PROGRAM], text=True).split())
    assert "torch" in imported and not imported & {"diffusers", "transformers", "av"}


def test_no_directory_has_more_than_18_python_files():
    files = [path for root in ("components", "src", "tests", "benchmarks") for path in (CHECKOUT / root).rglob("*.py")]
    assert max(Counter(path.parent for path in files).values()) <= 18


def test_tree_has_no_symbolic_links():
    """A Windows clone would turn them into text files."""
    roots = ("components", "src", "tests", "model_index_templates")
    assert not [path for root in roots for path in (CHECKOUT / root).rglob("*") if path.is_symlink()]
