from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from harness.analysis.energy.cells import cell_energy
from harness.analysis.energy.figures import unknown_energy
from tests.analysis.energy.scenes import EPOCH_S, IDLE_W, codes, generation, gpu_log, log_of

STARTS_S = (2, 4, 6, 8)
BURSTS = [burst for s in STARTS_S for burst in ((s, s + 0.5, 800), (s + 0.5, s + 1.5, 400))]
REPEATS = [generation(s, s + 1.7, [(s, s + 0.5, 200, 0), (s + 0.5, s + 1.5, 0, 8)]) for s in STARTS_S]


def joules(cell):
    return {phase: energy["energy_j"] for phase, energy in cell.phases.items()}


def test_figures_are_per_generation():
    cell = cell_energy(REPEATS, log_of(gpu_log(BURSTS)), idle_w=IDLE_W)
    assert joules(cell) == approx({"prefill": 400, "decode": 400, "other": 20}, abs=1)
    assert cell.per_repeat_j == approx([820] * 4, abs=2)
    expected = {"above_idle_j": 350, "mean_w": 800, "peak_w": 800, "j_per_input_token": 2, "resolved": True}
    assert {key: cell.phases["prefill"][key] for key in expected} == approx(expected, rel=0.005)
    assert cell.phases["decode"]["j_per_output_token"] == approx(50, rel=0.005)
    assert cell.phases["decode"]["peak_w"] == approx(400, rel=0.05)
    assert (cell.total["j_per_input_token"], cell.total["j_per_output_token"]) == approx((2, 82), rel=0.005)
    assert cell.warnings == []


def test_what_the_log_does_not_say_is_unknown():
    total = cell_energy(REPEATS, log_of(gpu_log(BURSTS))).total
    assert total["above_idle_j"] is total["throttled"] is None


def test_gpus_add_up():
    cell = cell_energy(REPEATS, log_of(gpu_log(BURSTS), gpu_log(BURSTS, gpu="1")), idle_w=2 * IDLE_W)
    assert (cell.total["energy_j"], cell.total["above_idle_j"]) == approx((1640, 1300), rel=0.005)


@pytest.mark.parametrize("source", ["buffered", "instant", "average"])
@pytest.mark.parametrize("idle_w", [None, 40])
def test_a_flat_log_reads_flat(source, idle_w):
    short = [generation(s, s + 0.03, [(s + 0.002, s + 0.02, 9, 0), (s + 0.021, s + 0.024, 0, 1)]) for s in (2, 2.04)]
    cell = cell_energy(short, log_of(gpu_log(source=source)), idle_w=idle_w)
    assert [energy["mean_w"] for energy in cell.phases.values()] == approx([IDLE_W] * 3, rel=1e-4)


def stale_counter(time_s, true_j):
    """Updates every 100 ms, is polled every 75 ms, and counts 4% less than the samples."""
    return 5e6 + 0.96 * np.interp(np.floor(np.floor(time_s / 0.075) * 0.75) / 10, time_s, true_j)


def test_rows_add_up_to_the_counter():
    cell = cell_energy(REPEATS, log_of(gpu_log(BURSTS, counter_j=stale_counter)))
    assert sum(joules(cell).values()) == approx(cell.total["energy_j"]) == approx(0.96 * 820, rel=0.005)


def test_a_cell_between_two_counter_updates_has_its_joules():
    log = log_of(gpu_log([(2.01, 2.07, 700)], counter_j=stale_counter))
    total = cell_energy([generation(2.01, 2.07, [(2.01, 2.07, 9, 0)])], log).total
    assert total["energy_low_j"] < 0.96 * 42 < total["energy_high_j"]
    assert total["energy_j"] == approx(0.96 * 42, rel=0.05)


@pytest.mark.parametrize(
    "counter", [lambda t, j: 0 * j, lambda t, j: 1000 * j, lambda t, j: j % 1500], ids=["stuck", "in mJ", "resets"]
)
def test_a_broken_counter_does_not_spoil_the_samples(counter):
    assert cell_energy(REPEATS, log_of(gpu_log(BURSTS, counter_j=counter))).total["energy_j"] == approx(820, rel=0.005)


def test_throttling_is_flagged_where_it_happened():
    cell = cell_energy(REPEATS, log_of(gpu_log(BURSTS, throttled=lambda t, _: (t > 4.1) & (t < 4.3))))
    flags = [energy["throttled"] for energy in (cell.total, cell.phases["prefill"], cell.phases["decode"])]
    assert flags == [True, True, False]


def test_throttling_that_is_reported_just_after_a_prefill_is_the_prefills():
    cell = cell_energy(REPEATS, log_of(gpu_log(BURSTS, throttled=lambda t, _: (t > 4.3) & (t < 4.58))))
    assert [cell.phases[phase]["throttled"] for phase in ("prefill", "decode")] == [True, False]


@pytest.mark.parametrize(("reason", "throttled"), [(0x04, False), (0x40, True)], ids=["power cap", "heat"])
def test_a_moment_at_the_power_cap_has_its_share_but_no_mark(reason, throttled):
    def flagged(time_s, _):
        return (time_s > 5) & (time_s < 5.2)

    log = gpu_log(BURSTS, throttled=flagged, throttle_reasons=lambda t, j: np.uint8(reason) * flagged(t, j))
    decode = cell_energy(REPEATS, log_of(log)).phases["decode"]
    assert (decode["throttled"], decode["throttled_share"]) == (throttled, approx(0.05, abs=0.01))


@pytest.mark.parametrize(
    ("reason", "free_mhz", "flagged_mhz", "throttled"),
    [(0x04, 1980, 1965, False), (0x04, 1980, 1755, True), (0x04, 345, 1755, True), (0x08, 1980, 1980, True)],
    ids=["the flag lingers", "the clock is down", "the usual clock is unknown", "hardware slowdown"],
)
def test_the_power_cap_counts_only_while_it_holds_the_clock_down(reason, free_mhz, flagged_mhz, throttled):
    log = gpu_log(
        BURSTS,
        throttled=lambda t, _: t > 1,
        throttle_reasons=lambda t, _: np.where(t > 1, reason, 0).astype(np.uint8),
        gpu_clock_mhz=lambda t, _: np.where(t > 1, flagged_mhz, free_mhz).astype(float),
    )
    total = cell_energy(REPEATS, log_of(log)).total
    assert total["throttled"] is bool(total["throttle_reasons"]) is throttled


def test_mixed_steps_are_split_by_what_tokens_cost_in_pure_steps():
    steps = [(2, 3, 400, 0), (3, 4, 300, 4), (4, 5, 0, 8)]  # 2 J per input token and 50 J per decode token
    cell = cell_energy([generation(2, 5, steps)], log_of(gpu_log([(2, 4, 800), (4, 5, 400)])))
    assert cell.mixed_split_j == approx((600, 200), rel=0.01)
    assert cell.total["j_per_input_token"] == approx(2, rel=0.01)


def test_without_pure_steps_the_split_goes_by_tokens():
    cell = cell_energy([generation(2, 4, [(2, 4, 30, 10)])], log_of(gpu_log([(2, 4, 500)])))
    assert cell.mixed_split_j == approx((750, 250), rel=0.01)


def test_a_repeat_in_a_gap_of_the_log_is_left_out():
    gpu = gpu_log(BURSTS)
    silent = (gpu.time_s > EPOCH_S + 4.2) & (gpu.time_s < EPOCH_S + 4.8)
    cell = cell_energy(REPEATS, log_of(replace(gpu, power_w=np.where(silent, np.nan, gpu.power_w))))
    assert (cell.repeats, codes(cell)) == ([0, 2, 3], ["power_gap_repeats"])
    assert cell.total["energy_j"] == approx(820, rel=0.005)


@pytest.mark.parametrize("until_s", [0.01, 0.03, 2.5])
def test_a_log_that_ends_early_gives_unknown(until_s):
    cell = cell_energy(REPEATS, log_of(gpu_log(BURSTS, until_s=until_s)))
    assert cell.total == cell.phases["prefill"] == unknown_energy()
    assert (cell.per_repeat_j, codes(cell)) == ([], ["power_gap"])


def test_a_generation_without_steps_has_only_a_total():
    cell = cell_energy([generation(2, 3.7, [])], log_of(gpu_log(BURSTS)))
    assert (cell.total["energy_j"], cell.phases) == (approx(820, rel=0.02), {})


def test_spread_between_repeats_widens_the_interval():
    uneven = [(s, s + 0.5, watts) for s, watts in zip(STARTS_S, (500, 900, 600, 800), strict=True)]
    cell = cell_energy([generation(a, b, [(a, b, 9, 0)]) for a, b, _ in uneven], log_of(gpu_log(uneven)))
    assert cell.total["energy_high_j"] - cell.total["energy_j"] == approx(3.18 * 91.3 / 2, rel=0.05)
    assert (cell.phases["prefill"]["resolved"], codes(cell)) == (False, ["energy_few_repeats"])
    assert "--target-interval" in cell.warnings[0]["message"]


def test_a_phase_far_shorter_than_a_sample_is_not_resolved():
    blips = [(s, s + 0.002, 800) for s in np.arange(2, 10, 0.213)]
    cell = cell_energy([generation(a, b, [(a, b, 9, 0)]) for a, b, _ in blips], log_of(gpu_log(blips)))
    prefill = cell.phases["prefill"]
    assert prefill["energy_low_j"] < 1.6 < prefill["energy_high_j"]
    assert (prefill["resolved"], codes(cell)) == (False, ["energy_short_phase"])


def test_an_averaged_source_resolves_only_long_phases():
    assert codes(cell_energy(REPEATS, log_of(gpu_log(BURSTS, source="average")))) == ["power_averaged"]
    log = log_of(gpu_log([(2, 12, 500)], source="average", period_s=0.1, until_s=15))
    assert cell_energy([generation(2, 12, [(2, 12, 0, 9)])], log).phases["decode"]["resolved"]


_TIMES_S = st.tuples(st.floats(0, 3), st.sampled_from([0, 1e-6, 0.003, 0.05, 2]))


@settings(max_examples=40)
@given(
    steps=st.lists(st.tuples(_TIMES_S, st.sampled_from([(9, 0), (0, 1), (9, 1)])), min_size=1, max_size=5),
    source=st.sampled_from(["buffered", "instant", "average"]),
    period_s=st.sampled_from([0.02, 0.1, 2]),
    highest_w=st.sampled_from([0, 700]),
    idle_w=st.sampled_from([None, 0, 90, 5000]),
)
@pytest.mark.filterwarnings("error")
def test_any_steps_on_any_log_add_up_and_lie_in_their_intervals(steps, source, period_s, highest_w, idle_w):
    def noise(time_s, _):
        return highest_w * np.random.default_rng(0).random(len(time_s))

    repeat = generation(3, 3.5, [(3 + at, 3 + at + length, *tokens) for (at, length), tokens in steps])
    cell = cell_energy([repeat], log_of(gpu_log(source=source, period_s=period_s, power_w=noise)), idle_w=idle_w)
    assert sum(filter(None, joules(cell).values())) == approx(cell.total["energy_j"])
    for energy in (cell.total, *cell.phases.values()):
        if energy["energy_j"] is not None:
            assert 0 <= energy["energy_low_j"] <= energy["energy_j"] + 1e-9 <= energy["energy_high_j"] + 2e-9 < np.inf


def test_a_phase_has_the_joules_of_the_waits_between_its_steps_as_it_has_their_time():
    steps, bursts, now_s = [], [], 2.0
    for step_s, pause_s, watts in [(0.005, 0.002, 500)] * 400 + [(0.007, 0.004, 350)] * 400:
        steps.append((now_s, now_s + step_s, 0, 8))
        bursts.append((now_s, now_s + step_s, watts))
        now_s += step_s + pause_s
    cell = cell_energy([generation(2, now_s, steps)], log_of(gpu_log(bursts)), idle_w=IDLE_W)
    decode = cell.phases["decode"]
    assert decode["energy_j"] == approx(400 * (0.005 * 500 + 0.007 * 350 + 0.006 * IDLE_W), rel=0.02)
    assert decode["energy_time_ms"] == approx(400 * 18 - 4, abs=0.01)
    assert codes(cell) == []
