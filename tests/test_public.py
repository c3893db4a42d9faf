"""Whatever the user docs have offered to programs is still there. The promises are in data/public_interface.json."""

import json
import re

import pytest

from tests import public_interface
from tests.conftest import ROOT

PROMISED = json.loads(public_interface.PROMISED.read_text())


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    return public_interface.describe(tmp_path_factory.mktemp("public"))


def test_every_call_that_worked_still_binds(offered):
    assert sorted(PROMISED["python"].keys() - offered["python"].keys()) == []
    for name, before in PROMISED["python"].items():
        now = offered["python"][name]
        in_order = [parameter.rstrip("=") for parameter in before if not parameter.startswith("*")]
        assert [parameter.rstrip("=") for parameter in now[: len(in_order)]] == in_order, name
        assert bare(before) <= bare(now), name
        assert bare(p for p in now if not p.endswith("=")) <= bare(p for p in before if not p.endswith("=")), name


def test_the_promise_covers_every_python_name_that_the_user_docs_show():
    pages = [page for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if page.name != "architecture.md"]
    manual = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    manual = re.sub(r"from (harness\S*) import (\w+)", r"\1.\2", manual)
    shown = set(re.findall(r"(?<![\w/])harness(?:\.\w+)+", manual))
    assert shown | {"harness.Analysis"} == set(public_interface.PYTHON_NAMES) <= PROMISED["python"].keys()


def bare(parameters):
    return {parameter.strip("*=") for parameter in parameters}


@pytest.mark.parametrize(("part", "name"), [(part, name) for part in ("flags", "outputs") for name in PROMISED[part]])
def test_flags_keys_tables_and_columns_are_only_ever_added(offered, part, name):
    assert sorted(set(PROMISED[part][name]) - set(offered[part][name])) == []


def test_entry_points_stay(offered):
    assert set(PROMISED["entry_points"]) <= set(offered["entry_points"])
