"""Traces Ray's workers by starting each under its own nsys."""

import contextlib
import os
import shlex
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import HarnessError, Notice
from harness.environment import RAY_REPORTS
from harness.launch.reports import copy_privately

# vLLM's own flags leave NVTX out, so its reports would have no phases.
_FLAGS = ("--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "--cuda-graph-trace=node")
# vLLM kills its Ray workers, so a report must be written while they live: when the capture ends.
_WINDOW_FLAGS = ("--capture-range=cudaProfilerApi", "--capture-range-end=stop")
_REPORT_WAIT_S = 300.0
_POLL_S = 1.0
_REPORT_FOLDERS = "session_*/logs/nsight"


def traced_environment(runtime_env: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Ray's own `nsight` option would run the first `python` on the PATH, which need not have vLLM, or exist.

    vLLM needs the same environment on every machine, so a worker gets this process's python, unless the user gave one.
    """
    from ray._private.worker import global_worker

    report = Path(global_worker.node.get_logs_dir_path(), "nsight", f"{prefix}.%h.%p")  # nsys puts in host and process
    nsys = shlex.join(["nsys", "profile", *_FLAGS, *_WINDOW_FLAGS, f"--output={report}"])
    python = runtime_env.get("py_executable") or shlex.quote(sys.executable)
    untraced = {key: value for key, value in runtime_env.items() if key != "nsight"}
    return {**untraced, "py_executable": f"{nsys} {python}"}


def extend_nsight_option(prefix: str) -> None:
    """Runs in vLLM's engine process, before it starts the workers, and in each worker."""
    from vllm.v1.executor.ray_executor_v2 import RayExecutorV2

    from harness.engines.vllm.layout import require

    _close_report_folders()
    require(RayExecutorV2, "_build_runtime_env")
    build = RayExecutorV2._build_runtime_env
    RayExecutorV2._build_runtime_env = lambda executor: traced_environment(build(executor), prefix)


def _ray_root() -> Path:
    return Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()) / "ray"


def _close_report_folders() -> None:
    """nsys makes a report readable by all. Ray has made its folder by the time that a worker runs."""
    for folder in _ray_root().glob(_REPORT_FOLDERS):
        with contextlib.suppress(OSError):
            if folder.stat().st_uid == os.getuid():
                folder.chmod(0o700)


class RayReports:
    """Ray leaves each report in its session's log folder, on the worker's own machine."""

    def __init__(self) -> None:
        self.prefix = f"trace.ray-{uuid.uuid4().hex[:8]}"
        os.environ[RAY_REPORTS] = self.prefix

    def left_behind(self, remote_workers: int) -> Notice:
        message = (
            f"The reports of {remote_workers} Ray workers stay on their machines, so their kernels are missing. "
            f"Copy {self.prefix}.*.nsys-rep from logs/nsight in each Ray session folder, and give all the reports to "
            "harness analyze."
        )
        return Notice(code="ray_reports_missing", message=message)

    def collect(self, folder: Path, local_workers: int) -> None:
        """Copy the reports of this machine's workers into the run folder."""
        reports = self._wait_for(local_workers)
        for report in reports:
            copy_privately(report, folder)
            with contextlib.suppress(OSError):  # the cluster may be another user's
                report.chmod(0o600)
        if len(reports) < local_workers:
            raise HarnessError(
                f"Only {len(reports)} of {local_workers} Ray workers' reports, {self.prefix}.*.nsys-rep, were found.",
                "If Ray's session folder is not in the default place, set RAY_TMPDIR.",
            )

    def _wait_for(self, count: int) -> list[Path]:
        """nsys writes in the background, so a report is whole once it has stopped growing."""
        deadline, before = time.monotonic() + _REPORT_WAIT_S, None
        while (sizes := self._sizes()) != before or len(sizes) < count:
            if time.monotonic() > deadline:
                break
            before = sizes
            time.sleep(_POLL_S)
        return sorted(sizes)

    def _sizes(self) -> dict[Path, int]:
        sizes = {}
        for path in _ray_root().glob(f"{_REPORT_FOLDERS}/{self.prefix}.*.nsys-rep"):
            with contextlib.suppress(OSError):
                sizes[path.resolve()] = path.stat().st_size  # session_latest is a link to one of the others
        return sizes
