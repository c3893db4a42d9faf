"""What the hook writes inside a server, read back. vLLM's scheduler is stood in for."""

import random
from types import SimpleNamespace as Of

import numpy as np
import pytest

from harness.analysis.runfolder.files import SERVER_BATCHES, SERVER_STEPS, set_step_logs_aside
from harness.analysis.runfolder.steplog import HeldBy
from harness.analysis.runfolder.steplog_reader import read_step_log
from harness.engines.vllm.inside import admission, hook
from harness.engines.vllm.inside.adapter import StepLogAdapter
from harness.engines.vllm.inside.ids import client_id
from harness.steplog.clock import HostClock
from harness.steplog.writer import StepLogWriter, claim_replica
from tests.engines.vllm.test_vllm_logic import new, schedule
from tests.steplog.engine import tokens_by_step


class Server:
    def __init__(self, folder):
        self.log = StepLogWriter(folder, claim_replica(folder), HostClock())
        self.worker = Of(execute_model=lambda _: "output", sample_tokens=None)
        self.hook = hook.attach(self.worker)
        self.hook.listener, self.hook.named = StepLogAdapter(self.log), False

    def step(self, *args, preempted=None, **kwargs):
        output = schedule(*args, **kwargs)
        output.preempted_req_ids = preempted
        assert self.worker.execute_model(output) == "output"


def run_at_random(server, seed):
    """Chunked prompts, speculation, pauses and preemption. Returns each step's tokens, and who was preempted."""
    rng, computed, goal, given, preemptions, finished = random.Random(seed), {}, {}, [], [], []
    for number in range(400):
        preempted = {name for name in computed if rng.random() < 0.02}
        preemptions += preempted
        for name in preempted:
            goal[name] = max(goal[name], computed.pop(name))
        if rng.random() < 0.2:
            goal[f"r{number}"] = rng.randint(1, 40)
        news = [new(name, 1, again=goal[name]) for name in sorted(goal.keys() - computed.keys() - preempted)]
        cached = {name: count for name, count in computed.items() if rng.random() < 0.97}
        now = cached | {request.req_id: 0 for request in news}
        row = {
            name: (min(16, goal[name] - at), 0) if at < goal[name] else (0, 3 if rng.random() < 0.03 else 1)
            for name, at in now.items()
        }
        tokens = {name: sum(pair) for name, pair in row.items()}
        server.step(tokens, news, cached, finished, preempted=preempted)
        given += [row] if row else []
        computed |= {name: at + tokens[name] for name, at in now.items()}
        finished = [name for name in tokens if rng.random() < 0.06]
        for name in finished:
            del computed[name], goal[name]
    return given, preemptions


@pytest.mark.parametrize("seed", range(5))
def test_every_steps_tokens_come_back_by_request(tmp_path, seed):
    server = Server(tmp_path)
    given, preemptions = run_at_random(server, seed)
    server.log.write()
    step_log = read_step_log(tmp_path)
    assert tokens_by_step(step_log) == given
    assert step_log.steps.prefill_tokens.tolist() == [sum(p for p, _ in row.values()) for row in given]
    assert sorted(step_log.requests.request_id[step_log.spans.request[step_log.spans.preempted]].astype(str)) == sorted(
        preemptions
    )


def test_a_long_answer_takes_three_rows_and_is_then_forgotten(tmp_path):
    server, name = Server(tmp_path), "cmpl-ours-0-0-1234abcd"
    server.step({name: 6}, [new(name, 10, computed=4)])
    for at in range(10, 500):
        server.step({name: 1}, cached={name: at})
    server.step({}, finished=[name])
    server.log.write()
    assert (tmp_path / SERVER_BATCHES).read_text().split()[1:] == [
        "0,0,6,0,4,0,0,-1",
        "1,0,0,1,10,0,0,-1",
        "491,0,0,0,0,0,0,-1",
    ]
    requests = read_step_log(tmp_path).requests
    assert (requests.request_id[0], requests.prompt_tokens[0], requests.cached_tokens[0]) == (b"ours-0", 10, 4)
    assert not server.log._tracker._numbers


def test_another_clients_id_stays_one_harmless_cell(tmp_path):
    server, name = Server(tmp_path), 'chatcmpl-=1,"é#' + "x" * 500
    server.step({name: 2}, [new(name, 2)])
    server.log.write()
    assert read_step_log(tmp_path).requests.request_id[0] == b"_1____" + b"x" * 42


def test_a_killed_server_and_the_one_that_resumes_its_run_both_read(tmp_path):
    first = Server(tmp_path)
    before, _ = run_at_random(first, 1)
    first.log.write()
    (tmp_path / SERVER_STEPS).write_text((tmp_path / SERVER_STEPS).read_text()[:-9])
    set_step_logs_aside(tmp_path)
    second = Server(tmp_path)
    after, _ = run_at_random(second, 2)
    second.log.write()
    step_log = read_step_log(tmp_path)
    assert tokens_by_step(step_log) == before[:-1] + after
    assert (np.diff(step_log.spans.request) >= 0).all()


def test_a_fault_of_the_log_leaves_the_hook_working(tmp_path, capsys):
    server = Server(tmp_path)
    server.step({"unseen": 1}, cached={"unseen": 5})
    server.step({"unseen": 1}, cached={"unseen": 6})
    assert server.hook.error is None
    assert capsys.readouterr().err.count("no longer recorded") == 1


def test_a_schedule_that_the_adapter_cannot_read_ends_the_log_alone(tmp_path, capsys):
    server = Server(tmp_path)
    for at in (5, 6):
        assert server.worker.execute_model(schedule({"a": 1}, cached={"a": at})) == "output"  # no preempted_req_ids
    assert server.hook.error is None
    assert capsys.readouterr().err.count("no longer recorded") == 1


def test_a_scheduler_of_another_layout_runs_on_without_the_record_of_its_limits(capsys):
    watch = admission._AdmissionWatch(lambda scheduler: Of())
    assert [admission.held_by(watch.schedule(Of())) for _ in range(2)] == [HeldBy.UNKNOWN] * 2
    assert capsys.readouterr().err.count("no longer recorded") == 1


@pytest.mark.parametrize(
    ("rust", "engine_id"),
    [
        ("0", "cmpl-ours-0-0-1234abcd"),
        ("0", "2_cmpl-ours-0-0-1234abcd"),
        ("0", "10_chatcmpl-ours-0-1234abcd"),
        ("0", "cmpl-ours-0-0"),
        ("1", "cmpl-ours-0-1234abcd"),
        ("1", "1_cmpl-ours-0-1234abcd"),
        ("1", "chatcmpl-ours-0-1234abcd"),
    ],
)
def test_the_clients_id_is_found_behind_either_front_end(monkeypatch, rust, engine_id):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", rust)
    assert client_id(new(engine_id, 1)) == "ours-0"
