"""The constraints that allow the pipeline's modules to be flattened into one file."""

import ast
from collections import defaultdict

import pytest

from tests.support.paths import CHECKOUT
from videocontrolnet.components.hub.flatten import build_community_source, is_internal_import, parse_module_graph


@pytest.fixture(scope="module")
def trees():
    return parse_module_graph(CHECKOUT / "pipeline_videocontrolnet.py")


def find_internal_imports(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and is_internal_import(node)]


def test_internal_imports_are_module_level_without_aliases(trees):
    violations = [
        f"{path.name}:{node.lineno}"
        for path, tree in trees.items()
        for node in find_internal_imports(tree)
        if node not in tree.body or any(alias.asname for alias in node.names)
    ]
    assert not violations


def list_bindings(path, node):
    """Return (name, origin) for every name that a top-level statement binds."""
    if isinstance(node, ast.ImportFrom):
        aliases = [] if is_internal_import(node) else node.names
        return [(alias.asname or alias.name, f"{node.module.split('.')[0]}: {alias.name}") for alias in aliases]
    if isinstance(node, ast.Import):
        return [(alias.asname, alias.name) if alias.asname else (alias.name.split(".")[0],) * 2 for alias in node.names]
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [(node.name, path)]
    targets = [name for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)]
    comprehensions = [child for child in ast.walk(node) if isinstance(child, ast.comprehension)]
    comprehension_nodes = {child for comprehension in comprehensions for child in ast.walk(comprehension)}
    return [(target.id, path) for target in targets if target not in comprehension_nodes]


def test_top_level_names_are_unique_across_files(trees):
    origins_by_name = defaultdict(set)
    for path, tree in trees.items():
        for name, origin in (binding for node in tree.body for binding in list_bindings(path, node)):
            origins_by_name[name].add(origin)
    assert origins_by_name["FlowFormer"] == {CHECKOUT / "components/flow/flowformer/model.py"}
    assert {name: origins for name, origins in origins_by_name.items() if len(origins) > 1} == {}


def test_community_file_contains_every_statement_and_no_internal_import(trees):
    def dump_statements(tree):
        body = tree.body[1:] if ast.get_docstring(tree) else tree.body
        return [ast.dump(node) for node in body if not isinstance(node, ast.Import | ast.ImportFrom)]

    flat_tree = ast.parse(build_community_source())
    assert dump_statements(flat_tree) == [statement for tree in trees.values() for statement in dump_statements(tree)]
    assert not find_internal_imports(flat_tree)
