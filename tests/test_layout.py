"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
from collections import defaultdict

from tests.conftest import ROOT

MODULES = sorted(path for top in ("harness", "analysis") for path in (ROOT / top).rglob("*.py"))


def test_no_two_public_classes_share_a_name():
    homes = defaultdict(list)
    for path in MODULES:
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_each_package_says_what_it_is_for_and_where_to_start():
    for init in (path for path in MODULES if path.stem == "__init__"):
        guide = ast.get_docstring(ast.parse(init.read_bytes())) or ""
        parts = [path.stem for path in init.parent.iterdir() if not path.name.startswith("_")]
        assert "TOPICS" in guide or any(part in guide for part in parts), init
