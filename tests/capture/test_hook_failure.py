"""The cause of a plugin that did not load, from output as vLLM 0.26 writes it."""

from harness.capture.hooked import plugin_failure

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
