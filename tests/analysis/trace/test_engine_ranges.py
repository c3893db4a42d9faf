"""The ranges that engines and people really write, from the trace to the headline."""

import shlex
from pathlib import Path

import pytest

from harness.analysis.evidence.options import Options
from harness.analysis.pipeline import summarize
from harness.analysis.schema.options import DiagnosisOptions
from tests.analysis.trace.synthetic import Synthetic, analyze, by_phase, codes

FAULTS = Path(__file__).parents[2] / "data/faults"
MS = 10**6


@pytest.fixture
def run(tmp_path):
    return lambda trace, **options: analyze(trace.write(tmp_path / "t.sqlite"), **options)


def in_a_row(*names):
    """Each range launches a kernel, and another follows it."""
    trace = Synthetic()
    for index, name in enumerate(names):
        trace.range(name, 10 * index, 10 * index + 5).kernel(10 * index + 1).kernel(10 * index + 7)
    return trace


@pytest.mark.parametrize(
    ("name", "decode", "warnings"),
    [
        ("sglang_speculative", (18 * MS, 6), []),
        ("decode_loop", (12 * MS, 0), ["uncounted_steps"]),
        *[(name, (12 * MS, 4), []) for name in ("decode_iter", "prefill_batch", "prefill_lengths", "decode_batch")],
    ],
)
def test_both_phases_are_read(name, decode, warnings):
    summary = summarize([FAULTS / f"{name}.sqlite"])
    rows = {row["phase"]: (row["kernel_ns"], row["steps"]) for row in summary["phases"]}
    assert rows == {"prefill": (4 * MS, 1), "decode": decode}
    assert [notice["code"] for notice in summary["warnings"]] == warnings
    assert "decode takes" in summary["findings"]["headlines"][0]


def test_context_lengths_reach_the_roofline():
    options = Options(diagnosis=DiagnosisOptions(model=str(FAULTS / "qwen3_8b")))
    (row,) = summarize([FAULTS / "vllm_detailed.sqlite"], options)["phases"]
    assert (row["context_tokens"], row["step_batch_size"], row["diagnosis"]["bound"]) == (64_000, 32, "memory")
    assert row["diagnosis"]["roofline"]["bytes_per_step"] == pytest.approx(24.6e9, rel=0.01)
    assert row["diagnosis"]["roofline"]["bandwidth_share"] == pytest.approx(0.82, abs=0.01)


def test_pipeline_stages_count_once():
    found = analyze(FAULTS / "pipeline_two_stages.sqlite")
    assert by_phase(found, "steps", "decode_tokens", "kernel_ns") == {"decode": (6, 24, 24 * MS)}


@pytest.mark.parametrize("name", ["step[DECODE bs=2]", "[Executor] _forward_step 1: 0 ctx reqs, 2 gen reqs"])
def test_sampling_after_the_range_is_the_steps(run, name):
    assert run(in_a_row(name, name)).steps.kernels.tolist() == [2, 2]


def test_drafts_are_part_of_the_step_that_verifies_them(run):
    extend, verify, draft = "step[EXTEND bs=1 toks=9]", "step[VERIFY bs=1 g_sq=4]", "step[DRAFT bs=1]"
    found = run(in_a_row(extend, draft, extend, "step[DRAFT_LOOP bs=1]", verify, draft, draft, verify, draft))
    assert by_phase(found, "steps", "decode_positions", "drafted_tokens") == {"prefill": (2, 0, 0), "decode": (2, 8, 6)}
    assert found.steps.kernels.tolist() == [4, 2, 4, 8]


@pytest.mark.parametrize("part", ["decoder_layer", "tokenizer.decode", "prefill_attention", "forward_decode"])
@pytest.mark.parametrize("step", ["decode_step_1", "DECODE_ITER_1", "step[DECODE bs=1]"])
def test_parts_of_a_step_and_loops_around_steps_are_no_steps(run, step, part):
    trace = Synthetic().range("decode_loop", 0, 99)
    for start in 10, 50:
        trace.range(step, start, start + 30).range(part, start + 1, start + 9).range(part, start + 11, start + 19)
        trace.kernel(start + 2).kernel(start + 12)
    found = run(trace)
    assert (by_phase(found, "steps", "kernels"), codes(found)) == ({"decode": (2, 4)}, [])


def test_a_tokenizers_decode_is_no_step(run):
    alone = analyze(FAULTS / "tokenizer_decode.sqlite")
    assert ([row["phase"] for row in alone.phases], codes(alone)) == (["other"], ["no_phases"])
    trace = Synthetic().range("prefill", 0, 40).range("decode", 50, 90).kernel(1).kernel(51)
    for start in 20, 60, 70, 92, 94:
        trace.range("decode", start, start + 1)
    found = run(trace.range("decode", 0, 99, pid=2))
    assert (by_phase(found, "steps", "kernels"), codes(found)) == ({"prefill": (1, 1), "decode": (1, 1)}, [])


def test_a_plain_decode_keeps_another_threads_kernels_and_its_lost_steps(run):
    assert by_phase(run(Synthetic().range("decode", 0, 9).kernel(1, pid=2)), "steps") == {"decode": 1}
    trace = Synthetic().range("decode", 0, 9).range("decode", 10, 19).range("decode", 20, 29).kernel(1)
    assert codes(run(trace)) == ["steps_without_kernels"]


def test_much_time_without_a_phase_is_in_the_headline_with_its_remedy(tmp_path):
    trace = Synthetic().range("main", 0, 999).range("prefill", 0, 9).kernel(1)
    for index in range(1, 20):
        trace.range(f"next_word_{index}", 10 * index, 10 * index + 9).kernel(10 * index)
    path = trace.write(tmp_path / "t.sqlite")
    headline = summarize([path])["findings"]["headlines"][0]
    assert "95% of the kernel time (190 ns) has no phase, and lies in 'next_word_" in headline
    named = analyze(path, phases=shlex.split(headline.partition("--phase")[2].removesuffix(".")))
    assert (by_phase(named, "steps"), codes(named)) == ({"prefill": 1, "decode": 19}, [])
