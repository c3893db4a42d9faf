"""The strict reader gives what the forgiving one gives, or leaves the file to it."""

import random
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from harness.analysis.powerlog import format as own
from harness.analysis.powerlog import read_power_log
from harness.analysis.powerlog.foreign.reader import read_foreign_log
from harness.analysis.powerlog.model import LogOptions
from harness.analysis.powerlog.totals import log_totals
from tests.analysis.powerlog.test_read import damaged

RECORDED_LOG = Path(__file__).parents[2] / "data/runs/quick-h100/quick_power_log.csv"
HEADER, *ROWS = RECORDED_LOG.read_text().splitlines(True)[:61]
WHOLE = HEADER + "".join(ROWS)


def changed(rows, **cells):
    named = (dict(zip(own.COLUMNS, row.rstrip().split(","), strict=True)) | cells for row in rows)
    return [",".join(row.values()) + "\n" for row in named]


AS_WRITTEN = {
    "whole": WHOLE,
    "one row": HEADER + ROWS[0],
    "killed": WHOLE[:-60],
    "killed before the line end": WHOLE[:-1],
    "power was lost": WHOLE + "\0" * 3000,
    "no status": HEADER + "".join(changed(ROWS, gpu_clock_mhz="", mem_clock_mhz="", counter_j="", throttle_reasons="")),
    "throttled": HEADER + "".join(ROWS[:9] + changed(ROWS[9:], throttle_reasons="0x4")),
    "resumed": HEADER + "".join(ROWS[:20] + changed(ROWS[40:41], time_interval="0", energy_j="0") + ROWS[41:]),
    "rows removed": HEADER + "".join(ROWS[::2]),
    "two GPUs": HEADER + "".join(sorted(ROWS + changed(ROWS, gpu="10", uuid="GPU-b", source="instant"))),
}
RESAVED = {
    "semicolons": WHOLE.replace(",", ";").replace(".", ","),
    "Windows": "\ufeff" + WHOLE.replace("\n", "\r\n"),
    "newest first": HEADER + "".join(ROWS[::-1]),
    "rounded": HEADER + "".join(changed(ROWS, timestamp="1.79821E+09")),
    "whole seconds": HEADER + "".join(row[:10] + row[17:] for row in ROWS),
    "pasted twice": WHOLE + WHOLE,
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(own, "_CHUNK_BYTES", 1000)
    return tmp_path / "log.csv"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", AS_WRITTEN)
def test_both_readers_agree_on_a_log_of_ours(path, name):
    path.write_bytes(AS_WRITTEN[name].encode())
    np.testing.assert_equal(asdict(own.read_own_log(path)), asdict(read_foreign_log(path, LogOptions())))


@pytest.mark.parametrize("name", RESAVED)
def test_a_resaved_log_is_left_to_the_forgiving_reader(path, name):
    path.write_bytes(RESAVED[name].encode())
    assert own.read_own_log(path) is None
    assert log_totals(read_power_log(path))["energy_j"] == pytest.approx(sum(float(row.split(",")[9]) for row in ROWS))


@pytest.mark.filterwarnings("error")
def test_damage_that_the_strict_reader_accepts_gives_the_same_joules(path):
    chance, accepted = random.Random(0), 0
    for _ in range(200):
        path.write_bytes(damaged(WHOLE.encode(), chance))
        if log := own.read_own_log(path):
            accepted += 1
            assert log_totals(log)["energy_j"] == log_totals(read_foreign_log(path, LogOptions()))["energy_j"]
    assert accepted


def test_options_apply_to_a_log_of_ours():
    plain, shifted = (read_power_log(RECORDED_LOG, LogOptions(offset_s=offset_s)) for offset_s in (0, 5))
    assert shifted.gpus[0].time_s[0] == plain.gpus[0].time_s[0] + 5


def test_a_log_of_ours_loads_none_of_the_guessing():
    code = "import sys, harness.analysis.powerlog as p; p.read_power_log(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, RECORDED_LOG], text=True).split()
    assert not {"pandas", "charset_normalizer", "harness.analysis.powerlog.foreign"} & set(loaded)
