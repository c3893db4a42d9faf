"""A step log that is driven with no object of vLLM's, and read back."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Of

from harness.analysis.runfolder import files
from harness.analysis.runfolder.steplog_reader import read_step_log
from harness.steplog.writer import claim_replica
from tests.steplog.engine import Engine, tokens_by_step


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_another_engines_steps_come_back_by_request(tmp_path):
    engine = Engine(tmp_path)
    engine.prefill("first", 20)
    engine.decode()
    engine.decode()
    engine.prefill("second", 30, cached_tokens=16)  # the first sits these steps out
    engine.decode()
    engine.writer.write()
    engine.finish("first")
    engine.decode()
    engine.decode()
    engine.writer.write()

    step_log = read_step_log(tmp_path)
    assert tokens_by_step(step_log) == engine.given
    requests, spans, steps = step_log.requests, step_log.spans, step_log.steps
    assert (requests.prompt_tokens.tolist(), requests.cached_tokens.tolist()) == ([20, 30], [0, 16])
    assert (requests.received_ns.tolist(), requests.queued_ns.tolist()) == ([3, 3], [4, 4])
    assert spans.context_tokens.tolist() == [0, 8, 16, 20, 22, 16, 24, 30]
    assert steps.end_ns.tolist() == steps.host_end_ns.tolist()


def test_it_imports_no_engine_and_no_large_library():
    code = "import sys, harness.steplog.writer; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-Pc", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"harness.engines", "vllm", "torch", "numpy", "pydantic"} & set(modules)


def test_a_step_is_written_once_the_device_has_passed_it(tmp_path):
    marks, passed_ns = iter(range(2)), {}
    engine = Engine(tmp_path, Of(mark=lambda _: next(marks), read_ns=passed_ns.get))
    engine.prefill("a", 2)
    engine.decode()
    engine.writer.write()
    assert read_step_log(tmp_path) is None
    passed_ns |= {0: 50, 1: 55}
    engine.writer.write()
    assert read_step_log(tmp_path).steps.end_ns.tolist() == [50, 55]


def test_a_disk_that_fails_ends_the_log_and_not_the_server(tmp_path, capsys):
    engine = Engine(tmp_path)
    (tmp_path / files.SERVER_STEPS).unlink()
    (tmp_path / files.SERVER_STEPS).mkdir()
    engine.prefill("a", 2)
    engine.writer._keep_writing()
    engine.decode()
    assert "no longer recorded" in capsys.readouterr().err
    assert not engine.writer._launched


def test_engines_that_start_at_once_each_get_files_of_their_own(tmp_path):
    with ThreadPoolExecutor(12) as pool:
        assert sorted(pool.map(claim_replica, [tmp_path] * 12)) == list(range(12))
    assert [len(path.read_text().splitlines()) for path in tmp_path.iterdir()] == [1] * 36


def test_a_servers_replicas_keep_their_ranks_and_a_second_servers_follow(tmp_path):
    assert [claim_replica(tmp_path, rank) for rank in (1, 0, 1, 0)] == [1, 0, 2, 3]


def test_each_replica_writes_only_its_own_steps(tmp_path):
    first = Engine(tmp_path)
    assert names_in(tmp_path) == {"server_steps.csv", "server_requests.csv", "server_batches.csv"}
    assert files.logged_replicas(tmp_path) == [0]
    second = Engine(tmp_path)
    assert files.logged_replicas(tmp_path) == [0, 1]
    for engine, name, prompt_tokens in (first, "a", 20), (second, "b", 5):
        engine.prefill(name, prompt_tokens)
        engine.writer.write()
    for engine in first, second:
        assert tokens_by_step(read_step_log(tmp_path, engine.replica)) == engine.given


def test_every_replicas_files_outlast_a_resume_and_go_with_the_run(tmp_path):
    mine = {"server_steps_replica1.old.csv", "server_steps.2024.csv", "server_notes_replica1.csv"}
    for name in mine:
        (tmp_path / name).touch()
    for server in range(3):
        files.set_step_logs_aside(tmp_path)
        for engine in Engine(tmp_path), Engine(tmp_path):
            engine.prefill(f"of-{server}-{engine.replica}", 2)
            engine.writer.write()
    held = {path.name: path.read_text().splitlines()[1].split(",")[0] for path in tmp_path.glob("server_requests*")}
    assert held == {
        "server_requests.0.csv": "of-0-0",
        "server_requests_replica1.0.csv": "of-0-1",
        "server_requests.1.csv": "of-1-0",
        "server_requests_replica1.1.csv": "of-1-1",
        "server_requests.csv": "of-2-0",
        "server_requests_replica1.csv": "of-2-1",
    }
    files.remove_run(tmp_path, [])
    assert names_in(tmp_path) == mine
