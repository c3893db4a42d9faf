"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
from collections import defaultdict

from harness.analysis.runfolder.engines import ENGINES
from tests.conftest import ROOT

MODULES = sorted(path for top in ("harness", "analysis") for path in (ROOT / top).rglob("*.py"))
ENGINE_NAMES = (*ENGINES, "llama.cpp")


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


def is_engines_own(path):
    """A module or package named for an engine, or the profile, which has a section for each."""
    names = [*ENGINE_NAMES, "llamacpp"]
    return path.name == "profile.py" or any(part.startswith(name) for part in path.parts for name in names)


def asks_for_name(source):
    """The lines that ask whether something is an engine's name, or reach into one engine's section of a profile."""
    tree = ast.parse(source)
    constants = {
        target.id: node.value for node in tree.body if isinstance(node, ast.Assign) for target in node.targets
        if isinstance(target, ast.Name)
    }  # fmt: skip

    def names_engine(node):
        node = constants.get(node.id, node) if isinstance(node, ast.Name) else node
        parts = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
        return any(isinstance(part, ast.Constant) and part.value in ENGINE_NAMES for part in parts)

    def is_test(node):
        if isinstance(node, ast.Compare):
            return any(map(names_engine, [node.left, *node.comparators]))
        if isinstance(node, ast.MatchValue):
            return names_engine(node.value)
        is_section = isinstance(node, ast.Attribute) and node.attr in ENGINE_NAMES
        return is_section and "profile" in ast.unparse(node.value).lower()

    return [node.lineno for node in ast.walk(tree) if is_test(node)]


def test_only_an_engines_own_modules_ask_for_its_name():
    """All others look it up in a table, such as `ENGINES`."""
    asking = ('x == "vllm"', '"sglang" in x', 'OURS = ("hf",)\nx not in OURS', "context.profile.vllm.args")
    assert [len(asks_for_name(source)) for source in (*asking, 'TABLE = {"vllm": 1}\nx in TABLE')] == [1, 1, 1, 1, 0]

    paths = [path.relative_to(ROOT) for path in MODULES]
    neutral = [path for path in paths if path.parts[0] == "analysis" or path.parts[1] in ("load", "tune", "watch")]
    found = {str(path): asks_for_name((ROOT / path).read_bytes()) for path in neutral if not is_engines_own(path)}
    assert {path: lines for path, lines in found.items() if lines} == {}
