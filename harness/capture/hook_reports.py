"""What the launcher learns from our hook in a vLLM that the user's own command starts: its model, or why it failed."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from harness.analysis.base.errors import Notice
from harness.analysis.runfolder.files import ENGINE_INFO
from harness.analysis.runfolder.manifest import EngineInfo
from harness.capture.recording import Recorder
from harness.engines.sizes import total_bytes

# vLLM puts the same prefix before each line of the traceback. Its first line that is not indented names the error.
_PLUGIN_FAILED = re.compile(
    r"^(.{0,200})Failed to load plugin harness_steps\n(?:.*\n){1,500}?\1(?!Traceback)(\S.*)\n", re.MULTILINE
)
_START_BYTES = 100_000  # vLLM loads its plugins first


@dataclass(frozen=True)
class _Worker:
    """A line that `harness.engines.vllm.install` wrote."""

    rank: int
    ranks: int  # of its engine
    engine: EngineInfo  # as if this were its only worker


def plugin_failure(log: Path, from_byte: int = 0) -> str | None:
    """Why vLLM could not load our plugin, if its output says so. It goes on without it."""
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(from_byte)
        text = file.read(_START_BYTES).decode(errors="replace")
        if "harness_steps" in text and (found := _PLUGIN_FAILED.search(text)):
            return found[2][:300].rstrip(". ")
    return None


def note_engine(recorder: Recorder) -> int:
    """Move what vLLM's workers have said of themselves into the manifest. Returns how many engines they belong to."""
    path, workers = recorder.folder.path / ENGINE_INFO, []
    with contextlib.suppress(OSError, ValueError):  # there is no vLLM, or a kill cut the last line
        for line in path.read_bytes().splitlines():
            workers.append(_Worker(**json.loads(line)))
    path.unlink(missing_ok=True)
    models = {(model["name"], model["dtype"], model["quantization"]) for model in (w.engine["model"] for w in workers)}
    if len(models) > 1:
        message = "The command loaded several models, so none is recorded. Give `harness analyze` one with --model."
        recorder.warn([Notice(code="several_models", message=message)])
    elif workers:
        recorder.manifest["engine"] = _joined(workers)
    return sum(worker.rank == 0 for worker in workers)


def _joined(workers: list[_Worker]) -> EngineInfo:
    """Sizes are one engine's, and unknown if some of its workers are on other machines."""
    parts = list({worker.rank: worker.engine for worker in workers}.values())
    engine, ranks = parts[0], workers[0].ranks
    engine["gpu_uuids"] = list(dict.fromkeys(uuid for worker in workers for uuid in worker.engine["gpu_uuids"] or ()))
    if ranks > 1:
        parts = parts if len(parts) == ranks else []
        engine["model"]["parameters"] = None  # ranks repeat some
        engine["model"]["weight_bytes"] = total_bytes([part["model"]["weight_bytes"] for part in parts])
        engine["allocated_bytes"] = total_bytes([part["allocated_bytes"] for part in parts])
        engine["reserved_bytes"] = total_bytes([part["reserved_bytes"] for part in parts])
    return engine
