"""Advice for SGLang from a step that waits for its launches: in a bare trace, a traced command and a profile."""

import copy
from dataclasses import replace

import pytest

from harness.analysis.diagnosis import DiagnosisOptions
from harness.analysis.diagnosis.advice.engines import levers_of
from harness.analysis.diagnosis.advice.merge.own_form import in_own_form
from harness.analysis.diagnosis.advice.words import as_typed
from harness.analysis.diagnosis.context import read_context
from harness.analysis.diagnosis.run import diagnose
from harness.analysis.pipeline import summarize
from harness.config.profilefile import Overrides
from harness.tune.subjects import BatchSubject
from tests.analysis.trace.synthetic import Synthetic
from tests.conftest import RUNS
from tests.loads import SGLANG_OPTIONS
from tests.tune.conftest import server


@pytest.fixture(scope="module")
def recorded():
    return summarize([RUNS / "quick-h100"])


@pytest.mark.parametrize(
    ("requests", "typed"), [(4, "--cuda-graph-backend-decode full"), (300, "--cuda-graph-max-bs-decode 512")]
)
def test_a_bare_trace_gets_flags_that_todays_releases_have(tmp_path, requests, typed):
    trace = Synthetic()
    for at in range(0, 10**8, 10**7):
        trace.range(f"step[DECODE bs={requests}]", at, at + 10**7 - 1000)
        for start in range(at + 1000, at + 10**7 - 10**5, 10**5):
            trace.work(trace.call(start, "cudaLaunchKernel_v7000"), start + 10_000, start + 15_000)
    (advice,) = summarize([trace.write(tmp_path / "t.sqlite")])["findings"]["advice"]
    assert as_typed(advice, in_profile=False) == typed


def test_a_profile_gets_sglangs_arguments_and_tuning_takes_them(recorded):
    summary = copy.deepcopy(recorded)
    own = {"disable_decode_cuda_graph": True, "disable_overlap_schedule": True}
    options = SGLANG_OPTIONS | own | {"cuda_graph_backend_decode": "disabled", "max_running_requests": 2}
    summary["run"]["settings"] |= {"engine": "sglang", "sglang": {"args": own}}
    summary["run"]["engine"] |= {"name": "sglang", "options": options}
    found = {each["code"]: each for each in diagnose(summary, DiagnosisOptions()).summary["findings"]["advice"]}

    largest = max(cell["batch_size"] for cell in summary["cells"])
    expected = {
        "eager": ("disable_decode_cuda_graph", False),
        "async_scheduling": ("disable_overlap_schedule", False),
        "slots": ("max_running_requests", largest),
        "quantization": ("quantization", "fp8"),
    }
    assert found.keys() == expected.keys()
    subject = BatchSubject("quick", Overrides({"engine": "sglang"}))
    for code, (name, value) in expected.items():
        assert as_typed(found[code], in_profile=True) == f"--set sglang.args.{name}={str(value).lower()}"
        assert subject.work(subject.change_for(found[code])).sglang.args == {name: value}
    assert subject.gpus({"sglang.tp_size": "2", "sglang.args.pp_size": "2"}) == 4


def advised(recorded, lever, command, file_words=None, version="0.5.16"):
    context = replace(
        read_context(recorded, DiagnosisOptions(), None, None),
        **{"engine": "sglang", "engine_version": version, "profile": None, "engine_options": {}},
        **{"command": command, "config_words": file_words},
    )
    return in_own_form(lever(levers_of(context)).advised("Why.", ["tpot"], 0.5), context)


@pytest.mark.parametrize(
    ("version", "flag"), [("0.5.12.post1", "--cuda-graph-max-bs"), ("1.0.1", "--cuda-graph-max-bs-decode")]
)
def test_the_flag_is_that_of_the_release_that_ran(recorded, version, flag):
    advice = advised(recorded, lambda levers: levers.larger_graphs(64, with_prompt=False), [], version=version)
    assert advice["arguments"] == [flag, "64"]


def test_a_switch_in_the_config_file_is_left_to_the_user(recorded, tmp_path):
    (file := tmp_path / "own.yaml").write_text("disable-overlap-schedule: true\n")
    command = ("sglang", "serve", "model", "--config", str(file), "--port", "{port}")
    advice = advised(recorded, lambda levers: levers.overlap(), command, ["--disable-overlap-schedule"])
    assert as_typed(advice, in_profile=False) == f"without --disable-overlap-schedule in {file}"
    subject = server(command=command)
    assert (subject.change_for(advice), subject.unreadable_source(advice)) == (None, str(file))


@pytest.mark.parametrize(
    ("own", "gpus"), [("--tp 2 --dp=2", 4), ("--tensor-parallel 4 --dp-size 4 --enable-dp-attention", 4)]
)
def test_tuning_counts_the_gpus_of_a_command(own, gpus):
    assert server(command=("sh", "-c", f"sglang serve model {own} --port {{port}}")).gpus({}) == gpus
