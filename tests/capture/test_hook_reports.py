"""What the launcher makes of our hook's reports."""

import json
import sys
from unittest import mock

import pytest

from harness.analysis.runfolder.files import ENGINE_INFO
from harness.capture.hook_reports import note_engine, plugin_failure
from harness.capture.recording import Recorder, new_manifest
from harness.engines.vllm.describe import describe
from tests.conftest import ROOT, harness
from tests.mock_server import COMMAND

# Output as vLLM 0.26 writes it.
PREFIX = "(EngineCore pid=1305) ERROR 12-29 01:43:39 [__init__.py:72] "
LINES = [
    f"{PREFIX}Failed to load plugin harness_steps\n",
    f"{PREFIX}Traceback (most recent call last):\n",
    "(APIServer pid=915) INFO 12-29 01:43:39 [model.py:623] Resolved architecture: LlamaForCausalLM\n",
    f"{PREFIX}    func = plugin.load()\n",
    f"{PREFIX}ModuleNotFoundError: No module named 'nvtx'\n",
]


def test_the_cause_is_known_once_the_traceback_ends_and_only_for_this_server(tmp_path):
    log = tmp_path / "workload.log"
    assert plugin_failure(log) is None
    log.write_text("".join(LINES[:-1]))
    assert plugin_failure(log) is None
    log.write_text("".join(LINES))
    assert plugin_failure(log) == "ModuleNotFoundError: No module named 'nvtx'"
    assert plugin_failure(log, log.stat().st_size) is None


def described(workers):
    config = mock.MagicMock()
    config.model_config.dtype, config.speculative_config = "float32", None
    config.parallel_config._api_process_count = 1
    config.model_config.hf_config.to_dict.return_value = {}
    return describe(config, "m", workers, None)


@pytest.mark.parametrize(("sizes", "summed"), [((3, 2**40), 3 + 2**40), ((3, None), None), ((None, None), None)])
def test_our_engine_and_the_hook_sum_their_workers_memory_alike(tmp_path, sizes, summed):
    facts = {"host": "", "gpu_uuid": None, "runner": "", "parameters": 1, "weight_bytes": 4, "tensors": []}
    facts |= {"cache_kinds": [], "cache_layers": 1, "draft": None}
    workers = [facts | {"allocated_bytes": size, "reserved_bytes": size} for size in sizes]
    reports = [{"rank": rank, "ranks": 2, "engine": described([worker])} for rank, worker in enumerate(workers)]
    (tmp_path / ENGINE_INFO).write_text("\n".join(json.dumps(report, default=lambda _: "") for report in reports))
    recorder = Recorder(tmp_path, new_manifest("command", "c", None))
    assert note_engine(recorder) == 1
    for engine in described(workers), recorder.manifest["engine"]:
        assert (engine["allocated_bytes"], engine["reserved_bytes"]) == (summed, summed)
        assert type(engine["allocated_bytes"]) is type(summed)


def test_each_replica_gets_its_workers_gpus_and_the_final_size_of_its_cache(tmp_path):
    def worker(engine_id, rank, gpu, replica=None):
        model = dict.fromkeys(("name", "dtype", "quantization", "weight_bytes"))
        engine = {"model": model, "gpu_uuids": [gpu], "cache": {"blocks": 900}, "options": {}}
        engine |= dict.fromkeys(("allocated_bytes", "reserved_bytes"))
        return {"engine_id": engine_id, "rank": rank, "ranks": 2, "replica": replica, "engine": engine}

    lines = [worker("a", 1, "w"), worker("b", 0, "x", 0), worker("a", 0, "y", 1), worker("b", 1, "z")]
    lines += [{"engine_id": name, "cache": {"blocks": blocks}, "options": {}} for name, blocks in (("a", 7), ("b", 8))]
    (tmp_path / ENGINE_INFO).write_text("\n".join(map(json.dumps, lines)))
    recorder = Recorder(tmp_path, new_manifest("command", "c", None))
    assert note_engine(recorder, 5, keep=True) == note_engine(recorder, 5) == 2
    assert [(one["gpu_uuids"], one["cache"]) for one in recorder.manifest["replicas"]] == [
        (["x", "z"], {"blocks": 8}),
        (["w", "y"], {"blocks": 7}),
    ]
    assert recorder.manifest["engine"]["gpu_uuids"] == ["w", "x", "y", "z"]
    assert recorder.manifest["engine"]["cache"]["blocks"] in (7, 8)


def test_what_the_hook_says_in_the_servers_output_is_a_warning_on_the_first_screen(tmp_path):
    code = "import os, sys; from harness.steplog.faults import complain; complain('No steps.'); "
    server = (sys.executable, "-c", code + "os.execv(sys.argv[1], sys.argv[1:])", *COMMAND, "--port", "{port}")
    flags = ("--concurrency", 2, "--requests", 4, "--prompt-tokens", 20, "--output-tokens", 3, "--warmup", 0)
    done = harness("load", *flags, "-o", tmp_path, "--", *server, env={"PYTHONPATH": str(ROOT)})
    assert "Warning: No steps." in done.stdout + done.stderr
