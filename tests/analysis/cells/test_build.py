"""The metrics of a cell, against figures worked out by hand."""

from dataclasses import replace

import pytest

from harness.analysis.base.stats import over_repeats
from harness.analysis.pipeline import summarize
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.records import Generation, Key, Repeat, Request, Step
from tests.runs import EPOCH_NS, WATTS, edit_manifest, write_run

MS = 10**6


def codes(summary):
    return [notice["code"] for notice in summary["warnings"]]


def message(summary, code):
    (found,) = [notice["message"] for notice in summary["warnings"] if notice["code"] == code]
    return found


def edit_generations(path, change):
    folder = RunFolder(path)
    folder.rewrite({key: change(each) for key, each in folder.read(folder.read_manifest()).items()})


def untraced(tmp_path, **options):
    return write_run(tmp_path / "run", **{"batch_sizes": [2], "repeats": 2, "power": False, **options})


@pytest.mark.parametrize(
    ("times_ms", "output_tokens", "warned"),
    [((4131, 2971, 3030), (3, 3, 3), True), ((4043, 3774, 3851), (3, 3, 3), False), ((10, 20, 30), (1, 2, 3), False)],
)
def test_repeats_of_the_same_work_that_disagree_are_flagged(tmp_path, times_ms, output_tokens, warned):
    path = untraced(tmp_path, scenarios=[("s", 10, 3)], batch_sizes=[1], repeats=3)
    RunFolder(path).rewrite(
        {
            Key("s", 1, "timed", n): Generation(Repeat(EPOCH_NS, EPOCH_NS + ms * MS), (Request(10, out, 1, 1, ms),), ())
            for n, (ms, out) in enumerate(zip(times_ms, output_tokens, strict=True), 1)
        }
    )
    assert ("unsteady_repeats" in codes(summarize([path]))) == warned


def test_metrics_follow_their_definitions(tmp_path):
    path = untraced(tmp_path, scenarios=[("s", 10, 3)])

    def generation(at_ms, ttfts_ms, wall_ms, free_bytes):
        at = EPOCH_NS + at_ms * MS
        steps = (
            Step("prefill", 20, 0, 2, 20, at + MS, at + 9 * MS),
            Step("decode", 0, 2, 2, 22, at + 10 * MS, at + 14 * MS),
            Step("decode", 0, 2, 2, 24, at + 16 * MS, at + 20 * MS),
        )
        requests = tuple(Request(10, 3, ttft, 5.0, ttft + 10) for ttft in ttfts_ms)
        repeat = Repeat(at, at + wall_ms * MS, gpu_used_bytes=100 - free_bytes, gpu_free_bytes=free_bytes)
        return Generation(repeat, requests, steps)

    RunFolder(path).rewrite(
        {
            Key("s", 2, "timed", 1): generation(0, [10, 20], 30, 60),
            Key("s", 2, "timed", 2): generation(99, [30, 40], 60, 50),
        }
    )
    (cell,) = summarize([path])["cells"]
    assert cell["ttft_ms"].pop("per_repeat") == [15, 35]
    assert cell["ttft_ms"].pop("per_repeat_p90") == [19, 39]
    assert cell["ttft_ms"] == pytest.approx(
        {"n": 4, "mean": 25, "median": 25, "p90": 37, "min": 10, "max": 40, "spread": 200**0.5}
    )
    assert cell["tokens_per_s"]["per_repeat"] == pytest.approx([200, 100])
    assert cell["input_tokens_per_s"]["mean"] == pytest.approx(500)
    assert cell["request_tokens_per_s"]["per_repeat"] == pytest.approx([125, 67.5])
    assert (cell["memory"]["gpu_used_bytes"], cell["memory"]["gpu_free_bytes"]) == (50, 50)
    prefill, decode = cell["phases"]
    assert (prefill["steps"], prefill["prefill_tokens"], prefill["time_ms"]) == (1, 20, 8)
    assert (decode["steps"], decode["decode_tokens"], decode["context_tokens"], decode["time_ms"]) == (2, 4, 23, 11)
    unknown = [cell["energy_j"], cell["preemptions"], cell["cached_tokens"], cell["tracing_slowdown"], decode["share"]]
    assert unknown == [None] * 5
    assert codes(cell) == ["unsteady_repeats"]


def test_one_repeat_has_no_spread_and_one_token_no_tpot(tmp_path):
    (cell,) = summarize([untraced(tmp_path, scenarios=[("s", 64, 1)], repeats=1)])["cells"]
    assert (cell["ttft_ms"]["n"], cell["ttft_ms"]["spread"], cell["tpot_ms"]) == (2, None, None)
    assert over_repeats([None]) is None


def test_a_runs_own_log_gives_energy_to_cells_and_to_the_trace(tmp_path):
    run = write_run(tmp_path, engine="vllm", trace="windows", batch_sizes=[1, 8], repeats=3)
    summary = summarize([run])
    assert (summary["power"]["path"], summary["power"]["idle_w"]) == ("simulated_power_log.csv", WATTS["idle"])
    for cell in summary["cells"]:
        decode = next(row for row in cell["phases"] if row["phase"] == "decode")
        assert decode["energy_j"] == pytest.approx(WATTS["decode"] * decode["time_ms"] / 1e3, rel=0.05)
        assert sum(row["energy_j"] for row in cell["phases"]) == pytest.approx(cell["energy_j"])
        assert cell["repeat_j_per_output_token"]["mean"] == pytest.approx(cell["j_per_output_token"], rel=0.02)
    assert all(row["energy_j"] > 0 for row in summary["phases"] if row["steps"])
    assert sum(row["kernel_ns"] for row in summary["phases"]) == summary["total"]["kernel_ns"]


def test_unfinished_cells_keep_their_status_and_have_no_figures(tmp_path):
    name = "prefill640_decode64"
    failed = {(name, size): "out_of_memory" for size in range(3, 9)} | {(name, 9): "failed", (name, 10): "pending"}
    path = untraced(tmp_path, batch_sizes=range(1, 11), failed=failed)
    edit_manifest(path, lambda run: run["cells"][1].update(timed="failed", error="The server went away."))
    summary = summarize([path])
    assert [cell["status"] for cell in summary["cells"]] == ["done", "failed", *failed.values()]
    for cell in summary["cells"][1:]:
        assert (cell["repeats"], cell["ttft_ms"], cell["tokens_per_s"], cell["phases"]) == (0, None, None, [])
    assert "1 of 10 cells" in message(summary, "run_incomplete")
    assert "bs=3" in message(summary, "cell_out_of_memory")
    assert "and 3 more cells" in message(summary, "cell_out_of_memory")
    assert "The server went away" in summary["cells"][1]["warnings"][0]["message"]


def test_a_shuffled_run_is_reported_in_the_profiles_order(tmp_path):
    path = untraced(tmp_path, scenarios=[("z", 4, 2), ("a", 4, 2)], batch_sizes=[1, 2])
    edit_manifest(path, lambda run: run["cells"].reverse())
    found = [(cell["scenario"], cell["batch_size"]) for cell in summarize([path])["cells"]]
    assert found == [("z", 1), ("z", 2), ("a", 1), ("a", 2)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, ["token_count"]), ({"sampling": {"stop_at_eos": True}}, []), ({"engine": "ollama"}, ["early_stop"])],
)
def test_a_short_answer_is_a_warning_unless_it_was_asked_for(tmp_path, settings, expected):
    path = untraced(tmp_path)
    edit_generations(path, lambda g: replace(g, requests=(replace(g.requests[0], output_tokens=9), g.requests[1])))
    edit_manifest(path, lambda run: run["settings"].update(settings))
    (cell,) = summarize([path])["cells"]
    assert [notice["code"] for notice in cell["warnings"]] == expected
    assert (cell["early_stops"], cell["output_tokens"]) == (2, (9 + 64) / 2)


def test_a_prefill_that_the_steps_did_not_do_is_a_warning(tmp_path):
    path = untraced(tmp_path)
    edit_generations(path, lambda g: replace(g, steps=(replace(g.steps[0], prefill_tokens=4), *g.steps[1:])))
    assert "4 prefill tokens in its steps, where the plan has 1280" in message(summarize([path]), "token_count")


def test_missing_requests_give_no_throughput(tmp_path):
    path = untraced(tmp_path)
    edit_generations(path, lambda generation: replace(generation, requests=generation.requests[:1]))
    summary = summarize([path])
    assert summary["cells"][0]["tokens_per_s"] is None
    assert "measurements_missing" in codes(summary)


def test_the_manifests_warnings_are_carried_over_once(tmp_path):
    path, notice = untraced(tmp_path), {"code": "other_process", "message": "Another process uses GPU 0."}
    edit_manifest(path, lambda run: (run["warnings"].extend([notice, notice]), run["engine"].update(device="cpu")))
    summary = summarize([path])
    assert {"random_weights", "cpu_run"} <= set(codes(summary))
    assert message(summary, "other_process") == notice["message"]
