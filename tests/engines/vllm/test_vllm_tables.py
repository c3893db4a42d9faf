"""The scripts that check a vLLM sweep and print its tables, on a recorded H100 sweep."""

import json

import pytest
from scripts.vllm_tables import render, with_spread

from harness.analysis.base.numbers import digits
from tests.conftest import harness, unpack_run
from tests.engines.vllm.conftest import run_script

SLOW_CELL = "prefill640_decode512 bs=16"


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """The bare times are made up: the run's own, but for one cell that they finish in half the time."""
    run = unpack_run("vllm-sweep-h100", tmp_path_factory.mktemp("sweep"))
    harness("analyze", run)
    cells = json.loads((run / "summary.json").read_bytes())["cells"]
    bare = {f"{cell['scenario']} bs={cell['batch_size']}": [cell["wall_ms"]["per_repeat"]] for cell in cells}
    bare[SLOW_CELL] = [[ms / 2 for ms in bare[SLOW_CELL][0]]]
    (run / "bare_generate.json").write_text(json.dumps(bare))
    assert run_script("gpu_vllm.py", run, "tokens", "coverage", "clocks", "latency").returncode == 1
    for trace in run.glob("trace*"):
        trace.unlink()
    return run, cells


def test_the_tables_and_verdicts_need_no_trace(checked):
    run, cells = checked
    *tables, verdicts = run_script("vllm_tables.py", run).stdout.split("\n\n")
    sweep, coverage, _, latency = ([line[2:-2].split(" | ") for line in table.splitlines()[2:]] for table in tables)
    sizes = [2**power for power in range(9)]
    assert [line[0] for line in latency] == [*map(str, sizes), "All"]
    assert [line[-2:] for line in sweep] == [[f"{640 * size:,}", f"{511 * size:,}"] for size in sizes]
    assert float(sweep[0][1]) == pytest.approx(cells[0]["ttft_ms"]["mean"], rel=0.005)
    assert coverage[-1][::2] == ["all", "100.0000%"]
    assert latency[4][3::3] == ["+0.0%", "+0.0%", "**+100.0%**"]
    assert verdicts.splitlines() == [
        "- tokens, by cell: 27 of 27 met",
        "- coverage, by scenario: 4 of 4 met",
        "- clocks, by phase: 3 of 3 met",
        f"- latency, by cell: 26 of 27 met; missed: {SLOW_CELL}",
        f"- latency, by cell: 26 of 27 met by medians; missed: {SLOW_CELL}",
        f"- latency, by cell: 26 of 27 met without drift; missed: {SLOW_CELL}",
        "- latency, by scenario: 2 of 3 met; missed: prefill640_decode512",
    ]


def test_a_failed_cell_is_unknown_and_a_check_that_broke_says_so(checked):
    first, second = checked[1][:2]
    broke = [{"Error": "KeyError: 'x'", "Met": False}]
    text = render([first | {"status": "failed"}, second], {"clocks": broke, "coverage": []})
    assert "| 1 | unknown |" in text
    assert text.splitlines()[-2:] == ["- clocks stopped early: KeyError: 'x'", "- coverage: nothing was checked"]


def test_a_missing_file_names_the_command_that_writes_it(tmp_path):
    result = run_script("vllm_tables.py", tmp_path)
    assert result.returncode == 1
    assert f"Run `harness analyze {tmp_path}`" in result.stderr


def test_figures_keep_three_digits_and_a_spread_has_the_same_decimals():
    assert [digits(value) for value in (2.7, 31.66, 99.96, 21538.2)] == ["2.70", "31.7", "100", "21,538"]
    assert [with_spread(26.04, 0.88), with_spread(2001.3, 31.1)] == ["26.0 ± 0.9", "2,001 ± 31"]
