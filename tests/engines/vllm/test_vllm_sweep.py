"""`harness profile --engine vllm` on the real wheel. Starting vLLM is slow, so the tests share their runs."""

import json
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from harness.analysis.roofline.model import read_model
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.records import Key
from harness.analysis.schema.options import DiagnosisOptions
from tests.conftest import harness
from tests.engines.vllm.conftest import FORKED, ON_CPU, counts

# A step takes 64 tokens, and the cache has six usable blocks of 128.
TRACED = """
batch_sizes = [4]
repeats = 2
warmups = 0
trace = {decode_steps = 2}
scenarios = [
    {name = "chunked", prompt_tokens = 40, output_tokens = 20, batch_sizes = [1, 4]},
    {name = "prefill", prompt_tokens = 10, output_tokens = 1},
    {name = "text", prompt = "Hello", output_tokens = 3, batch_sizes = [2]},
    {name = "crowded", prompt_tokens = 120, output_tokens = 20},
]
[vllm]
max_model_len = 140
args = {max_num_batched_tokens = 64, block_size = 128, num_gpu_blocks_override = 7}
"""
FAULTY = """
repeats = 1
scenarios = [
    {name = "long", prompt_tokens = 300, output_tokens = 1},
    {name = "same", prompt = "Hello", prompt_tokens = 200, output_tokens = 2, batch_sizes = [3, 1]},
]
[vllm]
max_model_len = 256
prefix_caching = true
args = {block_size = 128, worker_cls = "small_worker.SmallWorker"}
"""
UNHELD = """
repeats = 2
scenarios = [{name = "free", prompt_tokens = 10, output_tokens = 30, batch_sizes = [48]}]
vllm = {max_model_len = 64, args = {block_size = 128, num_gpu_blocks_override = 64}}
"""


def profile(folder, text, python, *flags, **options):
    (folder / "cases.toml").write_text(text)
    run = RunFolder(folder / "run")
    done = harness(
        "profile", folder / "cases.toml", "--engine", "vllm", "-o", run.path, *flags, python=python, **options
    )
    manifest = run.read_manifest()
    return SimpleNamespace(path=run.path, manifest=manifest, generations=run.read(manifest), stderr=done.stderr)


@pytest.fixture(scope="module")
def run(tmp_path_factory, vllm_python, nsys):
    env = {**ON_CPU, "HARNESS_TRACE_STEPS": "1"}  # with the plugin on as well, a step must still get one range
    found = profile(tmp_path_factory.mktemp("vllm"), TRACED, vllm_python, "--nsys", env=env)
    found.summary = json.loads(harness("analyze", found.path, "--format", "json").stdout)
    return found


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, vllm_python):
    env = {**FORKED, "PYTHONPATH": str(Path(__file__).parent / "programs")}
    return profile(tmp_path_factory.mktemp("vllm"), FAULTY, vllm_python, env=env, status=1)


def tokens(generation):
    return [(step.prefill_tokens, step.decode_tokens) for step in generation.steps]


def test_a_chunked_batch_forms_the_same_exact_steps_in_every_repeat(run):
    for repeat in (1, 2):
        generation = run.generations[Key("chunked", 4, "timed", repeat)]
        assert tokens(generation) == [(64, 0), (63, 1), (33, 3), *[(0, 4)] * 17, (0, 3), (0, 1)]
        assert [step.phase for step in generation.steps[:4]] == ["prefill", "mixed", "mixed", "decode"]
        assert [(step.requests, step.context_tokens) for step in generation.steps[:3]] == [(2, 64), (4, 128), (4, 164)]
        assert {(r.prompt_tokens, r.output_tokens, r.cached_tokens) for r in generation.requests} == {(40, 20, 0)}


def test_steps_lie_in_order_within_their_generation(run):
    for generation in run.generations.values():
        edges = [edge for step in generation.steps for edge in (step.start_ns, step.end_ns)]
        times = [generation.repeat.start_ns, *edges, generation.repeat.end_ns]
        assert times == sorted(times)


def test_a_first_token_follows_the_step_that_ends_its_prefill(run):
    generation = run.generations[Key("chunked", 4, "timed", 2)]
    for request, step in zip(generation.requests, (0, 1, 1, 2), strict=True):
        assert (generation.steps[step].end_ns - generation.repeat.start_ns) / 1e6 < request.ttft_ms < request.e2e_ms


def test_vllms_own_metrics_are_those_of_one_generation(run):
    generation = run.generations[Key("chunked", 1, "timed", 2)]
    assert generation.repeat.engine_tpot_ms == pytest.approx(generation.requests[0].tpot_ms)
    assert 0 < generation.repeat.engine_ttft_ms <= generation.requests[0].ttft_ms + 0.01


def test_a_single_step_has_no_tpot_yet_holds_cache_blocks(run):
    generation = run.generations[Key("prefill", 4, "timed", 1)]
    assert (generation.requests[0].tpot_ms, generation.repeat.engine_tpot_ms) == (None, None)
    assert (generation.repeat.kv_peak_blocks, generation.repeat.preemptions) == (4, 0)


def test_the_trace_has_the_real_prefill_and_three_windows_of_the_full_batch(run):
    assert counts(run.summary, "chunked", 4) == {"prefill": (1, 64, 0), "mixed": (2, 96, 4), "decode": (6, 0, 24)}
    assert counts(run.summary, "chunked", 1) == {"prefill": (1, 40, 0), "decode": (6, 0, 6)}
    setup = [s for n in (1, 2, 3) for s in run.generations[Key("chunked", 4, "traced", n)].steps if s.setup]
    assert sum(steps for steps, _, _ in counts(run.summary, "chunked", 4, warmup=True).values()) == len(setup) > 0


def test_a_full_cache_is_reported_and_recomputed_tokens_are_prefill(run):
    generation = run.generations[Key("crowded", 4, "timed", 1)]
    assert generation.repeat.preemptions > 0
    assert generation.repeat.kv_peak_blocks == 6
    assert sum(prefill for prefill, _ in tokens(generation)) > 4 * 120
    assert sum(decode for _, decode in tokens(generation)) <= 4 * 19
    warned = [notice for notice in run.summary["warnings"] if notice["code"] in ("preempted", "token_count")]
    assert {notice["code"] for notice in warned} == {"preempted", "token_count"}
    assert all("crowded" in notice["message"] for notice in warned)


def test_a_repeated_text_is_prefilled_in_full_and_kept(run):
    generation = run.generations[Key("text", 2, "timed", 2)]
    assert tokens(generation)[0] == (10, 0)
    assert generation.requests[0].input_text == "Hello"
    assert generation.requests[0].output_text


def test_the_manifest_describes_the_model_and_the_cache(run):
    engine = run.manifest["engine"]
    assert (engine["device"], engine["model"]["name"], engine["model"]["random_weights"]) == (
        "cpu",
        "random:tiny",
        True,
    )
    assert engine["model"]["weight_bytes"] == 4 * engine["model"]["parameters"] == 4 * 557_696
    assert engine["model"]["config"]["hidden_size"] == 128
    counted = read_model(engine["model"], None, DiagnosisOptions())
    assert (counted.basis, counted.layout.parameters) == ("loaded", 557_696)
    assert [engine["cache"][key] for key in ("layers", "blocks", "block_tokens", "capacity_tokens")] == [2, 7, 128, 896]
    assert engine["options"]["max_num_batched_tokens"] == 64


def test_no_process_of_the_run_is_left(run):
    environments = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
    assert str(run.path) not in [environment.get("HARNESS_RUN_DIR") for environment in environments]


def test_a_long_prompt_and_a_lack_of_memory_each_cost_one_cell(faulty):
    assert [cell["timed"] for cell in faulty.manifest["cells"]] == ["failed", "out_of_memory", "done"]
    assert "needs 301 tokens a request, and max_model_len is 256" in faulty.stderr


def test_prefix_caching_shortens_a_prefill_when_asked_for(faulty):
    generation = faulty.generations[Key("same", 1, "timed", 1)]
    assert generation.requests[0].cached_tokens == 128
    assert tokens(generation) == [(72, 0), (0, 1)]
    assert generation.repeat.kv_peak_blocks == 2


def test_a_batch_that_is_not_held_has_exact_tokens_and_says_how_it_ran(tmp_path, vllm_python):
    run = profile(tmp_path, UNHELD, vllm_python, "--no-hold-batch", env=FORKED)
    assert run.manifest["settings"]["vllm"]["hold_batch"] is False
    for repeat in (1, 2):
        steps = tokens(run.generations[Key("free", 48, "timed", repeat)])
        assert tuple(map(sum, zip(*steps, strict=True))) == (48 * 10, 48 * 29)
    assert not {"partial_batch", "token_count"} & {notice["code"] for notice in run.manifest["warnings"]}
    assert "requests as they arrived" in (run.path / "report.html").read_text()


def test_a_held_batch_is_named_in_the_report(run):
    assert "Each batch was queued whole" in (run.path / "report.html").read_text()


def test_a_failed_start_gives_the_cause_from_the_engines_process(tmp_path, vllm_python):
    text = 'scenarios = [{name = "a", prompt_tokens = 1, output_tokens = 1}]\nvllm.args.kv_cache_memory_bytes = 500_000'
    stderr = profile(tmp_path, text, vllm_python, env=FORKED, status=1).stderr
    assert "KV cache" in stderr
    assert "Set vllm.max_model_len" in stderr
