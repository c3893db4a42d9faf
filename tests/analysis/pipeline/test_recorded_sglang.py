"""SGLang with decode graphs on an H200. nsys lost the second window's kernels outside graphs."""

import pytest

import harness
from harness.analysis.compare import compare
from tests.conftest import unpack_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return unpack_run("sglang-h200", tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def result(run):
    return harness.analyze(run)


def test_the_steps_hold_the_tokens_that_the_client_counted(result):
    for load in result.summary["loads"]:
        steps, cached = load["steps"], round(load["cached_share"] * load["prompt_tokens"])
        assert steps["prefill_tokens"] + cached == load["prompt_tokens"]
        assert steps["decode_tokens"] + load["completed"] == load["output_tokens"]


def test_every_kernel_of_a_window_has_an_operator(result):
    rows = [row for row in result.summary["phases"] if row["scenario"] == "concurrency 4" and not row["warmup"]]
    operators = {row["phase"]: {one["operator"] for one in row["operators"]} for row in rows}
    assert operators["other"] == {"scheduler"}
    for phase in "prefill", "decode":
        assert {"qkv_proj", "attention", "lm_head", "sampling"} <= operators[phase]
        assert "unknown" not in operators[phase]


def test_the_missed_slo_is_put_down_to_the_slots(result):
    *held, missed = result.summary["loads"]
    assert [load["meets_slo"] for load in held] == [True, True]
    assert (missed["misses"]["ttft"], missed["misses"]["cause"]) == (282, "waiting")
    first, second, *_ = result.summary["findings"]["advice"]
    assert (first["flag"], first["value"]) == ("--max-running-requests", 64)
    assert second["max_end_to_end_gain"] > -first["predicted"]["e2e_change"]  # a bound, and not of the SLO


def test_a_window_that_lost_kernels_is_not_compared(run):
    (pair,) = compare(run, run)["pairs"]
    assert {phase["kernel_time"]["scenario"] for phase in pair["phases"]} == {"concurrency 4"}


def test_its_loads_are_predicted_from_one_another(run):
    errors = harness.predict(run).summary["prediction"]["held_out_error"]
    assert max(errors["ttft"], errors["tpot"], errors["e2e"], errors["energy"]) < 0.07
