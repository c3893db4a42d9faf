"""Stored runs of both formats open, resume and replay under a release with more columns and keys, or with fewer."""

import csv
import dataclasses
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder import files, steplog_reader
from harness.analysis.runfolder.columns import columns_of
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.load import LoadRequest, RecordedLoadSettings
from harness.analysis.runfolder.load_requests import drop_requests, read_requests
from harness.analysis.runfolder.records import Key, Repeat, Request, Step
from harness.analysis.runfolder.steplog import ChangeRow, RequestRow, StepRow
from harness.analysis.runfolder.steplog_reader import read_step_log
from harness.analysis.runfolder.validation import checked_manifest
from tests.analysis.runfolder.later_release import NEW_FIELDS, grow
from tests.conftest import RUNS, harness, unpack_run
from tests.mock_server import running

BATCH_RECORDS = {files.STEPS: Step, files.REQUESTS: Request, files.REPEATS: Repeat}
LOAD_RECORDS = {
    files.LOAD_REQUESTS: LoadRequest,
    files.SERVER_STEPS: StepRow,
    files.SERVER_REQUESTS: RequestRow,
    files.SERVER_BATCHES: ChangeRow,
}
SHORT = ("--requests", 3, "--prompt-tokens", 8, "--output-tokens", 4, "--warmup", 0)


@pytest.fixture(scope="module")
def recorded_load(tmp_path_factory):
    return unpack_run("vllm-load-h100", tmp_path_factory.mktemp("runs"))


@pytest.fixture
def load_run(recorded_load, tmp_path):
    return shutil.copytree(recorded_load, tmp_path / "load")


@pytest.fixture
def batch_run(tmp_path):
    return shutil.copytree(RUNS / "quick-h100", tmp_path / "batch")


def later_harness(*arguments):
    command = [sys.executable, "-P", Path(__file__).with_name("later_release.py"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


def rows_of(path):
    """Fails if a row does not fit the header."""
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    return [dict(zip(header, row, strict=True)) for row in rows]


def edit_columns(path, edit):
    edit(pd.read_csv(path, dtype=str, keep_default_na=False)).to_csv(path, index=False)


def reordered_with_a_stranger(table):
    return table.assign(stranger='#1, "a"').iloc[:, ::-1]


def as_if_stopped(folder, stop):
    manifest = RunFolder(folder).read_manifest() | {"status": "interrupted"}
    stop(manifest)
    RunFolder(folder).write_manifest(manifest)


def as_lists(step_log):
    return {
        part: {name: list(one) for name, one in vars(arrays).items() if one is not None}
        for part, arrays in vars(step_log).items()
    }


@pytest.mark.parametrize(("name", "record"), [*BATCH_RECORDS.items(), (files.STEPS, Key), *LOAD_RECORDS.items()])
def test_a_field_that_stored_runs_lack_has_a_default(recorded_load, name, record):
    stored = rows_of((recorded_load if name in LOAD_RECORDS else RUNS / "quick-h100") / name)[0]
    lacking = [column.name for column in columns_of(record) if column.is_required and column.name not in stored]
    assert lacking == [], f"Give these fields of {record.__name__} a default."


def test_a_key_that_stored_loads_lack_is_in_later_settings(recorded_load):
    """When this fails for a new key under a manifest's `load`, add that key to `LATER_SETTINGS`."""
    manifest = RunFolder(recorded_load).read_manifest()
    assert manifest["load"]["settings"].keys() == RecordedLoadSettings.__annotations__.keys()
    checked_manifest(manifest, recorded_load)


@pytest.mark.parametrize(("run", "table"), [("batch_run", "requests"), ("load_run", "load_requests")])
def test_a_later_release_gives_a_stored_run_the_same_summary(request, run, table):
    folder = request.getfixturevalue(run)
    today = json.loads(harness("analyze", folder, "--format", "json").stdout)
    for derived in (*files.USUAL_FILES, files.STAMP):
        (folder / derived).unlink()
    later = later_harness("analyze", folder, "--format", "json").stdout
    assert json.loads(later, object_hook=lambda one: {key: one[key] for key in one if key != "later_key"}) == today
    with closing(sqlite3.connect(folder / files.DATABASE)) as database:
        values = database.execute(f"SELECT DISTINCT {', '.join(NEW_FIELDS)} FROM {table}").fetchall()
    assert values == [tuple(default for _, default in NEW_FIELDS.values())]


def test_columns_are_found_by_name_and_unknown_ones_ignored(load_run, batch_run):
    batches = RunFolder(batch_run)

    def read():
        requests = read_requests(load_run).sort_index(axis="columns").to_csv()
        return requests, as_lists(read_step_log(load_run)), batches.read(batches.read_manifest())

    before = read()
    for path in (*map(load_run.joinpath, LOAD_RECORDS), *map(batch_run.joinpath, BATCH_RECORDS)):
        edit_columns(path, reordered_with_a_stranger)
    assert read() == before


@pytest.mark.parametrize("name", [*BATCH_RECORDS, *LOAD_RECORDS])
def test_every_reader_names_a_required_column_that_is_missing(load_run, batch_run, name):
    batches = RunFolder(batch_run)
    column = columns_of((BATCH_RECORDS | LOAD_RECORDS)[name])[0].name
    edit_columns((load_run if name in LOAD_RECORDS else batch_run) / name, lambda table: table.drop(columns=column))
    with pytest.raises(HarnessError, match=f"{name}: it has no column {column}. Restore"):
        read_requests(load_run)
        read_step_log(load_run)
        batches.read(batches.read_manifest())


def test_an_older_servers_steps_are_joined_to_a_newer_ones_by_name(load_run, monkeypatch):
    count = len(read_step_log(load_run).steps.end_ns)
    for name in files.SERVER_FILES:
        shutil.copy(load_run / name, load_run / files.earlier_part(name, 0))
    alike = as_lists(read_step_log(load_run))
    for name in ("StepRow", "LoggedSteps"):
        monkeypatch.setattr(steplog_reader, name, getattr(steplog_reader, name))  # so that it is put back
        grow(steplog_reader, name, NEW_FIELDS)
    written = dict(zip(NEW_FIELDS, (3, 2**62 + 1, 0.25, 0, "b", ""), strict=True))
    edit_columns(load_run / files.SERVER_STEPS, lambda table: table.assign(**written).iloc[:, ::-1])

    joined = as_lists(read_step_log(load_run))
    for name, (_, default) in NEW_FIELDS.items():
        newer = None if written[name] == "" else written[name]
        assert joined["steps"].pop(name) == [default] * count + [newer] * count
    assert joined == alike


def test_rows_are_dropped_by_name_and_an_unknown_column_is_kept(load_run):
    path = load_run / files.LOAD_REQUESTS
    edit_columns(path, reordered_with_a_stranger)
    others = [row for row in rows_of(path) if (row["load"], row["stage"]) != ("1", "timed")]
    with path.open("a") as file:
        file.write("a row that was cut")
    drop_requests(load_run, [(1, "timed")])
    assert [{name: row[name] for name in others[0]} for row in rows_of(path)] == others


@pytest.mark.parametrize(
    ("first", "second", "resumed_count"), [(harness, later_harness, "7"), (later_harness, harness, "")]
)
def test_another_release_resumes_a_load(tmp_path, first, second, resumed_count):
    path = tmp_path / files.LOAD_REQUESTS
    with running() as url:
        first("load", url, "-o", tmp_path, "--concurrency", "1,2", *SHORT)
        finished = rows_of(path)[:3]
        as_if_stopped(tmp_path, lambda manifest: manifest["load"]["loads"][1].update(status="cut"))
        second("load", "--resume", tmp_path)
    rows = rows_of(path)
    assert [{name: row[name] for name in finished[0]} for row in rows[:3]] == finished
    assert [row["later_count"] for row in rows] == ["7"] * 3 + [resumed_count] * 3
    loads = json.loads(later_harness("analyze", tmp_path, "--format", "json").stdout)["loads"]
    assert [(load["completed"], load["output_tokens"]) for load in loads] == [(3, 12)] * 2


def test_a_sweep_that_lacks_columns_is_resumed_under_a_header_that_has_them(tmp_path):
    flags = ("--model", "tiny", "--set", "hf.device=cpu", "--repeats", 1, "--prompt-tokens", 8, "--output-tokens", 2)
    harness("profile", "quick", "-o", tmp_path, "--batch-sizes", "1,2", *flags)
    for name, record in BATCH_RECORDS.items():
        optional = [field.name for field in dataclasses.fields(record) if field.default is None]
        edit_columns(tmp_path / name, lambda table, optional=optional: table.drop(columns=optional))
    as_if_stopped(tmp_path, lambda manifest: manifest["cells"][1].update(timed="pending"))
    harness("profile", "--resume", tmp_path)
    assert [row["done_reason"] for row in rows_of(tmp_path / files.REQUESTS)] == ["", "length", "length"]
    assert [row["batch_size"] for row in rows_of(tmp_path / files.STEPS)] == ["1", "1", "2", "2"]


def test_a_later_release_replays_a_stored_load(recorded_load, tmp_path):
    def lengths(folder):
        timed = read_requests(folder).query("stage == 'timed'").sort_values("planned_ns")
        return timed[["asked_prompt_tokens", "asked_output_tokens"]].to_numpy().tolist()

    with running() as url:
        flags = ("--replay", recorded_load, "--requests", 5, "--speed", 100, "--warmup", 0)
        later_harness("load", url, "-o", tmp_path, *flags)
    assert lengths(tmp_path) == lengths(recorded_load)[:5]
