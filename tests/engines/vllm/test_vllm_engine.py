"""Our engine in a program of its own, for what a run folder cannot show."""

from tests.engines.vllm.conftest import result_of


def test_a_generation_ends_before_vllm_logs_its_last_step(vllm_python):
    first_token_ns, end_ns, logged_ns = result_of(vllm_python, "logged_generation.py")
    assert first_token_ns < end_ns < logged_ns
