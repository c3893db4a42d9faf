"""A vLLM run and an SGLang run of one traffic. The second is a recording of vLLM, with its mixed steps renamed."""

import copy
import json

import pytest

import harness
from harness.analysis.compare import compare
from tests.conftest import unpack_run
from tests.loads import SGLANG_OPTIONS


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    vllm = harness.analyze(unpack_run("vllm-load-h100", folder)).summary
    sglang = copy.deepcopy(vllm)
    sglang["run"]["engine"] |= {"name": "sglang", "options": SGLANG_OPTIONS, "versions": {"sglang": "0.5.16"}}
    sglang["run"]["load"]["settings"]["command"] = ["sglang", "serve", "model", "--max-running-requests", "128"]
    sglang["phases"] = [row for row in sglang["phases"] if row["phase"] != "prefill"]
    for row in sglang["phases"]:
        if row["phase"] == "mixed":
            row |= {"phase": "prefill", "decode_tokens": 0, "decode_positions": 0}
    for name, summary in (("vllm", vllm), ("sglang", sglang)):
        (folder / f"{name}.json").write_text(json.dumps(summary))
    return folder / "vllm.json", folder / "sglang.json"


@pytest.mark.parametrize("order", [1, -1])
def test_mixed_steps_are_set_against_prefill_steps_by_operator(saved, order):
    comparison = compare(*saved[::order], fail_over_pct=10)
    (pair,) = comparison["pairs"]
    prompts = [phase for phase in pair["phases"] if phase["kernel_time"]["phase"] == "mixed"]
    assert prompts
    for phase in prompts:
        whole = phase["kernel_time"]
        assert (whole["per"], whole["judged"]) == ("token", False)
        assert order * whole["change"] > 0  # the same kernels, for fewer tokens
        assert sum(one["delta_ns"] for one in phase["operators"]) == pytest.approx(whole["b"] - whole["a"])
    assert (comparison["gate"]["failures"], pair["unjudged"]) == ([], [])


def test_a_difference_within_its_noise_is_not_given_as_a_cause(saved):
    (pair,) = compare(*saved)["pairs"]
    (line,) = [line for line in pair["headlines"] if "kernel time" in line and "`" in line]
    assert "is within noise" in line


def test_the_setup_has_their_limits_in_common_words_and_none_of_their_flags(saved):
    (pair,) = compare(*saved)["pairs"]
    setup = {one["key"]: (one["a"], one["b"]) for one in pair["setup"]}
    assert next(iter(setup.items())) == ("engine", ("vllm", "sglang"))
    assert setup["limits.mixes_phases"] == (True, False)
    assert setup["limits.decode_graphs"][1].endswith(" requests")
    assert [key for key in setup if not key.startswith("limits.")] == ["engine"]
