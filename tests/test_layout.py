"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
from collections import defaultdict

from tests.conftest import ROOT

MODULES = sorted(path for top in ("harness", "analysis") for path in (ROOT / top).rglob("*.py"))


def type_names(path):
    """Its classes, and aliases such as `Phase = Literal[...]`."""
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            yield node.targets[0].id


def test_no_two_public_types_share_a_name():
    homes = defaultdict(list)
    for path in MODULES:
        for name in type_names(path):
            if name[0].isupper() and not name.isupper():
                homes[name].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_each_package_says_what_each_of_its_modules_is_for():
    unnamed = []
    for init in (path for path in MODULES if path.stem == "__init__"):
        guide = ast.get_docstring(ast.parse(init.read_bytes())) or ""
        for part in init.parent.iterdir():
            is_module = part.suffix == ".py" or (part / "__init__.py").exists()
            if is_module and not part.name.startswith("_") and not re.search(rf"\b{part.stem}\b", guide):
                unnamed.append(str(part.relative_to(ROOT)))
    assert unnamed == []
