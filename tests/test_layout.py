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


def test_each_package_names_all_of_its_parts_in_its_reading_order():
    unnamed = []
    for path in MODULES:
        package, name = (path.parent.parent, path.parent.name) if path.stem == "__init__" else (path.parent, path.stem)
        if package != ROOT and name != "__main__":
            guide = ast.get_docstring(ast.parse((package / "__init__.py").read_bytes())) or ""
            unnamed += [] if name in guide else [str((package / name).relative_to(ROOT))]
    assert unnamed == []
