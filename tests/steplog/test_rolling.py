"""The log under HARNESS_STEP_LOG: its parts, its cap, and a disk that fills."""

import os
import random
import resource
import shutil
import signal
from pathlib import Path

import pytest

from harness.analysis.runfolder.files import ENGINE_INFO
from harness.analysis.runfolder.steplog_parts import LogPart, read_server, servers_in
from harness.analysis.runfolder.steplog_reader import read_step_log
from harness.environment import RECORD_STEPS, RUN_DIR, STEP_LOG, STEP_LOG_MB
from harness.steplog import rolling
from tests.steplog.engine import Engine, tokens_by_step


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a server's log, and returns its folder."""
    monkeypatch.setattr(os, "environ", {STEP_LOG: str(tmp_path), STEP_LOG_MB: "1"})
    monkeypatch.setattr(rolling, "_RETRY_S", 0)

    def started():
        os.environ.pop(RUN_DIR, None)
        rolling.adopt_step_log()
        folder = Path(os.environ[RUN_DIR])
        (folder / ENGINE_INFO).write_text("{}\n")
        return folder

    return started


def serve(engine, requests, seed=0):
    chance = random.Random(seed)
    for _ in range(requests):
        engine.prefill(f"r{len(engine.given)}", chance.randint(1, 30))
        for _ in range(chance.randint(1, 6)):
            engine.decode()
        if len(engine._lengths) > 4:
            engine.finish(chance.choice(list(engine._lengths)))
        if chance.random() < 0.3:
            engine.writer.write()
    engine.writer.write()


def disk_bytes(folder):
    return sum(max(path.stat().st_size, 512 * path.stat().st_blocks) for path in folder.rglob("*"))


def assert_parts_stand_alone(server, engine):
    for part in LogPart.all_of(server):
        if part.replica == engine.replica and (log := read_step_log(part.path)):
            first = part.read_place().first_step
            assert tokens_by_step(log) == engine.given[first : first + len(log.steps.end_ns)]
            in_first = log.spans.first_step == 0
            after = log.spans.context_tokens + log.spans.prefill_tokens + log.spans.decode_tokens
            assert after[in_first].sum() == log.steps.context_tokens[0]
            assert (part.path / ENGINE_INFO).read_text() == "{}\n"


def test_each_part_reads_by_itself_and_the_oldest_go(start, tmp_path):
    server = start()
    engine = Engine(server)
    serve(engine, 3000)
    parts = LogPart.all_of(server)
    assert len(parts) > 5
    assert parts[0].read_place().first_step > 0
    assert all(part.read_place().follows and part.read_place().carried for part in parts)
    assert parts[-1].read_place().first_step + len(read_step_log(parts[-1].path).steps.end_ns) == len(engine.given)
    assert_parts_stand_alone(server, engine)
    assert len(engine.writer._files._unfinished) < 20


def test_one_cap_holds_for_restarts_and_replicas_and_spares_other_files(start, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    sizes = []
    for _ in range(4):
        server = start()
        engines = [Engine(server) for _ in range(3)]
        for turn in range(10):
            for engine in engines:
                serve(engine, 40, turn)
                sizes.append(disk_bytes(tmp_path))
    assert 0.7e6 < max(sizes) <= 1e6
    assert len(servers_in(tmp_path)) < 4
    assert {part.replica for part in LogPart.all_of(server)} == {0, 1, 2}
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_it_logs_again_once_the_disk_has_room(start, capsys):
    server = start()
    engine = Engine(server)
    serve(engine, 20)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        serve(engine, 20, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    serve(engine, 20, 2)
    assert not engine.writer.stopped
    assert capsys.readouterr().err.count("not recorded until") == 1
    assert [part.read_place().follows for part in LogPart.all_of(server)] == [False, False]
    assert_parts_stand_alone(server, engine)


def test_it_logs_on_when_its_folder_is_removed(start, tmp_path):
    server = start()
    engine = Engine(server)
    serve(engine, 10)
    shutil.rmtree(tmp_path)
    serve(engine, 10, 1)
    (part,) = LogPart.all_of(server)
    assert str(read_server(part.path).started_ns) in server.name
    assert_parts_stand_alone(server, engine)


def test_a_load_runs_own_log_stays_whole(start, tmp_path):
    run = tmp_path / "runs" / "one"
    run.mkdir(parents=True)
    os.environ.update({RUN_DIR: str(run), RECORD_STEPS: "1"})
    rolling.adopt_step_log()
    engine = Engine(run)
    serve(engine, 2000)
    assert disk_bytes(run) > 1e6
    assert tokens_by_step(read_step_log(run)) == engine.given
    assert not servers_in(tmp_path)


def test_a_wrong_cap_or_folder_is_told_and_the_server_runs(start, tmp_path, capsys):
    os.environ[STEP_LOG_MB] = "lots"
    start()
    assert "The cap is 1,000 MB" in capsys.readouterr().err
    (tmp_path / "file").touch()
    del os.environ[RUN_DIR]
    os.environ[STEP_LOG] = str(tmp_path / "file")
    rolling.adopt_step_log()
    assert RUN_DIR not in os.environ
    assert "HARNESS_STEP_LOG gets no steps" in capsys.readouterr().err


def test_the_servers_secrets_are_not_written(start, monkeypatch):
    monkeypatch.setattr("sys.orig_argv", ["python"])
    monkeypatch.setattr("sys.argv", ["/bin/vllm", "serve", "m", "--api-key", "hunter2hunter2"])
    command = read_server(start()).command
    assert command[:4] == ["vllm", "serve", "m", "--api-key"]
    assert "hunter2" not in command[4]
