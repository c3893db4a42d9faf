"""A measurement outlives a full disk, and keeps its name from other processes."""

import errno
import os
import time

import pytest

from harness import HarnessError, PowerMonitor
from harness.analysis.base.files import append_whole
from harness.capture.command_power import meter_command
from tests.conftest import harness


@pytest.mark.parametrize("whole_writes", [0, 1])
def test_a_disk_that_fills_costs_the_logs_and_not_the_figures(gpu, tmp_path, monkeypatch, whole_writes):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    gpu(WATTS=200)
    monitor = PowerMonitor("demo", tmp_path)
    writes = [append_whole] * whole_writes
    monkeypatch.setattr("harness.power.logfile.append_whole", lambda *what: (writes.pop() if writes else full)(*what))
    monkeypatch.setattr("harness.power.iolog.append_whole", full)
    with pytest.raises(HarnessError, match="figures are whole"):
        meter_command(["sleep", "0.7"], monitor)
    assert monitor.result["energy_j"] == pytest.approx(200 * monitor.result["duration_s"], rel=0.05)
    unwritten = [notice["message"] for notice in monitor.result["warnings"] if notice["code"] == "not_written"]
    assert [message.split()[0] for message in unwritten] == [str(monitor.power_log), str(monitor.io_log)]


def test_another_process_cannot_take_a_name_that_is_in_use(gpu, tmp_path):
    with PowerMonitor("run", tmp_path) as monitor:
        done = harness("power", "-o", tmp_path, "--", "touch", tmp_path / "ran", status=2)
        time.sleep(0.2)
    assert "already writing" in done.stderr
    assert monitor.result["mean_w"] == pytest.approx(100, rel=1e-3)
    assert {path.name for path in tmp_path.iterdir()} == {"run_power_log.csv", "run_io_log.csv"}
