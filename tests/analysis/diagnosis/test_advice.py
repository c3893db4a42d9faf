"""Advice and idle causes on recorded runs, whose settings are then changed."""

import copy

import pytest

from harness.analysis.cells.idle import untraced_causes
from harness.analysis.diagnosis import DiagnosisOptions
from harness.analysis.diagnosis.advice.words import as_typed
from harness.analysis.diagnosis.headlines.of_phase import window_verdicts
from harness.analysis.diagnosis.run import diagnose
from harness.analysis.pipeline import summarize
from harness.config.profilefile import Overrides, load_profile
from tests.conftest import RECORDED, RUNS


@pytest.fixture(scope="module")
def recorded():
    return summarize([RUNS / "quick-h100"])


@pytest.fixture
def advice_for(recorded):
    """The advice by code, had the recorded transformers run been this engine's, with these settings."""

    def advise(engine="hf", hf=(), cell=(), **options):
        summary = copy.deepcopy(recorded)
        summary["run"]["engine"] |= {"name": engine, "options": options}
        summary["run"]["settings"]["hf"].update(hf)
        summary["cells"][-1].update(cell)
        findings = diagnose(summary, DiagnosisOptions()).summary["findings"]
        return {each["code"]: each for each in findings["advice"]}

    return advise


def test_the_findings_say_what_the_host_is_doing_and_what_to_set(recorded):
    line = recorded["findings"]["headlines"][0]
    assert "a decode step takes 26.1 ms. The GPU waits 22.5 ms for the CPU, which is launching kernels one" in line
    assert "--set hf.compile=true" in line
    assert "Of the GPU's own 3.57 ms" in line


def test_a_cells_causes_add_up_to_its_untraced_idle_time(recorded):
    for phase in (phase for cell in recorded["cells"] for phase in cell["phases"] if phase["steps"]):
        idle_ns = sum(row["idle_ns"] for row in phase["idle_causes"])
        assert idle_ns == pytest.approx(phase["time_ms"] * 1e6 - phase["busy_ns"])


@pytest.mark.parametrize(
    ("idle_ns", "expected"),
    [
        (90, {"prepare": 60, "between_steps": 20, "graph_launch": 10}),
        (40, {"prepare": 30, "between_steps": 10}),
        (150, {"prepare": 60, "graph_launch": 40, "unknown": 30, "between_steps": 20}),
        (0, {}),
    ],
)
def test_what_tracing_added_comes_off_graph_launches_first(idle_ns, expected):
    traced = [{"cause": c, "idle_ns": ns} for c, ns in (("prepare", 30), ("graph_launch", 20), ("between_steps", 10))]
    assert {row["cause"]: row["idle_ns"] for row in untraced_causes(traced, 2, idle_ns)} == expected


def test_every_setting_is_one_that_a_profile_takes(advice_for):
    for advice in (*advice_for().values(), *advice_for("vllm", enforce_eager=True, async_scheduling=False).values()):
        flag, value = as_typed(advice, in_profile=True).split()
        assignment = value if flag == "--set" else f"{advice['key']}=[{value}]"
        setting = load_profile("quick", Overrides(assignments=[assignment])).model_dump()
        for part in advice["key"].split("."):
            setting = setting[part]
        assert setting == advice["value"]


def test_what_is_on_is_not_advised(advice_for):
    assert list(advice_for()) == ["compile", "cudnn_attention", "engine", "batch"]
    assert list(advice_for(hf={"compile": True})) == ["compile_mode", "engine", "batch"]
    assert list(advice_for(hf={"compile": True, "compile_mode": "max-autotune", "quantize": "nf4"})) == ["batch"]
    eager = advice_for("vllm", enforce_eager=True, async_scheduling=True)
    assert list(eager) == ["eager", "batch", "quantization"]
    assert (eager["eager"]["flag"], eager["eager"]["value"]) == ("--enforce-eager", False)
    assert [each["alters_outputs"] for each in eager.values()] == [False, False, True]


def test_the_limit_that_held_the_batch_is_the_one_advised(advice_for):
    options = {"max_num_seqs": 2, "gpu_memory_utilization": 0.9}
    slots = advice_for("vllm", **options)
    assert (slots["slots"]["value"], slots["slots"]["max_gain"]) == (8, 3)
    assert not {"kv_cache", "batch"} & slots.keys()
    full = advice_for("vllm", cell={"preemptions": 3}, **options | {"max_num_seqs": 256})
    assert full["kv_cache"]["flag"] == "--gpu-memory-utilization"
    assert not {"slots", "batch"} & full.keys()


def test_a_bare_trace_gets_its_engines_flag():
    summary = summarize([RECORDED / "vllm_serve_torch.json.xz"])
    (advice,) = summary["findings"]["advice"]
    assert as_typed(advice, in_profile=False) == "--max-cudagraph-capture-size 2048"
    assert "graph launches, which tracing slows" in summary["findings"]["headlines"][0]
    for row in summary["phases"]:
        row["scenario"] = "rate 40"
    verdicts = diagnose(summary, DiagnosisOptions()).verdicts
    for suspects, first in (("prefill", "mixed"), "Prefill"), ((), "Decode"):
        assert f"{first} waits for the CPU" in window_verdicts(summary, verdicts, "rate 40", suspects, act=False)[0]


def test_llama_cpps_kernels_do_not_make_a_trace_ollamas(trace):
    summary = summarize([trace("qwen2_eager")])
    summary["phases"][0]["top_kernels"][0]["name"] = "void mul_mat_vec_q<(ggml_type)8>"
    diagnosed = diagnose(summary, DiagnosisOptions()).summary
    decode = next(row for row in diagnosed["phases"] if row["phase"] == "decode" and row["bound"] == "host")
    assert "ollama" not in diagnosed["findings"]["headlines"][0].lower()
    assert (
        "--parallel" in decode["diagnosis"]["next_step"] and "OLLAMA_NUM_PARALLEL" in decode["diagnosis"]["next_step"]
    )
