"""`harness load` on a server of several engines, which write their step logs as a hook would."""

import json
import sys

import pytest

from harness.analysis.runfolder import files
from harness.analysis.runfolder.steplog_reader import read_step_log
from tests.conftest import ROOT, harness
from tests.mock_server import COMMAND
from tests.steplog.engine import Engine

# It describes two engines, gives some of them a step log, and becomes the server.
SERVER = """
import json, os, sys
from pathlib import Path
from harness.analysis.runfolder.files import ENGINE_INFO
from tests.steplog.engine import Engine

folder = Path(os.environ["HARNESS_RUN_DIR"])
model = dict(name="m", revision=None, random_weights=True, dtype="float32", quantization=None, parameters=None,
             weight_bytes=None, config=None)
engine = dict(name="vllm", device="cpu", gpu_uuids=[], versions={}, model=model, load_s=None, allocated_bytes=None,
              reserved_bytes=None, cache={}, options={})
(folder / ENGINE_INFO).write_text(2 * (json.dumps(dict(rank=0, ranks=1, engine=engine)) + "\\n"))
for _ in range(int(sys.argv[1])):
    replica = Engine(folder)
    replica.prefill("a", 4)
    replica.writer.write()
os.execv(sys.argv[2], sys.argv[2:])
"""


@pytest.mark.parametrize(("logs", "files_kept"), [(2, 6), (1, 0)])
def test_a_data_parallel_server_is_told_of_and_keeps_all_of_its_logs_or_none(tmp_path, logs, files_kept):
    flags = ("--concurrency", 2, "--requests", 4, "--prompt-tokens", 20, "--output-tokens", 3, "--warmup", 0)
    server = (sys.executable, "-c", SERVER, logs, *COMMAND, "--port", "{port}")
    done = harness("load", *flags, "-o", tmp_path, "--format", "json", "--", *server, env={"PYTHONPATH": str(ROOT)})
    assert "several_engines" in [notice["code"] for notice in json.loads(done.stdout)["warnings"]]
    assert len(files.step_log_names(tmp_path)) == files_kept


def test_one_replicas_steps_are_never_read_as_all_of_the_servers(tmp_path):
    busy = Engine(tmp_path)
    busy.prefill("a", 4)
    busy.writer.write()
    assert read_step_log(tmp_path)
    Engine(tmp_path)  # it never gets a step
    assert read_step_log(tmp_path) is None
    files.set_step_logs_aside(tmp_path)
    assert read_step_log(tmp_path) is None
