import csv
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from harness import HarnessError, PowerMonitor
from harness.power.iolog import IoRow, append_io_rows
from tests.conftest import RECORDED, harness


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_with_block_gives_joules_and_both_logs(gpu, tmp_path):
    gpu(WATTS=200)
    with PowerMonitor("demo", tmp_path / "new", idle_s=0.1) as monitor:
        time.sleep(0.3)
        monitor.record(tokens=10, input_text="=1+1", output_text='二,\n"三"')
    result = monitor.result
    assert result["duration_s"] >= 0.3
    assert result["energy_j"] == pytest.approx(200 * result["duration_s"], rel=1e-4)
    assert (result["peak_w"], result["idle_w"], result["above_idle_j"]) == pytest.approx((200, 200, 0), abs=0.01)
    assert result["tokens_per_s"] == 10 / result["duration_s"]
    assert rows_of(tmp_path / "new/demo_io_log.csv") == [
        ["input_text", "output_text", "total_output_tokens", "total_energy_j", "energy_per_token_j"],
        ["'=1+1", '二,\n"三"', "10", str(result["energy_j"]), str(result["j_per_token"])],
    ]


def test_a_second_measurement_keeps_the_first(gpu, tmp_path):
    monitor = PowerMonitor("demo", tmp_path)
    logs = []
    for tokens in (1, None):
        monitor.start()
        time.sleep(0.2)
        monitor.stop(tokens)
        logs.append(monitor.power_log.read_text())
    assert (tmp_path / "demo_power_log.1.csv").read_text() == logs[0] != logs[1]
    assert [row[2] for row in rows_of(monitor.io_log)[1:]] == ["1", ""]


def test_an_exception_passes_through_and_the_log_is_finished(gpu, tmp_path):
    with pytest.raises(ZeroDivisionError), PowerMonitor("demo", tmp_path) as monitor:
        time.sleep(0.2)
        _ = 1 / 0
    assert monitor.result["energy_j"] > 19


def test_without_nvml_energy_is_unknown(gpu, tmp_path):
    gpu(LACKS="driver")
    with pytest.warns(RuntimeWarning, match="NVML is not available"):
        result = PowerMonitor("demo", tmp_path).start().stop(5)
    assert (result["energy_j"], result["j_per_token"], result["peak_w"]) == (None, None, None)
    assert result["tokens_per_s"] > 0
    assert [path.name for path in tmp_path.iterdir()] == ["demo_io_log.csv"]


def test_a_short_measurement_and_a_short_log_are_warnings(gpu, tmp_path):
    gpu(LACKS="buffered,instant,counter")
    monitor = PowerMonitor("demo", tmp_path).start()
    time.sleep(0.1)
    with pytest.warns(RuntimeWarning, match="too short"):
        monitor.stop()
    monitor.start()
    time.sleep(0.2)
    gpu(LACKS="buffered,instant,average")
    time.sleep(0.5)
    with pytest.warns(RuntimeWarning, match="does not cover"):
        assert monitor.stop()["energy_j"] is None


def test_misuse_is_named(gpu, tmp_path):
    with pytest.raises(HarnessError, match="not running"):
        PowerMonitor("demo", tmp_path).stop()
    with pytest.raises(HarnessError, match="slashes"):
        PowerMonitor("../demo", tmp_path)
    with PowerMonitor("demo", tmp_path), pytest.raises(HarnessError, match="already writing"):
        time.sleep(0.2)
        PowerMonitor("demo", tmp_path).start()


def test_the_io_log_grows_after_a_line_without_an_end(tmp_path):
    path = tmp_path / "a_io_log.csv"
    append_io_rows(path, [IoRow("a", "b", 0, 2.0)])
    path.write_bytes(path.read_bytes().rstrip())
    append_io_rows(path, [IoRow("@c", None, 4, 2.0)])
    assert rows_of(path)[1:] == [["a", "b", "0", "2.0", ""], ["'@c", "", "4", "2.0", "0.5"]]


def test_recording_a_command_agrees_with_reading_its_log(gpu, tmp_path):
    command = [sys.executable, "-c", "import time; print('hello'); time.sleep(0.3)"]
    done = harness("power", "-o", tmp_path, "--tokens", 6, "--idle", 0.1, "--format", "json", "--", *command)
    live = json.loads(done.stdout)
    later = json.loads(harness("power", tmp_path / "run_power_log.csv", "--format", "json", "--tokens", 6).stdout)
    assert "hello" in done.stderr
    assert (live["schema"], live["gpus"], live["j_per_token"]) == (1, later["gpus"], later["j_per_token"])
    assert (live["mean_w"], live["idle_w"]) == pytest.approx((100, 100), rel=1e-3)


def test_a_failed_command_fails_with_its_figures(gpu, tmp_path):
    done = harness("power", "-o", tmp_path, "--idle", 0, "--", sys.executable, "-c", "exit(7)", status=1)
    assert "exited with status 7" in done.stderr
    assert "100 W" in done.stdout
    assert "Cannot run" in harness("power", "-o", tmp_path, "--", "no-such-program", status=1).stderr
    assert len(rows_of(tmp_path / "run_io_log.csv")) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_log_and_ends_every_child(gpu, tmp_path, number):
    command = ["power", "-o", tmp_path, "--idle", "0", "--", "sh", "-c", "sleep 60 & echo $!; wait"]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "harness", *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        grandchild = int(process.stderr.readline())
        while not (tmp_path / "run_power_log.csv").exists():  # it is written while the command runs
            time.sleep(0.05)
        os.kill(process.pid, number)
        output, errors = process.communicate()
    assert (process.returncode, psutil.pid_exists(grandchild)) == (1, False)
    assert "100 W" in output
    assert "Interrupted" in errors


@pytest.mark.parametrize(
    "arguments", [[], ["a", "b"], ["a", "--", "true"], ["a", "--idle", "1"], ["--power-unit", "W", "--", "true"]]
)
def test_wrong_usage(arguments):
    assert "harness power LOG" in harness("power", *arguments, status=2).stderr


def test_a_gpu_name_stays_text_in_every_format(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("time_s,gpu,power_w\n0,=1+1<b>\a,100\n2,=1+1<b>\a,100\n")
    assert "\n'=1+1<b>" in harness("power", path, "--format", "csv").stdout
    assert "&lt;b&gt;" in harness("power", path, "--format", "md").stdout
    assert "=1+1<b>\\x07" in harness("power", path).stdout


def test_a_log_is_summarized_without_nvml_or_pandas():
    done = harness("power", RECORDED / "energy_buffered.csv", "--format", "json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(done.stdout)["gpus"][0]["samples"] == 1545
    assert "pandas" not in done.stderr
    assert "pynvml" not in done.stderr
