"""The studies' arithmetic, on simulated runs whose truth is known."""

import csv
import io
from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness.analysis.pipeline import summarize
from harness.analysis.report.formats import markdown
from harness.analysis.report.sections import studies
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.studies.run import study_files
from harness.capture.sweep_energy import write_io_log
from tests.runs import edit_manifest, write_run

PER_TOKEN = 28 * 2 * 2 * 128 * 2  # Qwen2-1.5B: layers, keys and values, heads, head size, bytes
TEXT = {"prompt": "Once", "inspect": True}


def simulate(path, plans, change=None, **arguments):
    """`plans` gives each scenario's keys by name, and `change(name, generation)` rewrites its measurements."""
    scenarios = [(name, plan.get("prompt_tokens", 100), plan.get("output_tokens", 31)) for name, plan in plans.items()]
    write_run(path, scenarios=scenarios, **{"batch_sizes": [1], "repeats": 3} | arguments)
    edit_manifest(path, lambda manifest: [s.update(plans[s["name"]]) for s in manifest["settings"]["scenarios"]])
    folder = RunFolder(path)
    if change:
        folder.rewrite({key: change(key.scenario, g) for key, g in folder.read(folder.read_manifest()).items()})
    return path


def inspected(differ_from=None, fixed_bytes=0, text="Once"):
    """Steps take 2 ms with the cache, and 0.1 ms per token of length without."""

    def change(name, generation):
        steps, now_ns = [], generation.repeat.start_ns
        for number, step in enumerate(generation.steps):
            time_ns = 2_000_000 if name == "on" and number else 100_000 * step.context_tokens
            other = name == "off" and differ_from is not None and number >= differ_from
            size = fixed_bytes + PER_TOKEN * step.context_tokens if name == "on" else None
            token = "b" if other else "=1+1"
            steps.append(replace(step, start_ns=now_ns, end_ns=now_ns + time_ns, token=token, cache_bytes=size))
            now_ns += time_ns
        requests = [replace(r, input_text=text, output_digest=steps[-1].token) for r in generation.requests]
        return replace(generation, steps=tuple(steps), requests=tuple(requests))

    return change


def kv_run(path, change, **arguments):
    return simulate(path, {"on": TEXT, "off": TEXT | {"use_cache": False}}, change, **arguments)


def test_speed_up_growth_and_bytes_per_token(tmp_path):
    summary = summarize([kv_run(tmp_path, inspected())])
    study = summary["studies"]["kv_cache"]
    on, off = study["runs"]
    assert (on["prefill_over_decode"], on["growth_ms_per_100_tokens"]["median"]) == (5, 0)
    assert off["growth_ms_per_100_tokens"]["median"] == pytest.approx(10)
    assert study["comparisons"][0]["speedup"] == pytest.approx(sum(range(100, 131)) / 10 / (10 + 30 * 2))
    assert study["cache"]["measured_bytes_per_token"] == study["cache"]["config_bytes_per_token"] == PER_TOKEN
    assert on["decode_step_kernel_ns"] is None
    assert list(summary["studies"]) == ["kv_cache"]
    assert next(csv.DictReader(io.StringIO(study_files(summary)["kv_cache_steps.csv"])))["token"] == "'=1+1"


@pytest.mark.parametrize(
    ("change", "said"), [(inspected(differ_from=7), "no, from step 7"), (inspected(text=None), "not compared")]
)
def test_tokens_that_differ_or_cannot_be_compared(tmp_path, change, said):
    assert said in markdown.render_tables(studies.tables(summarize([kv_run(tmp_path, change)])))


def test_a_hybrid_models_states_do_not_count_per_token(tmp_path):
    kv_run(tmp_path, inspected(fixed_bytes=5000), batch_sizes=[4])
    hybrid = {"layer_types": ["linear_attention", "full_attention"] * 28, "num_hidden_layers": 56, "linear_x": 4}
    edit_manifest(tmp_path, lambda manifest: manifest["engine"]["model"]["config"].update(hybrid))
    cache = summarize([tmp_path])["studies"]["kv_cache"]["cache"]
    assert cache["measured_bytes_per_token"] == cache["config_bytes_per_token"] == PER_TOKEN
    assert cache["fixed_bytes"] == 5000


def test_sparse_attention_caches_its_indexers_keys_too(tmp_path):
    kv_run(tmp_path, inspected())
    sparse = {"model_type": "deepseek_v32", "num_hidden_layers": 2, "kv_lora_rank": 48, "qk_rope_head_dim": 16}
    edit_manifest(tmp_path, lambda manifest: manifest["engine"]["model"].update(config=sparse | {"index_head_dim": 32}))
    # What transformers' own cache grows by, in bfloat16.
    assert summarize([tmp_path])["studies"]["kv_cache"]["cache"]["config_bytes_per_token"] == 384


def test_a_trace_adds_kernel_time(tmp_path):
    summary = summarize([kv_run(tmp_path, None, trace="windows")])
    on = summary["studies"]["kv_cache"]["runs"][0]
    assert on["decode_step_kernel_ns"] == pytest.approx(on["decode_step_ms"] * 1e6, rel=0.3)
    assert sum(on["decode_class_shares"].values()) == pytest.approx(1)
    assert "Kernel time with and without the KV cache" in [table.title for table in studies.tables(summary)]


def test_a_scan_shares_each_batchs_energy_and_flags_early_stops(tmp_path):
    def stop_early(name, generation):
        first, other = generation.requests
        return replace(generation, requests=(replace(first, output_tokens=9) if name == "b" else first, other))

    plans = {name: {"experiment": "=sizes", "output_tokens": n} for name, n in (("a", 200), ("b", 400))}
    summary = summarize([simulate(tmp_path, plans, stop_early, batch_sizes=[2])])
    scan = summary["studies"]["length_scan"]
    assert [(row["target"], row["n"], row["early_stops"]) for row in scan["medians"]] == [(200, 6, 0), (400, 6, 3)]
    joules = sum(row["energy_j"] for row in scan["requests"])
    assert joules == pytest.approx(3 * sum(cell["energy_j"] for cell in summary["cells"]), rel=0.01)
    assert study_files(summary)["length_scan.csv"].splitlines()[1].startswith("'=sizes,200,1,100,200,,")
    assert "Energy per request: =sizes" in [chart.title for chart in studies.charts(summary)]


def test_the_scan_and_the_io_log_give_a_request_the_same_joules(tmp_path):
    def shorten(name, generation):
        first, other = generation.requests
        return replace(generation, requests=(replace(first, output_tokens=50), other))

    folder = RunFolder(simulate(tmp_path, {"a": {"experiment": "x", "output_tokens": 200}}, shorten, batch_sizes=[2]))
    manifest = folder.read_manifest()
    write_io_log(SimpleNamespace(folder=folder, manifest=manifest, sampler=None), folder.read(manifest))
    with folder.io_log(manifest).open(encoding="utf-8-sig") as file:
        logged = [float(row["total_energy_j"]) for row in csv.DictReader(file)]
    scanned = [row["energy_j"] for row in summarize([tmp_path])["studies"]["length_scan"]["requests"]]
    assert scanned == pytest.approx(logged, abs=1e-3)
    assert scanned[1] == pytest.approx(4 * scanned[0])


def test_a_text_case_of_one_token_has_no_decode(tmp_path):
    summary = summarize([simulate(tmp_path, {"один": {"prompt": "Hi", "output_tokens": 1}})])
    (case,) = summary["studies"]["text_cases"]["cases"]
    assert (case["decode_ms"], case["decode_tokens_per_s"]) == (None, None)
    assert case["prefill_tokens_per_s"]["mean"] == pytest.approx(100e3 / case["prefill_ms"]["mean"], rel=0.01)
    assert '"один"' in study_files(summary)["text_cases.json"]


def test_a_plain_sweep_has_no_studies(tmp_path):
    summary = summarize([simulate(tmp_path, {"plain": {}})])
    assert (summary["studies"], study_files(summary), studies.charts(summary)) == ({}, {}, [])
