"""Each stage of a diagnosis runs once, changes nothing before it, and the words come last."""

import copy

import pytest

from harness.analysis.diagnosis import DiagnosisOptions, context
from harness.analysis.diagnosis.run import diagnose
from harness.analysis.evidence.inputs import find_inputs
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import read_evidence
from harness.analysis.pipeline import analyze_evidence, summarize
from harness.analysis.selection import Selection, narrowed
from tests.conftest import RECORDED


@pytest.mark.parametrize(("peak_gb_per_s", "stands"), [(None, True), (1000, False)])
def test_a_headline_quotes_a_gain_only_if_it_stands(peak_gb_per_s, stands):
    options = Options(diagnosis=DiagnosisOptions(model="qwen2-1.5b", peak_gb_per_s=peak_gb_per_s))
    summary = summarize([RECORDED / "vllm_serve_torch.json.xz"], options)
    [decode] = [row for row in summary["phases"] if row["phase"] == "decode"]
    [headline] = [line for line in summary["findings"]["headlines"] if line.startswith("Decode")]
    assert (decode["operators"][0]["step_headroom_ns"] is not None) == stands
    assert ("would save at most" in headline) == stands


def test_the_model_is_read_once_even_for_a_part_of_the_run(pristine, monkeypatch):
    reads, read_model = [], context.read_model
    monkeypatch.setattr(context, "read_model", lambda *given: reads.append(given) or read_model(*given))
    result = analyze_evidence(read_evidence(find_inputs([pristine], Options())))
    few = narrowed(result.summary, result.verdicts, Selection(batch_sizes=[8]))
    assert few["findings"]["headlines"] != result.summary["findings"]["headlines"]
    assert len(reads) == 1


def test_the_figures_stay_as_they_were_given(pristine):
    evidence = read_evidence(find_inputs([pristine], Options()))
    summary = analyze_evidence(evidence).summary
    before = copy.deepcopy(summary)
    assert diagnose(summary, DiagnosisOptions(peak_gb_per_s=100), evidence.attribution).summary != before
    assert summary == before == analyze_evidence(evidence).summary


def test_a_mixed_step_has_the_same_work_timed_and_traced(pristine):
    evidence = read_evidence(find_inputs([pristine], Options()))
    summary = analyze_evidence(evidence).summary

    def mixed(of):
        [timed] = [row for row in of["cells"][-1]["phases"] if row["phase"] == "mixed"]
        [traced] = [row for row in of["phases"] if row["phase"] == "mixed" and not row["warmup"]]
        return timed, traced

    timed, traced = mixed(summary)
    assert timed["decode_tokens"] == traced["decode_tokens"] > 0
    traced |= {key: timed[key] for key in ("context_tokens", "step_batch_size")}  # our ranges do not hold these
    with_cell = diagnose(summary, DiagnosisOptions()).summary
    alone = diagnose(summary | {"cells": []}, DiagnosisOptions()).summary
    [traced] = [row for row in alone["phases"] if row["phase"] == "mixed" and not row["warmup"]]
    for name in ("flops_per_step", "bytes_per_step"):
        assert mixed(with_cell)[0]["diagnosis"]["roofline"][name] == traced["diagnosis"]["roofline"][name]
