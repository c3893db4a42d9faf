import csv
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pynvml
import pytest

from harness.analysis.powerlog import read_power_log
from harness.analysis.powerlog.totals import log_totals
from harness.power import nvml, selection
from harness.power.sampler import Sampler
from harness.power.selection import other_tenants

FIRST_TEN = "timestamp,time_offset,power_w,gpu_clock_mhz,mem_clock_mhz,util_gpu_pct,util_mem_pct,util_pct,time_interval,energy_j"  # noqa: E501


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def record(path, seconds=0.3, gpus=None):
    sampler = Sampler(path, gpus)
    sampler.start()
    time.sleep(seconds)
    sampler.stop()
    return sampler


def codes(notices):
    return [notice["code"] for notice in notices]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "a_power_log.csv"


@pytest.mark.parametrize(
    ("lacks", "source"), [("", "buffered"), ("buffered", "instant"), ("buffered,instant,counter", "average")]
)
def test_the_best_source_is_logged_and_energy_sums_to_the_total(gpu, log, lacks, source):
    gpu(WATTS="100,250", LACKS=lacks)
    assert record(log, 0.6).warnings == []
    assert log.read_text().startswith(FIRST_TEN + ",gpu,uuid,source,counter_j,")
    rows, totals = rows_of(log), log_totals(read_power_log(log))
    assert {(row["gpu"], row["power_w"], row["source"]) for row in rows} == {
        ("0", "100.0", source),
        ("1", "250.0", source),
    }
    assert totals["energy_j"] == pytest.approx(sum(float(row["energy_j"]) for row in rows))
    counter_age_s = 0.11 if source == "instant" else 0.01
    assert totals["energy_j"] == pytest.approx(350 * totals["duration_s"], abs=350 * counter_age_s)
    assert (rows[0]["counter_j"] == "") == ("counter" in lacks)


def test_a_buffer_on_another_clock_is_not_used(gpu):
    gpu(SKEW_S=-3600)
    assert Sampler(None, None).describe()[0]["power_source"] == "instant"


def test_flush_and_stop_leave_the_log_covering_that_moment(gpu, log):
    sampler = Sampler(log, None)
    sampler.start()
    started = time.time()
    for finish in (sampler.flush, sampler.flush, sampler.stop):
        moment = time.time()
        finish()
        assert float(rows_of(log)[-1]["timestamp"]) >= moment - 1e-6
    stamps = [float(row["timestamp"]) for row in rows_of(log)]
    assert stamps == sorted(set(stamps))
    assert stamps[0] <= started


def test_no_row_holds_a_counter_from_its_future(gpu, log):
    record(log, 0.6)
    rows = rows_of(log)
    assert len({row["counter_j"] for row in rows}) > 1
    assert all(float(row["counter_j"]) <= 100 * (float(row["timestamp"]) - 1.7e9) + 1e-3 for row in rows)


@pytest.mark.parametrize("lacks", ["", "buffered"])
def test_failed_readings_are_survived(gpu, log, lacks):
    gpu(FAIL_EVERY=7, LACKS=lacks)
    record(log, 0.7)
    rows = rows_of(log)
    assert len(rows) > 2
    assert {row["power_w"] for row in rows} == {"100.0"}
    assert rows[-1]["gpu_clock_mhz"] == "1755"


def test_a_sensor_that_stops_is_a_warning_and_nothing_is_made_up(gpu, log):
    sampler = Sampler(log, None)
    sampler.start()
    sampler.flush()
    gpu(LACKS="buffered")
    failed = time.time()
    time.sleep(1.2)
    sampler.stop()
    assert codes(sampler.warnings) == ["power_gap"]
    assert float(rows_of(log)[-1]["timestamp"]) <= failed


@pytest.mark.parametrize(("lacks", "code"), [("driver", "no_nvml"), ("buffered,instant,average", "no_power_reading")])
def test_without_a_reading_there_is_a_warning_and_no_file(gpu, log, lacks, code):
    gpu(LACKS=lacks)
    sampler = record(log, 0)
    assert codes(sampler.warnings) == [code]
    assert (sampler.latest_w(), sampler.measure_idle(1), log.exists()) == (None, None, False)


def test_unknown_status_is_empty_not_zero(gpu, log):
    gpu(LACKS="status")
    sampler = record(log, 0.1)
    assert {row["gpu_clock_mhz"] + row["util_pct"] + row["throttle_reasons"] for row in rows_of(log)} == {""}
    assert (sampler.memory(), sampler.describe()[0]["power_limit_w"]) == (None, None)


def test_idle_memory_and_description(gpu, log):
    gpu(WATTS="60,70")
    sampler = Sampler(log, None)
    assert sampler.measure_idle(0.2) == pytest.approx(130)
    assert (sampler.latest_w(), sampler.memory().used_bytes) == (130, 4 * 2**30)
    described = sampler.describe()[1]
    assert (described["idle_w"], described["power_limit_w"], described["cuda_driver"]) == (70, 700, "13.0")


@pytest.mark.parametrize(("reasons", "throttled"), [("0x4", True), ("0x1", False)])
def test_throttling_is_read_under_its_old_name_and_idling_is_not_throttling(gpu, log, reasons, throttled):
    gpu(THROTTLE=reasons, LACKS="event_reasons")
    record(log, 0.05)
    assert set(read_power_log(log).gpus[0].throttled) == {throttled}


def test_a_resumed_log_drops_a_half_line_and_counts_no_energy_between_sessions(gpu, log):
    record(log, 0.1)
    first = log_totals(read_power_log(log))
    with log.open("a") as file:
        file.write("17981")
    time.sleep(0.3)
    record(log, 0.1)
    totals, rows = log_totals(read_power_log(log)), rows_of(log)
    assert totals["warnings"] == []
    assert totals["energy_j"] > first["energy_j"]
    assert totals["mean_w"] == pytest.approx(100, rel=1e-3)
    assert totals["duration_s"] < float(rows[-1]["time_offset"]) - 0.3


def test_a_failed_write_is_reported_and_its_rows_are_kept(gpu, tmp_path):
    blocker = tmp_path / "folder"
    blocker.touch()
    sampler = Sampler(blocker / "log.csv", None)
    sampler.start()
    started = time.time()
    sampler.flush()
    assert isinstance(sampler.error, OSError)
    blocker.unlink()
    sampler.stop()
    assert float(rows_of(blocker / "log.csv")[0]["timestamp"]) <= started


@pytest.mark.parametrize(
    ("visible", "indexes", "warnings"),
    [
        ("2,0", [2, 0], []),
        ("GPU-00000001", [1], []),
        ("1,7,2", [1], []),
        ("GPU-0000000", [], ["no_gpu"]),
        ("", [], ["no_gpu"]),
        ("-1", [], ["no_gpu"]),
        ("MIG-99999992-aaaa-bbbb-cccc-dddddddddddd", [2], ["mig_instance"]),
        ("MIG-GPU-00000001-aaaa-bbbb-cccc-dddddddddddd/3/0", [1], ["mig_instance"]),
    ],
)
def test_cuda_visible_devices(gpu, monkeypatch, visible, indexes, warnings):
    gpu(WATTS="1,2,3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices, notices = selection.select(None)
    assert ([device.index for device in devices], codes(notices)) == (indexes, warnings)


def test_named_gpus_override_the_variable(gpu, monkeypatch):
    gpu(WATTS="1,2,3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    devices, notices = selection.select(["2", "00000001-AAAA", "GPU-ffff"])
    assert ([device.index for device in devices], codes(notices)) == ([2, 1], ["unknown_gpu"])


@pytest.mark.parametrize(
    ("order", "cuda_says", "index", "warnings"),
    [
        ("FASTEST_FIRST", "print('GPU-00000001')", 1, []),
        ("FASTEST_FIRST", "raise OSError", 0, ["gpu_order_unknown"]),
        ("PCI_BUS_ID", "print('GPU-00000001')", 0, []),
    ],
)
def test_cuda_is_asked_for_its_order_when_the_cards_differ(gpu, monkeypatch, order, cuda_says, index, warnings):
    gpu(WATTS="1,2", NAMES="T4,H100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    monkeypatch.setattr(selection, "_PRINT_CUDA_UUIDS", cuda_says)
    devices, notices = selection.select(None)
    assert ([device.index for device in devices], codes(notices)) == ([index], warnings)


def test_our_own_processes_are_not_tenants(gpu):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        gpu(PIDS=f"{os.getpid()},{child.pid}")
        assert other_tenants(None) == []
        gpu(PIDS=f"{child.pid},{os.getppid()}")
        sampler = Sampler(None, None)
        sampler.check_tenants()
        sampler.check_tenants()
        child.communicate(b"\n")
    assert codes(sampler.warnings) == ["other_gpu_process"]


@pytest.mark.skipif(sys.platform != "linux", reason="containers renumber processes on Linux")
def test_in_a_container_only_more_processes_than_ours_are_tenants(gpu, tmp_path):
    library = tmp_path / "libcuda.so.1"
    library.write_bytes(b"x")
    script = "import mmap, sys; f = open(sys.argv[1], 'r+b'); m = mmap.mmap(f.fileno(), 0); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script, library], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        gpu(PIDS="5000001")
        alone = other_tenants(None)
        gpu(PIDS="5000001,5000002,5000003")
        shared = other_tenants(None)
        child.communicate(b"\n")
    assert (codes(alone), codes(shared)) == ([], ["other_gpu_process"])


def test_the_seam_and_the_fake_match_the_real_pynvml(gpu):
    used = set(re.findall(r"\bnvml(?:Device|System|Init)\w*", Path(nvml.__file__).read_text()))
    assert [name for name in used if not (hasattr(pynvml, name) and hasattr(gpu(), name))] == []
    assert (nvml._POWER_SAMPLES, nvml._POWER_INSTANT, nvml._CLOCK_SM, nvml._CLOCK_MEMORY, nvml._TEMPERATURE_GPU) == (
        pynvml.NVML_TOTAL_POWER_SAMPLES,
        pynvml.NVML_FI_DEV_POWER_INSTANT,
        pynvml.NVML_CLOCK_SM,
        pynvml.NVML_CLOCK_MEM,
        pynvml.NVML_TEMPERATURE_GPU,
    )
    assert nvml._unpack(pynvml.c_nvmlValue_t(uiVal=83234), pynvml.NVML_VALUE_TYPE_UNSIGNED_INT) == 83234
