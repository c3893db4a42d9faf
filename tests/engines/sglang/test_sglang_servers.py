"""Two more servers: replicas that mix their steps and do not overlap them, and one that speculates."""

from harness.analysis.runfolder.steplog_reader import read_step_logs
from tests.engines.sglang.conftest import check_requests, check_totals, load_sglang


def test_each_replica_logs_its_own_mixed_steps(sglang_python, tmp_path):
    loads = "--concurrency 8 --requests 24 --prompt-tokens 40-120 --output-tokens 1-30 --shared-prefix 24"
    flags = "--dp-size=2 --sleep-on-idle --enable-mixed-chunk --disable-overlap-schedule --chunked-prefill-size=48"
    folder, summary = load_sglang(sglang_python, tmp_path, loads, f"{flags} --max-total-tokens=2000")
    logs, (load,) = read_step_logs(folder).values(), summary["loads"]
    check_requests(folder, logs)
    check_totals(load)
    assert len(logs) == len(load["replicas"]) == 2
    for log in logs:
        assert (log.steps.prefill_tokens * log.steps.decode_tokens).any()
        assert log.requests.cached_tokens.max() >= 23
        assert not log.steps.discarded_tokens.any()


def test_speculation_has_the_servers_counts_and_the_clients_tokens(sglang_python, tmp_path):
    loads = "--concurrency 3 --requests 9 --prompt-tokens 30 --output-tokens 20-60"
    flags = "--speculative-algorithm=NGRAM --speculative-num-draft-tokens=4 --max-total-tokens=2000"
    folder, summary = load_sglang(sglang_python, tmp_path, loads, flags)
    (load,), settings = summary["loads"], summary["run"]["engine"]["speculation"]
    check_requests(folder, read_step_logs(folder).values())
    check_totals(load)
    assert (settings["method"], settings["draft_tokens"], settings["draft"]) == ("ngram", 3, None)
    drafts = summary["run"]["load"]["loads"][0]["metrics"]["drafts"]
    assert load["speculation"]["drafted_tokens"] == 3 * drafts
    assert load["speculation"]["accepted_tokens"] + drafts >= load["steps"]["decode_tokens"] > drafts
