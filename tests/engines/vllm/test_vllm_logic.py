"""What needs no running vLLM: counting tokens, planning windows, reading metrics, and refusing what is unknown."""

from pathlib import Path
from types import SimpleNamespace as Of

import pytest

from harness import ranges
from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.runfolder.profile import Profile, Scenario, Vllm
from harness.analysis.runfolder.records import Generation, Repeat, Step, phase_of
from harness.config.jobs import Job
from harness.config.models import resolve_model
from harness.engines.vllm.arguments import check_settings, llm_arguments
from harness.engines.vllm.inside import hook
from harness.engines.vllm.inside.schedule import BlockCounter, TokenSplitter
from harness.engines.vllm.layout import check_version
from harness.engines.vllm.metrics import EngineMetrics, metrics_between, read_metrics
from harness.engines.vllm.ray_nsight import RayReports
from harness.engines.vllm.results import BatchLimits, batch_warning, queued_ns, step_records
from harness.engines.vllm.window import plan_window
from harness.environment import RAY_REPORTS
from harness.steplog.generation import WorkerStep

SCENARIO = Scenario(name="s", prompt_tokens=640, output_tokens=512)


def new(name, prompt, computed=0, again=None):
    prefill = None if again is None else [0] * again
    return Of(req_id=name, prompt_token_ids=[0] * prompt, prefill_token_ids=prefill, num_computed_tokens=computed)


def schedule(tokens, news=(), cached=None, finished=(), **v1):
    cached = cached or {}
    return Of(
        num_scheduled_tokens=tokens,
        scheduled_new_reqs=list(news),
        scheduled_cached_reqs=Of(req_ids=list(cached), num_computed_tokens=list(cached.values()), **v1),
        finished_req_ids=set(finished),
    )


def test_a_prompts_last_chunk_is_prefill_even_if_it_is_one_token():
    split = TokenSplitter().split
    assert split(schedule({"a": 8}, [new("a", 9)])) == (8, 0, 1, 8)
    assert split(schedule({"a": 1, "b": 1}, [new("b", 1)], {"a": 8})) == (2, 0, 2, 10)
    assert split(schedule({"a": 1, "b": 3, "c": 4}, [new("c", 20, computed=16)], {"a": 9, "b": 1})) == (4, 4, 3, 34)


def test_what_a_resumed_request_recomputes_is_prefill_with_both_runners():
    v1 = schedule({"a": 6}, cached={"a": 0}, resumed_req_ids={"a"}, all_token_ids={"a": [0] * 9})
    for first in (v1, schedule({"a": 6}, [new("a", 4, again=9)])):
        split = TokenSplitter().split
        steps = [first, schedule({"a": 3}, cached={"a": 6}), schedule({"a": 1}, cached={"a": 9})]
        assert [split(step)[:2] for step in steps] == [(6, 0), (3, 0), (0, 1)]


def test_nothing_is_remembered_of_a_request_that_decodes_or_was_aborted():
    splitter = TokenSplitter()
    splitter.split(schedule({"a": 4, "b": 2}, [new("a", 4), new("b", 9)]))
    splitter.split(schedule({}, finished=["b"]))
    assert not any(vars(splitter).values())


@pytest.fixture
def calls(monkeypatch):
    seen = []
    monkeypatch.setattr(ranges, "push", lambda name, phase=None: seen.append(name))
    monkeypatch.setattr(ranges, "pop", lambda: seen.append("pop"))
    return seen


def hooked_worker(calls, result=None):
    worker = Of(execute_model=lambda _: calls.append("model") or result, sample_tokens=lambda _: calls.append("sample"))
    assert hook.attach(worker) is hook.attach(worker)
    return worker


def test_one_range_covers_the_model_and_sampling_and_an_empty_call_has_none(calls):
    worker = hooked_worker(calls)
    worker.execute_model(schedule({"a": 4}, [new("a", 4)]))
    worker.sample_tokens(None)
    worker.execute_model(schedule({}, finished=["a"]))
    assert calls == ["prefill p=4 d=0 c=4 r=1", "model", "sample", "pop", "model"]


def test_without_a_profiler_steps_are_heard_but_not_named(calls):
    worker = hooked_worker(calls)
    step_hook = hook.attach(worker)
    step_hook.named = False
    step_hook.listener = Of(
        scheduled=lambda *_: None,
        step_began=lambda tokens, _: calls.append(tokens),
        step_ended=lambda: calls.append("end"),
    )
    worker.execute_model(schedule({"a": 4}, [new("a", 4)]))
    worker.sample_tokens(None)
    assert calls == [(4, 0, 1, 4), "model", "sample", "end"]


def allocation(news=None, grown=None, finished=(), preempted=None):
    news, grown = news or {}, grown or {}
    return Of(
        scheduled_new_reqs=[Of(req_id=name, block_ids=([0] * count,)) for name, count in news.items()],
        scheduled_cached_reqs=Of(
            req_ids=list(grown), new_block_ids=[([0] * n,) if n else None for n in grown.values()]
        ),
        finished_req_ids=set(finished),
        preempted_req_ids=preempted,
    )


def test_blocks_are_counted_until_their_request_ends_or_is_preempted():
    counter, peaks = BlockCounter(), []
    for step in (
        allocation({"a": 3, "b": 2}),
        allocation(grown={"a": 0, "b": 1}),
        allocation(grown={"a": 0}, preempted={"b"}),
        allocation(grown={"a": 4}),
        allocation(finished=["a", "never scheduled"]),
        allocation({"b": 8}),
    ):
        counter.update(step)
        peaks.append(counter.peak)
    assert peaks == [5, 6, 6, 7, 7, 8]


def test_blocks_that_do_not_line_up_with_their_requests_are_refused():
    step = allocation(grown={"a": 0, "b": 0})
    step.scheduled_cached_reqs.new_block_ids.pop()
    with pytest.raises(ValueError, match="new blocks"):
        BlockCounter().update(step)


def test_a_step_without_sampling_ends_with_the_model(calls):
    hooked_worker(calls, "pooled").execute_model(schedule({"a": 4}, [new("a", 4)]))
    assert calls == ["prefill p=4 d=0 c=4 r=1", "model", "pop"]


def test_an_error_in_a_step_closes_its_range_and_the_next_step_still_runs(calls):
    outcomes = iter([lambda: 1 / 0, lambda: "output"])
    worker = Of(execute_model=lambda _: next(outcomes)(), sample_tokens=print)
    hook.attach(worker)
    with pytest.raises(ZeroDivisionError):
        worker.execute_model(schedule({"a": 4}, [new("a", 4)]))
    assert worker.execute_model(schedule({"b": 2}, [new("b", 2)])) == "output"
    assert calls == ["prefill p=4 d=0 c=4 r=1", "pop", "prefill p=2 d=0 c=2 r=1", "pop"]


def test_a_step_may_be_given_by_keyword(calls):
    worker = Of(execute_model=lambda scheduler_output: "output", sample_tokens=print)
    hook.attach(worker)
    assert worker.execute_model(scheduler_output=schedule({"a": 4}, [new("a", 4)])) == "output"
    assert calls == ["prefill p=4 d=0 c=4 r=1", "pop"]


def test_a_worker_that_takes_more_arguments_gets_them(calls):
    worker = Of(execute_model=lambda _, one, other=None: (one, other), sample_tokens=print)
    hook.attach(worker)
    assert worker.execute_model(schedule({"a": 4}, [new("a", 4)]), 1, other=2) == (1, 2)
    assert calls == ["prefill p=4 d=0 c=4 r=1", "pop"]


@pytest.mark.parametrize("unknown", [Of(renamed={}), schedule({"neither new nor cached": 1})])
def test_an_unknown_schedule_gives_one_error_and_no_phases_but_still_runs(calls, capsys, unknown):
    worker = hooked_worker(calls, "output")
    assert [worker.execute_model(unknown), worker.execute_model(unknown)] == ["output", "output"]
    assert calls == ["model", "model"]
    assert capsys.readouterr().err.count("layout that harness does not know") == 1


def test_an_unknown_worker_an_old_release_and_unseen_steps_are_refused():
    with pytest.raises(HarnessError, match="has no sample_tokens"):
        hook.attach(Of(execute_model=print))
    with pytest.raises(HarnessError, match=r"0\.9\.2 is too old"):
        check_version("0.9.2")
    with pytest.raises(HarnessError, match="execute_model"):
        step_records([[]])
    for version in ("0.26.0", "0.35.1rc1+cu130", "1.0.0", "0.1.dev9+g1234"):
        check_version(version)


def test_ranks_give_one_step_from_the_first_start_to_the_last_end():
    (step,) = step_records([[WorkerStep(5, 1, 2, 9, 10, 20, False)], [WorkerStep(5, 1, 2, 9, 12, 25, False)]])
    assert (step.phase, step.prefill_tokens, step.start_ns, step.end_ns) == ("mixed", 5, 10, 25)


@pytest.mark.parametrize(("last_queued_ns", "waited"), [(None, True), (5, True), (25, False), (45, False)])
def test_a_late_prefill_is_a_partial_batch_only_if_its_request_had_arrived(last_queued_ns, waited):
    tokens = [(8, 0), (0, 1), (0, 1), (0, 1), (8, 1), (0, 2)]
    steps = tuple(Step(phase_of(p, d), p, d, 1, 8, 10 * n + 10, 10 * n + 19) for n, (p, d) in enumerate(tokens))
    warning = batch_warning(Job(SCENARIO, 2, 0), Generation(Repeat(0, 99), (), steps), BatchLimits(), last_queued_ns)
    assert (warning and warning["code"]) == ("partial_batch" if waited else None)


@pytest.mark.parametrize(
    ("limits", "remedy"),
    [
        (BatchLimits(slots=2, blocks=9000), "max_num_seqs is 2: raise it to 8"),
        (BatchLimits(slots=8, blocks=9000), "The KV cache had room"),
        (BatchLimits(slots=8, blocks=10), "vllm.gpu_memory_utilization"),
        (BatchLimits(slots=8, blocks=10, fixed_cache=True), "kv_cache_memory_bytes"),
    ],
)
def test_a_partial_batch_names_the_limit_that_held_it(limits, remedy):
    steps = tuple(Step(phase_of(p, d), p, d, 2, 8, 0, 1) for p, d in [(8, 0), (0, 2), (8, 0)])
    warning = batch_warning(Job(SCENARIO, 8, 0), Generation(Repeat(0, 99, kv_peak_blocks=9), (), steps), limits)
    assert remedy in warning["message"]


def test_a_requests_queueing_is_moved_from_the_engines_clock_to_ours():
    times = Of(arrival_time=1000.0, first_token_latency=0.75, first_token_ts=7.5, queued_ts=7.0)
    assert queued_ns(Of(metrics=times)) == 1000.25e9


@pytest.mark.parametrize(
    ("batch", "skip", "chunked", "prompt", "output"),
    [(1, 0, True, 640, 9), (1, 503, True, 1143, 9), (256, 0, True, 640, 19), (256, 503, True, 1125, 27),
     (256, 0, False, 640, 19)],
)  # fmt: skip
def test_a_window_outlasts_the_prefill_and_never_outgrows_the_generation(batch, skip, chunked, prompt, output):
    scheduler = Of(max_num_batched_tokens=16384, enable_chunked_prefill=chunked, long_prefill_token_threshold=0)
    job = Job(SCENARIO, batch, 0, skip_tokens=skip, decode_steps=8)
    window = plan_window(job, [[0] * (640 + skip)] * batch, scheduler)
    assert (len(window.prompts[0]), window.output_tokens, window.decode_steps) == (prompt, output, 8)


@pytest.mark.parametrize("name", ["vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds"])
def test_metrics_are_differences_under_either_name_and_unknown_when_absent(name):
    before, after = read_metrics([Of(name=name, sum=9.0, count=3)]), read_metrics([Of(name=name, sum=9.5, count=13)])
    assert metrics_between(before, after) == EngineMetrics(ttft_ms=None, tpot_ms=50.0, preemptions=None)


def with_settings(batch, **settings):
    return Profile(name="p", engine="vllm", scenarios=[SCENARIO], batch_sizes=[1, batch], vllm=Vllm(**settings))


def test_on_a_gpu_vllms_defaults_stay_and_the_largest_batch_fits(tmp_path):
    def arguments(profile):
        return llm_arguments(profile, resolve_model("auto", on_gpu=True), on_gpu=True, cache_root=tmp_path)

    plain = arguments(with_settings(256))
    assert (plain["dtype"], plain["enforce_eager"], plain["enable_prefix_caching"]) == ("bfloat16", False, False)
    assert not {"max_num_seqs", "max_model_len", "kv_cache_memory_bytes"} & plain.keys()
    assert "Qwen2" in Path(plain["model"], "config.json").read_text()
    changed = arguments(with_settings(512, args={"seed": 7}))
    assert changed == plain | {"max_num_seqs": 512, "seed": 7}


@pytest.mark.parametrize("settings", [{"max_num_seqs": 4}, {"args": {"worker_extension_cls": "a.B"}}])
def test_settings_that_would_spoil_the_measurement_are_refused(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        check_settings(with_settings(8, **settings))


def test_rays_reports_are_copied_where_reachable_and_the_rest_named(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv(RAY_REPORTS, "")
    reports, logs = RayReports(), tmp_path / "ray/session_1/logs/nsight"
    logs.mkdir(parents=True)
    (tmp_path / "ray/session_latest").symlink_to("session_1")
    for name in (f"{reports.prefix}.here.7", "trace.ray-another.here.8"):
        (logs / f"{name}.nsys-rep").write_text(name)
    reports.collect(tmp_path, local_workers=1)
    assert [path.name for path in tmp_path.glob("trace*")] == [f"{reports.prefix}.here.7.nsys-rep"]
    assert reports.prefix in reports.left_behind(1)["message"]


@pytest.mark.parametrize(
    ("asked", "has_bfloat16", "passed"),
    [("auto", True, "bfloat16"), ("auto", False, "auto"), ("float32", False, "float32")],
)
def test_a_card_without_bfloat16_leaves_the_choice_to_vllm(tmp_path, asked, has_bfloat16, passed):
    profile, source = with_settings(8).model_copy(update={"dtype": asked}), resolve_model("auto", on_gpu=True)
    arguments = llm_arguments(profile, source, on_gpu=True, cache_root=tmp_path, has_bfloat16=has_bfloat16)
    assert arguments["dtype"] == passed
