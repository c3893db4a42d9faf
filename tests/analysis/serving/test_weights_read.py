"""An expert model's step costs what its weights take to read, which grows with its tokens."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

import harness
from harness.analysis.evidence.inputs import find_inputs
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import read_evidence
from harness.analysis.pipeline import analyze_evidence
from harness.analysis.runfolder.steplog_reader import rows_of
from harness.analysis.schema.options import DiagnosisOptions
from harness.analysis.serving.weights_read import RecordedReads, possible_routings
from tests.conftest import unpack_run


def untraced(name, folder):
    run = unpack_run(name, folder)
    for trace in run.glob("trace.*"):
        trace.unlink()
    return run


@pytest.fixture(scope="module")
def moe_folder(tmp_path_factory):
    return untraced("vllm-moe", tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def moe(moe_folder):
    return analyze_evidence(read_evidence(find_inputs([moe_folder], Options())))


def test_each_load_of_an_expert_model_is_predicted_from_the_other(moe):
    """With a constant cost a step, they were missed by 43% and 11%."""
    light, heavy = moe.summary["loads"]
    assert abs(light["held_out_error"]) < 0.2 and abs(heavy["held_out_error"]) < 0.05
    assert moe.summary["cost_model"]["experts_in_use"] == 128


def test_the_stated_costs_give_each_loads_joules(moe):
    model = moe.summary["cost_model"]
    for load in moe.serving.loads:
        steps, read = load.row["steps"], 128 * (1 - (1 - 8 / 128) ** load.steps.replicas[0].joined.steps.positions)
        steps_j = model["j_per_step"]["value"] + model["j_per_expert"] * (read - model["experts_per_step"])
        tokens_j = sum(
            model[f"j_per_{kind}_token"]["value"] * steps[f"{kind}_tokens"] for kind in ("prefill", "decode")
        )
        assert load.row["idle_j"] + steps_j.sum() + tokens_j == approx(load.row["energy_j"], rel=0.05)


def test_a_router_that_picks_few_experts_is_not_charged_for_all(tmp_path):
    """The GPU's counters show that this one, with random weights, keeps to a few of its 64."""
    summary = harness.analyze(untraced("vllm-mla", tmp_path)).summary
    assert summary["cost_model"]["experts_in_use"] <= 16
    assert abs(summary["loads"][0]["held_out_error"]) < 0.05


def test_a_dense_model_has_no_experts(tmp_path):
    model = harness.analyze(untraced("vllm-load-h100", tmp_path)).summary["cost_model"]
    assert (model["experts_in_use"], model["experts_per_step"], model["j_per_expert"]) == (None, None, None)


def test_requests_bear_the_experts_read_and_none_more_than_it_would_alone(moe):
    routing, served = possible_routings(moe.summary["run"], DiagnosisOptions())[0], moe.serving.loads[1].steps
    joined = served.replicas[0].joined
    edges_s, spans = np.array([-1, joined.end_s[-1]]), joined.spans
    reads = RecordedReads(served, edges_s)
    borne = reads.by_request(routing)
    assert borne.sum() == approx(reads.by_bin(routing).sum())
    each_step = routing.experts_read(spans.prefill_tokens + spans.decode_tokens)
    alone = np.bincount(spans.request, each_step * (spans.end_step - spans.first_step), len(borne))
    assert (borne <= alone * (1 + 1e-9)).all() and borne.sum() < 0.8 * alone.sum()


def test_a_prompt_bears_as_many_of_its_steps_experts_as_sixteen_decodes(moe):
    routing, served = possible_routings(moe.summary["run"], DiagnosisOptions())[0], moe.serving.loads[1].steps
    joined = served.replicas[0].joined
    step = np.flatnonzero((joined.steps.prefill_tokens > 300) & (joined.steps.decode_tokens > 5))[0]
    spans = rows_of(joined.spans, np.flatnonzero((joined.spans.first_step <= step) & (step < joined.spans.end_step)))
    spans.first_step[:], spans.end_step[:] = step, step + 1
    one_step = replace(served.replicas[0], joined=replace(joined, spans=spans))
    borne = RecordedReads(replace(served, replicas=[one_step]), np.zeros(1)).by_request(routing)[spans.request]
    assert borne.sum() == approx(128, rel=0.001)
    assert borne[spans.prefill_tokens.argmax()] == approx(16 * borne[spans.decode_tokens.argmax()], rel=0.001)


@pytest.mark.parametrize("hooked", [True, False])
def test_requests_joules_add_up_to_the_meter(moe_folder, tmp_path, hooked):
    run = shutil.copytree(moe_folder, tmp_path / "run", ignore=None if hooked else shutil.ignore_patterns("server_*"))
    result = harness.analyze(run)
    model = result.summary["cost_model"]
    assert model["basis"] == ("steps" if hooked else "client") and model["experts_in_use"] >= 64
    for load, (_, own) in zip(result.summary["loads"], result.load_requests.groupby("load"), strict=True):
        assert own["energy_j"].sum() + load["idle_j"] + load["others_j"] == approx(load["energy_j"])
        assert (own["energy_j"] > 0).all()
