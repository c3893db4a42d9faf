"""The intervals and --fail-over on simulated noise."""

import copy
import random

import pytest
from scipy import stats

from harness.analysis.base.stats import over_repeats
from harness.analysis.compare import compare
from harness.analysis.compare.change import of_change, of_difference
from harness.analysis.compare.samples import of_mean, of_repeats
from harness.analysis.compare.wording import shown_detectable, shown_interval
from tests.conftest import RECORDED


def test_an_interval_is_welchs():
    a, b = [10.0, 10.4, 9.7, 10.2], [11.0, 12.1, 10.6, 11.4, 11.9]
    ours = of_difference(stats.tmean(b) - stats.tmean(a), [of_mean(stats.tstd(x), len(x)) for x in (a, b)])
    theirs = stats.ttest_ind(b, a, equal_var=False)
    assert (ours.low, ours.high, ours.p_value) == pytest.approx((*theirs.confidence_interval(), theirs.pvalue))


def test_an_interval_holds_the_true_change_19_times_in_20():
    draw, hits = random.Random(0), 0
    for _ in range(1000):
        a, b = ([draw.gauss(mean, sd) for _ in range(5)] for mean, sd in ((10, 0.2), (12, 0.6)))
        interval = of_change(sum(a) / 5, sum(b) / 5, [of_repeats(a), of_repeats(b)])
        hits += interval.low < 0.2 < interval.high
    assert 930 <= hits <= 970


def sweep(summary, seed, *, jitter, drift, slow=1.0):
    """27 cells with no trace. Each has its own drift, and the first one's TPOT is `slow` times as long."""
    draw, cells = random.Random(seed), []
    for size in range(1, 28):
        cell = summary["cells"][1] | {"batch_size": size, "phases": []}
        for name in ("ttft_ms", "tpot_ms", "repeat_j_per_output_token"):
            level = draw.gauss(1, drift) * (slow if (size, name) == (1, "tpot_ms") else 1)
            cell[name] = over_repeats(level * draw.gauss(1, jitter) for _ in range(5))
        cells.append(cell | {"j_per_output_token": cell["repeat_j_per_output_token"]["mean"]})
    return summary | {"cells": cells, "phases": []}


def trips(summary, saved, slow=1.0, **noise):
    count = 0
    for seed in range(0, 40, 2):
        a, b = sweep(summary, seed, **noise), sweep(summary, seed + 1, slow=slow, **noise)
        count += compare(saved(a), saved(b), fail_over_pct=5)["gate"]["status"] == "tripped"
    return count


@pytest.mark.parametrize(("jitter", "drift"), [(0.002, 0.015), (0.03, 0.015), (0.15, 0)])
def test_a_sweep_passes_against_the_same_set_up(summary, saved, jitter, drift):
    assert trips(summary, saved, jitter=jitter, drift=drift) <= 1


@pytest.mark.parametrize(("slow", "jitter"), [(1.1, 0.002), (1.2, 0.02)])
def test_one_slower_figure_in_a_sweep_trips_the_check(summary, saved, slow, jitter):
    assert trips(summary, saved, slow, jitter=jitter, drift=0) == 20


def test_a_noisy_machine_can_allow_more_drift(summary, saved):
    a, b = (saved(sweep(summary, 0, jitter=0.002, drift=0, slow=slow)) for slow in (1, 1.12))
    assert compare(a, b, fail_over_pct=5, drift_pct=10)["gate"]["exit_status"] == 0


@pytest.mark.parametrize(
    ("half_width", "resolved", "status"),
    [(0.01, True, "tripped"), (0.14, True, "undecided"), (0.01, False, "undecided")],
)
def test_energy_respects_the_sensor(summary, saved, half_width, resolved, status):
    cell = summary["cells"][1]
    cell |= {"energy_low_j": cell["energy_j"] * (1 - half_width), "energy_high_j": cell["energy_j"] * (1 + half_width)}
    other = copy.deepcopy(summary)
    other["cells"][1] |= {"j_per_output_token": 1.2 * cell["j_per_output_token"], "resolved": resolved}
    assert compare(saved(summary), saved(other), fail_over_pct=5)["gate"]["status"] == status


def test_smaller_steps_are_no_regression(summary, saved):
    other = copy.deepcopy(summary)
    for row in other["phases"]:
        row["decode_tokens"] = row["decode_tokens"] and row["decode_tokens"] // 2
    comparison = compare(saved(summary), saved(other), fail_over_pct=5)
    assert comparison["gate"]["status"] == "passed"
    assert "smaller steps" in [phase["kernel_time"]["note"] for phase in comparison["pairs"][0]["phases"]]


def test_two_prefills_of_unlike_sizes_are_no_measure_of_noise():
    (pair,) = compare(RECORDED / "vllm_serve_torch.json.xz", RECORDED / "vllm_0_26.sqlite.xz")["pairs"]
    assert [phase["kernel_time"]["high"] < 0.25 for phase in pair["phases"]] == [True] * 3


def test_a_vast_interval_is_put_in_words(summary, saved):
    a, b = (summary | {"cells": [summary["cells"][1] | {"tpot_ms": over_repeats(ms)}]} for ms in ([1, 9], [5, 6]))
    changes = compare(saved(a), saved(b))["pairs"][0]["changes"]
    (tpot,) = (change for change in changes if change["metric"] == "tpot_ms")
    assert (shown_interval(tpot).text, shown_detectable(tpot).text) == ("too wide to tell", "over 1,000%")
