"""Logs that look like one GPU's samples and are not: each gives its right total, a warning or a refusal."""

import csv
import json
import random

import pytest

from harness.analysis.base.errors import HarnessError
from harness.analysis.powerlog import read_power_log
from harness.analysis.powerlog.foreign import textlines
from harness.analysis.powerlog.model import LogOptions
from harness.analysis.powerlog.totals import log_totals
from tests.analysis.powerlog.test_read import SAME, SMI, UNIX, codes, joules, ramp
from tests.conftest import ROOT, harness

LOGS = ROOT / "tests/data/power"


@pytest.mark.parametrize(
    ("name", "chosen", "energy_j", "gpus", "warnings", "columns"),
    [
        ("milliwatts_under_w", None, 72475, 1, ["power_implausible"], ["timestamp", "gpu_power_w"]),
        ("draw_over_limit", None, 600, 1, ["power_implausible"], ["timestamp", "power.draw [W]"]),
        ("rocm_average", None, 5000, 2, [], ["timestamp", "Average Graphics Package Power (W)"]),
        ("column_per_gpu", ("GPU0", "GPU1"), 4400, 2, [], ["timestamp", "GPU0", "GPU1"]),
        ("column_per_gpu", ("GPU0", "GPU0"), 1800, 1, [], ["timestamp", "GPU0"]),
        ("long_form", "Values", 800, 1, [], ["TimeStampUs", "power_usage_instant"]),
        ("long_form", None, 800, 1, [], ["TimeStampUs", "power_usage_instant"]),
        ("two_gpus_no_index", None, 940, 2, ["power_gpus_assumed"], ["timestamp", "power.draw [W]"]),
        ("rank_column", None, 15030, 2, [], ["time_s", "power_w"]),
        ("two_power_columns", None, 15030, 1, [], ["Date", "Board Power Draw [W]"]),
    ],
)
def test_other_tools_logs(name, chosen, energy_j, gpus, warnings, columns):
    log = read_power_log(LOGS / f"{name}.csv", LogOptions(power_column=chosen))
    assert (joules(log), len(log.gpus), codes(log)) == (pytest.approx(energy_j), gpus, warnings)
    assert log_totals(log)["columns"] == columns


def test_the_command_takes_a_column_per_gpu_and_names_them_in_every_format():
    command = ("power", LOGS / "column_per_gpu.csv", "--power-column", "GPU0", "--power-column", "GPU1")
    assert json.loads(harness(*command, "--format", "json").stdout)["energy_j"] == 4400
    assert "Columns read: timestamp, GPU0, GPU1." in harness(*command).stdout
    *_, total = csv.DictReader(harness(*command, "--format", "csv").stdout.splitlines())
    assert total["columns"] == "timestamp, GPU0, GPU1"


def spaced(header, row, step_s):
    return header + "\n" + "".join(row.format(u=UNIX + step_s * n, n=n, s=step_s * n) + "\n" for n in range(6))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ((LOGS / "codecarbon_runs.csv").read_text(), "one row per run.*'gpu_energy'"),
        (spaced("timestamp,runtime_s,avg_power_w", "{u},20,150", 300), "one row per run"),
        (spaced("timestamp,run_id,duration,gpu_power", "{u},r{n},20,150", 20), "one row per run"),
        (ramp("time_s,metric,value", "{s},a,{w}\n{s},b,1"), "mixes the fields"),
        (ramp("time_s,metric,value", "{s},power_a,{w}\n{s},power_b,50"), "power_a, power_b.*--power-column"),
    ],
)
def test_rows_that_are_not_samples_of_power_are_refused(read, text, cause):
    with pytest.raises(HarnessError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("text", "chosen", "energy_j"),
    [
        (ramp("time_s,what,x", "{s},temp,40\n{s},power_mw,{w:.0f}000\n{s},power_limit,700"), "x", 1500),
        (ramp("time_s,metric,value", "{s},a,{w}\n{s},b,1"), "a", 1500),
        (ramp("time_s,metric,value", "{s},gpu0_power,{w}\n{s},gpu1_power,50\n{s},gpu0_temp,40"), None, 2000),
        (ramp("time_s,host,gpu0_w,gpu1_w", "{s},a,{w},50\n{s},b,10,10"), None, 2200),
        (ramp("time_s,Board Power,6-Pin Power,8-Pin Power", "{s},{w},20,30"), None, 1500),
        (ramp("time_s,gpu_power_w,system_power_w,power_limit_w", "{s},{w},900,150"), None, 1500),
        (ramp("time_s,power_w,duration_ms,run_id", "{s},{w},3,a"), None, 1500),
        (spaced("timestamp,duration,power_w", "{u},{s},100", 60), None, 30000),
        (spaced("timestamp,duration,power_w", "{u},60,100", 60), None, 30000),
        (ramp("time_s,power_w", lambda s, n, **_: f"{s},{300 if n // 4 % 2 else 100}", 80), None, 16000),
    ],
)
def test_what_the_file_settles_has_no_warning(read, text, chosen, energy_j):
    log = read(text, power_column=chosen)
    assert (joules(log), codes(log)) == (pytest.approx(energy_j), [])


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (ramp("time_s,power_w", lambda s, w, **_: f"{s},{w}\n{s + 0.5},50"), "power_gpus_assumed"),
        (ramp("time_s,power_w", lambda s, w, **_: f"{s},100\n{s + 0.25},100"), "power_gpus_assumed"),
        (ramp("time_s,slot,power_w", lambda s, w, **_: f"{s},w0,{w}\n{s + 0.5},w1,{w}"), "power_gpus_assumed"),
        (
            ramp("time_s,memory.used [MiB],power_w", lambda s, w, **_: f"{s},70,{w}\n{s + 0.5},72,{w}"),
            "power_gpus_assumed",
        ),
        (ramp("time_s,GPU Chip Power [W]", "{s},{w}"), "power_column_assumed"),
        (ramp("time_s,gpu_power_w,card_power_w", "{s},{w},400"), "power_column_assumed"),
        (ramp("time_s,power_w,power_limit_w", "{s},{w},20"), "power_implausible"),
        (ramp("time_s,power_w", "{s},{w}").replace("150.0", "7000"), "power_implausible"),
        (ramp("time_s,power_w", lambda n, **_: f"{n * 300 + n * n * 9},100"), "power_sparse"),
        (spaced("timestamp,power_w,energy_j", "{u},150,3000", 300), "power_counter"),
    ],
)
def test_a_doubtful_total_has_a_warning(read, text, code):
    assert codes(read(text)) == [code]


def test_one_gpu_with_noisy_power_and_a_jittery_clock_has_no_warning(read):
    chance = random.Random(0)
    for seconds in [20, 50, 500] * 10:
        rows = ramp("time_s,power_w", lambda s, **_: f"{s + chance.random() / 2},{chance.uniform(60, 600)}", seconds)
        assert codes(read(rows)) == []


def test_utf_16_that_is_cut_inside_a_character(read):
    log = read((SMI + "2025/07").encode("utf-16")[:-1])
    assert (joules(log), codes(log)) == (1500, ["power_lines_skipped"])


@pytest.mark.parametrize("name", SAME)
def test_where_blocks_end_changes_nothing(read, monkeypatch, name):
    whole = log_totals(read(SAME[name]))
    monkeypatch.setattr(textlines, "_BLOCK_SIZE", 100)
    assert log_totals(read(SAME[name])) == whole
