"""Describes what the user docs offer to programs, as plain data that tests/data/public_interface.json can hold.

To make additions public: `python -m tests.public_interface`, which only ever adds to that file.
"""

import csv
import importlib
import inspect
import json
import sqlite3
import tarfile
import tempfile
from contextlib import closing
from importlib import metadata
from pathlib import Path

import click
from click.testing import CliRunner

from harness.cli import main

DATA = Path(__file__).parent / "data"
PROMISED = DATA / "public_interface.json"
PYTHON_NAMES = [
    "harness.Analysis",
    "harness.HarnessError",
    "harness.PowerMonitor",
    "harness.analyze",
    "harness.phase",
    "harness.predict",
    "harness.scenario",
    "harness.watch_server",
    "harness.analysis.compare.compare",
    "harness.analysis.diagnosis.DiagnosisOptions",
    "harness.analysis.powerlog.model.LogOptions",
]
_ONLY_RETURNED = ("harness.Analysis",)  # no program makes one itself
_FREE_FORM = ("config", "versions", "options", "reasons")  # their keys are data


def python_names():
    """Each public name with its parameters; a class also with its public attributes."""
    found = {}
    for path in PYTHON_NAMES:
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        found[path] = [] if path in _ONLY_RETURNED else _parameters(value)
        if inspect.isclass(value):
            members = {**dict.fromkeys(inspect.get_annotations(value)), **vars(value)}
            found |= {f"{path}.{key}": _parameters(item) for key, item in members.items() if not key.startswith("_")}
    return found


def _parameters(value):
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return []
    return [
        f"{'*' if p.kind is p.KEYWORD_ONLY else ''}{p.name}{'' if p.default is p.empty else '='}"
        for p in inspect.signature(value).parameters.values()
    ]


def flags():
    """Of every command. Those of `tune` include what it borrows from `load` and `profile`."""
    found = {}
    for name in main.list_commands(click.Context(main)):
        options = [p for p in main.get_command(click.Context(main), name).params if isinstance(p, click.Option)]
        found[name] = [
            f"{flag} {value}".strip()
            for option in options
            for flag in option.opts
            for value in getattr(option.type, "choices", ["" if option.is_flag else "VALUE"])
        ]
    return found


def entry_points():
    return [f"{point.group}: {point.name} = {point.value}" for point in metadata.distribution("harness").entry_points]


def outputs(scratch):
    """The JSON keys, tables and columns that the recorded run folders give."""
    for archive in sorted(DATA.glob("runs/*.tar.xz")):
        with tarfile.open(archive) as packed:
            packed.extractall(scratch / "runs", filter="data")
    quick = DATA / "runs/quick-h100"
    found = {}
    for run in (quick, *sorted((scratch / "runs").iterdir())):
        output = scratch / run.name
        summary = _json_of("analyze", run, "-o", output)
        kind = "load: " if summary["loads"] else ""  # apart, lest a batch's column stand in for a load's of that name
        found.setdefault(f"{kind}analyze", set()).update(_keys(summary))
        for path in output.glob("*.csv"):
            with path.open(encoding="utf-8-sig", newline="") as file:
                found.setdefault(f"{kind}{path.name}", set()).update(next(csv.reader(file)))
        found.setdefault(f"{kind}files", set()).update(path.name for path in output.glob("[!.]*"))
        with closing(sqlite3.connect(output / "results.db")) as db:
            columns = "SELECT t.name || '.' || c.name FROM sqlite_master t, pragma_table_info(t.name) c"
            found.setdefault(f"{kind}results.db", set()).update(name for (name,) in db.execute(columns))
    for kind, name in (("", quick.name), ("load: ", "vllm-load-h100")):
        saved = scratch / name / "summary.json"
        found[f"{kind}compare"] = _keys(_json_of("compare", saved, saved, "--fail-over", 50))
    found["power"] = _keys(_json_of("power", quick / "quick_power_log.csv"))
    return {name: sorted(items) for name, items in found.items()}


def _json_of(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--format", "json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def _keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in _keys(item, f"{path}[]")}
    if not isinstance(value, dict) or path.endswith(_FREE_FORM):
        return set()
    return {key for name, item in value.items() for key in (f"{path}.{name}", *_keys(item, f"{path}.{name}"))}


def describe(scratch):
    return {"python": python_names(), "flags": flags(), "entry_points": entry_points(), "outputs": outputs(scratch)}


def _extended(before, now):
    if isinstance(now, dict):
        return before | {key: _extended(before.get(key, type(item)()), item) for key, item in now.items()}
    return list(dict.fromkeys([*before, *now]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        promised = json.loads(PROMISED.read_text()) if PROMISED.exists() else {}
        PROMISED.write_text(json.dumps(_extended(promised, describe(Path(folder))), indent=1) + "\n")
