"""The table of a load run's cost model."""

import pytest

import harness
from harness.analysis.report.sections.loads import cost_model
from tests.conftest import unpack_run


@pytest.mark.parametrize(("name", "has_experts"), [("vllm-moe", True), ("vllm-plain-h200", False)])
def test_a_steps_cost_comes_with_the_experts_that_it_holds_for(tmp_path, name, has_experts):
    table = cost_model(harness.analyze(unpack_run(name, tmp_path)).summary)
    assert table
    assert ("Its mean experts" in repr(table)) == has_experts
