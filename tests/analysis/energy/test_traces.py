from dataclasses import replace

import pytest
from pytest import approx

from harness.analysis.base.errors import HarnessError
from harness.analysis.energy.figures import unknown_energy
from harness.analysis.energy.traces import trace_energy
from tests.analysis.energy.scenes import EPOCH_S, IDLE_W, attribution, codes, gpu_log, log_of

BURSTS = [(2, 3, 800), (3, 5, 400), (7, 8, 800)]
STEPS = [("a", "prefill", 2, 3), ("a", "decode", 3, 5), ("a", "prefill", 7, 8)]
SPANS = [("a", 1.5, 5), ("a", 7, 8)]


def joules(result):
    return [energy["energy_j"] for energy in result.phases]


def test_rows_are_sums_and_idle_time_gets_rows_of_its_own():
    result = trace_energy(attribution(STEPS, SPANS), log_of(gpu_log(BURSTS)))
    assert joules(result) == approx([1600, 800], rel=0.005)
    idle = {(group["scenario"], group["phase"]): energy["energy_j"] for group, energy in result.extra_rows}
    assert idle == approx({("a", "other"): 50, (None, "other"): 450}, abs=2)
    assert result.phases[0]["j_per_input_token"] == approx(16, rel=0.005)
    assert result.warnings == []


def test_idle_power_is_read_between_steps_unless_other_kernels_ran_there():
    log = log_of(gpu_log(BURSTS))
    assert trace_energy(attribution(STEPS, SPANS), log).info["idle_w"] == approx(IDLE_W)
    assert trace_energy(attribution(STEPS, SPANS, other_busy_s=2), log).phases[0]["above_idle_j"] is None
    assert trace_energy(attribution(STEPS, SPANS), log, idle_w=50).phases[0]["above_idle_j"] == approx(1500, abs=5)


@pytest.mark.parametrize("second", ["a", "b"])
def test_overlapping_windows_share_the_joules_equally(second):
    steps = [("a", "prefill", 2, 5), (second, "decode", 4, 6)]
    assert joules(trace_energy(attribution(steps), log_of(gpu_log([(2, 6, 600)])))) == approx([1500, 900], rel=0.005)


def test_a_mixed_row_has_a_split():
    result = trace_energy(attribution([("a", "mixed", 2, 4)]), log_of(gpu_log([(2, 4, 550)])))
    assert result.splits[0] == approx((1000, 100), rel=0.005)


def test_a_trace_without_phases_is_all_other():
    result = trace_energy(attribution([], other_busy_s=4), log_of(gpu_log(BURSTS)))
    assert joules(result) == approx([2900], rel=0.005)


def test_each_trace_is_on_its_own_clock():
    trace = attribution([("a", "prefill", 2, 3, 0), ("a", "decode", 1, 3, 1)], epochs_s=(EPOCH_S, EPOCH_S + 2))
    assert joules(trace_energy(trace, log_of(gpu_log(BURSTS)))) == approx([800, 800], rel=0.005)


def test_a_row_that_the_log_covers_in_part_is_unknown():
    result = trace_energy(attribution(STEPS, SPANS), log_of(gpu_log(BURSTS, until_s=7.5)))
    assert result.phases[0] == unknown_energy()
    assert result.phases[1]["energy_j"] == approx(800, rel=0.005)
    assert codes(result) == ["power_gap"]
    assert "prefill of [a] bs=1" in result.warnings[0]["message"]


@pytest.mark.parametrize(
    ("gpus", "uuids"),
    [
        ([(0, "GPU-BB", True), (1, "GPU-aa", False)], ("GPU-aa", "bb")),
        ([(0, "GPU-aa", False), (1, "GPU-bb", True)], (None, None)),
    ],
    ids=["by UUID", "by index"],
)
def test_only_the_gpu_in_use_counts(gpus, uuids):
    log = log_of(gpu_log(uuid=uuids[0]), gpu_log(BURSTS, gpu="1", uuid=uuids[1]))
    result = trace_energy(attribution(STEPS, SPANS, gpus=gpus), log)
    assert (joules(result), result.info["gpus"]) == (approx([1600, 800], rel=0.005), ["1"])


def test_a_log_of_another_gpu_is_refused():
    with pytest.raises(HarnessError, match=r"GPU-aa.*GPU-bb"):
        trace_energy(attribution(STEPS, gpus=[(0, "GPU-aa", True)]), log_of(gpu_log(uuid="GPU-bb")))


def test_a_log_that_lacks_one_gpu_warns():
    trace = attribution(STEPS, gpus=[(0, None, True), (1, None, True)])
    assert codes(trace_energy(trace, log_of(gpu_log(BURSTS)))) == ["power_gpus_missing"]


def test_zoneless_dates_take_the_zone_of_the_trace():
    log = log_of(gpu_log(BURSTS, shift_s=7200), clock="local")
    assert joules(trace_energy(attribution(STEPS, utc_offset_s=7200), log)) == approx([1600, 800], rel=0.005)


def test_a_log_from_another_time_is_refused_with_both_spans():
    with pytest.raises(HarnessError) as caught:
        trace_energy(attribution(STEPS), log_of(gpu_log(shift_s=3600)))
    for part in ("09:00:00", "09:00:11", "08:00:01", "08:00:10", "--power-zone", "--power-offset -3599.027"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("trace", "log", "message"),
    [
        (attribution(STEPS), log_of(gpu_log(shift_s=-EPOCH_S), clock="relative"), "unknown start.*--power-offset"),
        (attribution(STEPS), log_of(replace(gpu_log(), time_s=None), clock="none"), "no times"),
        (attribution(STEPS, epochs_s=[None]), log_of(gpu_log()), "does not say when"),
    ],
)
def test_what_cannot_be_aligned_is_refused(trace, log, message):
    with pytest.raises(HarnessError, match=message):
        trace_energy(trace, log)
