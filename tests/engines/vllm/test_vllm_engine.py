"""Our engine in a program of its own, for what a run folder cannot show."""

import pytest

from tests.engines.vllm.conftest import result_of


def test_a_generation_ends_before_vllm_logs_its_last_step(vllm_python):
    first_token_ns, end_ns, logged_ns = result_of(vllm_python, "logged_generation.py")
    assert first_token_ns < end_ns < logged_ns


def test_a_scheduler_beside_the_worker_makes_gauges_only_when_needed_and_no_metric_loses_by_it(vllm_python):
    plain, caching = result_of(vllm_python, "step_statistics.py", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    assert plain["with_gauges"] == plain["ends_a_request"] and not all(plain["with_gauges"])
    assert all(caching["with_gauges"])
    for result in (plain, caching):
        assert (result["tokens"], result["preemptions"]) == (12, 1)
        assert result["engine_tpot_ms"] == pytest.approx(sum(result["tpot_ms"]) / 2)
