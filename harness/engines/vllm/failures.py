"""Why vLLM failed. The cause is in its engine process, and reaches ours only as "see above", so we read the log."""

import os
import re
import time
from pathlib import Path

from harness.analysis.base.errors import HarnessError
from harness.analysis.roofline.shapes import shape_names
from harness.analysis.runfolder.files import WORKLOAD_LOG
from harness.engines.scheduled import OUT_OF_MEMORY
from harness.environment import RUN_DIR

# vLLM logs harmless tracebacks too, such as those of optional imports. These phrases come before a fatal one.
_FATAL = re.compile(r"failed to start|fatal error|hit an exception|RayWorkerProc failed")
_ERROR_LINE = re.compile(r"(?:\] |^)(?:\w+\.)*(\w*(?:Error|Exception): \S.*)", re.MULTILINE)
_LOG_DELAY_S = 0.5  # the launcher copies our output to the log
_REMEDIES = (
    ("trust_remote_code", "If you trust the model's own code, add --trust-remote-code."),
    ("Free memory on device", "Free the GPU, or lower vllm.gpu_memory_utilization."),
    ("max seq len|max_model_len", "Set vllm.max_model_len to what the model and its KV cache can hold."),
    (
        f"No available memory|{OUT_OF_MEMORY.pattern}",
        "Free the GPU, raise vllm.gpu_memory_utilization, or use more GPUs with vllm.tensor_parallel_size.",
    ),
    ("nsight is not installed", "Ray runs `nsys` by that name: put it on the PATH of every machine."),
    ("unexpected keyword argument", "Check the names in vllm.args against the arguments of vllm.LLM."),
    (
        "OSError|Invalid repository",
        f"Check the name and the network, set HF_TOKEN for a gated model, or use one of {', '.join(shape_names())}.",
    ),
)


def run_folder() -> Path | None:
    folder = os.environ.get(RUN_DIR)
    return Path(folder) if folder else None


class EngineLog:
    """What vLLM's processes print from now on."""

    def __init__(self) -> None:
        folder = run_folder()
        self._path = folder / WORKLOAD_LOG if folder else None
        self._start = self._path.stat().st_size if self._path and self._path.exists() else 0

    def cause(self, error: Exception) -> str:
        """The log's first fatal error if `error` only points there, else `error` itself. One line."""
        said = f"{type(error).__name__}: {error}"
        if re.search(r"see .*(root cause|above)", said, re.I) and (first := _ERROR_LINE.search(self._since_fatal())):
            said = first[1]
        return " ".join(said.split())[:600].rstrip(".")

    def _since_fatal(self) -> str:
        if not self._path or not self._path.exists():
            return ""
        time.sleep(_LOG_DELAY_S)
        with self._path.open("rb") as file:
            file.seek(self._start)
            text = file.read().decode(errors="replace")
        return text[fatal.end() :] if (fatal := _FATAL.search(text)) else ""


def is_out_of_memory(cause: str) -> bool:
    return bool(OUT_OF_MEMORY.search(cause))


def cannot_start(model: str, cause: str) -> HarnessError:
    remedies = (remedy for sign, remedy in _REMEDIES if re.search(sign, cause))
    return HarnessError(
        f"vLLM cannot load {model}: {cause}.",
        next(remedies, f"Check the profile's vllm settings; {WORKLOAD_LOG} has vLLM's output."),
    )
