"""A run as a library call."""

import shutil
import sys

import pytest

from harness.analysis.base.errors import UsageError
from harness.capture.runs import RunOptions, run_command
from tests.conftest import RUNS, harness

STUDIES = ("kv_cache_steps.csv", "text_cases.json", "length_scan.csv", "length_scan_medians.csv")
MINE = {"notes.txt", "my_power_log.csv", "plots/mine.svg"}
FAILS = [sys.executable, "-P", "-c", "import harness\nwith harness.phase('prefill'): pass\nraise SystemExit(3)"]


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.usefixtures("nsys")
def test_force_leaves_only_the_users_files_and_a_failure_comes_back_with_its_summary(tmp_path):
    folder = shutil.copytree(RUNS / "quick-h100", tmp_path / "run")
    harness("analyze", folder, "--plots", "svg", "--perfetto")
    for name in (*STUDIES, *MINE):
        (folder / name).write_text("earlier")
    before = files_in(folder)
    assert {"perfetto.json.gz", "trace.sqlite.xz", "quick_io_log.csv"} < before
    assert sum(name.startswith("plots/") for name in before) > 1

    with pytest.raises(UsageError, match="already holds files"):
        run_command(FAILS, (), folder, RunOptions())
    assert files_in(folder) == before

    result = run_command(FAILS, (), folder, RunOptions(force=True))
    assert "exited with status 3" in str(result.failure)
    assert [row["steps"] for row in result.summary["phases"] if row["phase"] == "prefill"] == [1]
    made_again = {"manifest.json", ".analysis.json", "results.db", "summary.csv", "summary.json", result.page.name}
    assert files_in(folder) & before == MINE | made_again
