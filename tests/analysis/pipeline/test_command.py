"""`harness analyze`: what it prints, what it writes, and what it leaves alone."""

import csv
import errno
import io
import json
import lzma
import os
import re
import shutil
import tempfile

import pytest

from harness.analysis import pipeline
from harness.analysis.report.formats import database
from harness.analysis.runfolder.files import STAMP, Stamp
from harness.analysis.runfolder.folder import RunFolder
from tests.conftest import RECORDED, harness
from tests.runs import edit_manifest, write_run

DERIVED = {"results.db", "summary.csv", "summary.json", "report.html"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def as_json(done):
    return json.loads(done.stdout, parse_constant=pytest.fail)


def codes(summary):
    return {notice["code"] for notice in summary["warnings"]}


def test_a_bare_trace_only_prints_and_imports_nothing_heavy(trace, tmp_path):
    path = shutil.copy(trace("late"), tmp_path)
    done = harness("analyze", path, "--format", "json", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    summary = as_json(done)
    assert (summary["schema"], summary["total"]["kernels"], summary["total"]["kernel_ns"]) == (1, 109, 25427845)
    assert (summary["cells"], summary["warnings"], summary["phases"][0]["energy_j"]) == ([], [], None)
    assert os.listdir(tmp_path) == ["late.sqlite"]  # noqa: PTH208
    assert not re.findall(r"\| +(pandas|scipy|rich|jinja2|matplotlib|plotly|pydantic|sqlite_utils)\n", done.stderr)


def test_a_run_folder_gets_its_files_and_the_same_answer_again(run, analyze):
    before = contents(run)
    first = analyze(run, "--format", "json")
    after = contents(run)
    assert after.keys() - before.keys() == DERIVED | {STAMP}
    assert before.items() <= after.items()
    assert first.stdout.encode() == after["summary.json"]
    assert analyze(run, "--format", "json") == first
    assert analyze(run, "--format", "csv").stdout.encode() == after["summary.csv"]
    assert "| " in analyze(run, "--format", "md").stdout
    table = analyze(run / "manifest.json")
    assert "prefill640_decode64" in table.stdout
    assert "Warning" in table.stderr
    assert "Warning" not in table.stdout
    assert pipeline.summarize([run]) == as_json(first)


def test_a_moved_folder_keeps_its_result(run, analyze, tmp_path):
    first = as_json(analyze(run, "--format", "json"))
    moved = shutil.copytree(run, tmp_path / "else where?#" / run.name, copy_function=shutil.copyfile)
    shutil.rmtree(run)
    assert as_json(analyze(moved, "--format", "json")) == first


def test_clearing_a_run_leaves_only_the_users_files(run, analyze):
    analyze(run, "--perfetto")
    (run / "plots").mkdir()
    ours, mine = (
        ["plots/time.svg", "text_cases.json", "trace.2.sqlite.xz"],
        {"notes.csv", "plots/mine.svg", "trace.txt"},
    )
    for name in (*ours, *mine):
        (run / name).touch()
    Stamp(["."], ["plots/time.svg", "notes.csv", "plots/../notes.csv"]).write(run)
    RunFolder(run).clear("next")
    assert {path.relative_to(run).as_posix() for path in run.rglob("*") if path.is_file()} == mine


def test_an_output_folder_loses_nothing(trace, analyze, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    (out / "summary.csv").write_text("mine too")
    assert "--force" in analyze(trace("late"), "-o", out, status=1).stderr
    assert contents(out) == {"notes.txt": b"mine", "summary.csv": b"mine too"}
    analyze(trace("late"), "-o", out, "--force")
    analyze(trace("late"), "-o", out, "--label", "again")
    assert "another source" in analyze(trace("threads"), "-o", out, status=1).stderr
    assert json.loads((out / "summary.json").read_text())["label"] == "again"
    assert {path.name for path in out.iterdir()} == DERIVED | {"notes.txt", STAMP}


def test_an_input_is_never_replaced(trace, analyze, tmp_path):
    path = shutil.copy(trace("late"), tmp_path / "results.db")
    assert "destroy an input" in analyze(path, "-o", tmp_path, "--force", status=1).stderr
    assert path.read_bytes() == trace("late").read_bytes()


def test_with_an_output_folder_the_run_folder_is_untouched(analyze, tmp_path):
    run = write_run(tmp_path / "run", scenarios=[("s", 8, 2)], batch_sizes=[1], power=False)
    before = contents(run)
    analyze(run, "-o", tmp_path / "a" / "b", "--plots", "svg")
    assert contents(run) == before
    assert contents(tmp_path / "a/b").keys() >= DERIVED
    assert {"<svg" in path.read_text() for path in (tmp_path / "a/b/plots").iterdir()} == {True}


def test_a_read_only_folder_prints_and_warns(run, analyze, monkeypatch):
    def refuse(**_):  # root, as in a container, may write anywhere
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryDirectory", refuse)
    done = analyze(run, "--format", "json")
    assert "not_written" in codes(as_json(done))
    assert "report.html" not in done.stderr
    assert "Read-only" in analyze(run, "--perfetto", status=1).stderr


def test_a_full_disk_keeps_the_earlier_files_and_still_prints(run, analyze, monkeypatch):
    analyze(run)
    before = contents(run)
    monkeypatch.setattr(database, "write", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSPC, "No space left")))
    done = analyze(run, "--label", "new", "--format", "json", status=1)
    assert as_json(done)["label"] == "new"
    assert "No space left" in done.stderr
    assert {path.name for path in run.iterdir()} == before.keys()
    assert contents(run) == before


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:9000])]
)
def test_timed_cells_outlive_a_lost_trace(run, analyze, damage):
    damage(run / "trace.sqlite")
    summary = as_json(analyze(run, "--format", "json"))
    assert "trace_unusable" in codes(summary)
    assert (summary["total"], summary["phases"]) == (None, [])
    assert all(cell["tpot_ms"] and cell["energy_j"] for cell in summary["cells"])
    edit_manifest(run, lambda manifest: manifest.update(kind="command", cells=[], settings=None, engine=None))
    assert "trace.sqlite" in analyze(run, status=1).stderr


def test_a_trace_may_be_compressed_in_its_folder(run):
    expected = pipeline.summarize([run])["phases"]
    (run / "trace.sqlite.xz").write_bytes(lzma.compress((run / "trace.sqlite").read_bytes(), preset=0))
    (run / "trace.sqlite").unlink()
    assert pipeline.summarize([run])["phases"] == expected


def test_a_traced_command_has_phases_and_joules_but_no_cells(run, analyze):
    edit_manifest(run, lambda manifest: manifest.update(kind="command", cells=[], settings=None, engine=None))
    summary = as_json(analyze(run, "--format", "json"))
    assert summary["cells"] == []
    assert all(row["energy_j"] for row in summary["phases"] if row["steps"])


def test_a_run_with_no_finished_cell_is_reported(tmp_path, analyze):
    path = write_run(tmp_path, batch_sizes=[1], failed={("prefill640_decode64", 1): "pending"}, power=False)
    edit_manifest(path, lambda manifest: manifest.update(engine=None, gpus=[]))
    assert "0 of 1 cells" in analyze(path).stderr


def test_a_named_log_replaces_the_runs_own_and_must_fit(run, analyze, tmp_path):
    own = list(csv.DictReader((run / "simulated_power_log.csv").open()))
    rows = [f"{row['timestamp']},{gpu},{watts},buffered" for row in own for gpu, watts in ((0, 100), (1, 700))]
    (tmp_path / "flat.csv").write_text("\n".join(["timestamp,gpu,power_w,source", *rows]))
    (run / "simulated_power_log.csv").write_text("spoilt")
    summary = as_json(analyze(run, "--format", "json"))
    assert "power_log_unusable" in codes(summary)
    assert summary["cells"][0]["energy_j"] is None
    summary = as_json(analyze(run, "--power", tmp_path / "flat.csv", "--idle-watts", "60", "--format", "json"))
    cell = summary["cells"][0]
    assert (cell["mean_w"], cell["above_idle_j"] / cell["energy_j"]) == pytest.approx((100, 0.4), rel=0.01)
    assert "does not overlap" in analyze(run, "--power", RECORDED / "qwen2_eager_power_log.csv", status=1).stderr


def test_names_stay_text_in_the_spreadsheet(tmp_path, analyze):
    path = write_run(tmp_path, scenarios=[("=1+1", 8, 2), ('中文,"x"\x9b', 8, 2)], batch_sizes=[1], power=False)
    rows = list(csv.DictReader(io.StringIO(analyze(path, "--format", "csv").stdout)))
    assert [row["scenario"] for row in rows] == ["'=1+1", '中文,"x"\\x9b']
    assert (rows[0]["decode_steps"], rows[0]["energy_j"], rows[0]["ttft_ms_n"]) == ("1.0", "", "5")


def test_wrong_arguments_get_one_message(trace, pristine, analyze, tmp_path):
    late = shutil.copy(trace("late"), tmp_path)
    for arguments, status, words in [
        ([tmp_path / "absent"], 1, "does not exist"),
        ([tmp_path], 1, "late.sqlite"),
        ([late, late], 2, "twice"),
        ([pristine, late], 2, "harness compare"),
        ([late, "--perfetto"], 2, "-o DIR"),
        ([late, "--phase", "prefill=("], 2, "prefill"),
        ([late, "--idle-watts", "nan"], 2, "Idle power"),
        ([late, "-o", late], 1, "not a folder"),
        ([late, "-o", pristine], 1, "is a run folder"),
    ]:
        done = analyze(*arguments, status=status)
        assert words in done.stderr
        assert (done.stdout, done.stderr.count("Error")) == ("", 1)
