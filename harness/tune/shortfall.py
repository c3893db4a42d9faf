"""Why a run gives no figures to rank, or not all of them.

The status follows from an error's type, the run's records and other programs' words. Our own messages are only shown.
"""

import errno
import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Self

import pandas as pd

from harness.analysis.base.errors import HarnessError, HostTrouble, ProcessEnded, UsageError
from harness.analysis.base.secrets import redact
from harness.analysis.runfolder.files import WORKLOAD_LOG
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.load_requests import read_requests
from harness.analysis.schema.serving import Load, Slo
from harness.analysis.schema.summary import Cell, Summary
from harness.analysis.schema.tuning import TrialStatus
from harness.analysis.tuning.measure import scored_loads
from harness.analysis.tuning.work import MOST_FAILED_SHARE
from harness.capture.recording import RunFailed
from harness.config.jobs import OutOfMemory
from harness.engines.vllm.failures import is_out_of_memory
from harness.load.server import StartTimedOut

_HOST_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EADDRINUSE)
_HOST_ERROR_LINE = re.compile(f"^.*(?:{'|'.join(map(os.strerror, _HOST_ERRORS))}).*", re.IGNORECASE | re.MULTILINE)
_ROUNDING = 1e-9
_LAST_LINES = 100  # of a log. An error further up was survived
_STOPPING = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)  # sent from outside, unlike a crash's
_ERROR_LINE = re.compile(r"\w*(?:Error|Exception|error): \S.*")
_POINTS_ELSEWHERE = re.compile("[Ss]ee .*(cause|above)")
_WORKER_DIED = "died unexpectedly"  # vLLM's words for a child that ended with no error of its own
_NO_ROOM_FOR_CACHE = re.compile("No available memory|Not enough memory|leave no GPU memory")  # vLLM's, then SGLang's
# An engine's worker logs tracebacks, in which Python puts an error's module before its message.
_OUR_ERROR_LINE = re.compile(r"^harness\.[\w.]+: .*", re.MULTILINE)
# How parsers of arguments and checks of a config refuse. A bare ValueError is not enough: vLLM raises one for a GPU
# that another process has not left yet.
_REFUSAL = re.compile(
    r"error: (argument |unrecognized arguments|ambiguous option|the following arguments|(invalid|unknown) argument: -)"
    r"|Error: (No such option|Invalid value|unknown flag)"
    r"|(Validation|NotImplemented)Error: "
    r"|(Value|Type|Assertion)Error: .*(\bmust\b|[Ii]nvalid|[Uu]nsupported|not support|[Uu]nknown|max seq len|keyword)"
)
_BREAKDOWNS = ("refused", "stream_error", "cut", "timeout", "empty")  # of a request, besides a status of 500 or more


@dataclass(frozen=True)
class Shortfall:
    status: TrialStatus
    message: str
    quoted: str = ""  # another program's words within the message
    ending: str | None = None  # if a process ended too soon: the message without that process's last output
    killed: bool = False  # that process was: by chance, or for the RAM that its setting takes
    refused: bool = False  # the setting or its requests were, and would be again

    @property
    def is_own_fault(self) -> bool:
        """Whether it is surely the setting's doing. Any other failure may pass."""
        return self.status in ("out_of_memory", "dropped") or (self.refused and not self.killed)

    @classmethod
    def of(cls, error: HarnessError | OSError) -> Self:
        """Call this where the error was raised: its cause does not travel to another process."""
        if isinstance(error, OSError):
            return cls("interrupted", redact(str(error)))
        origin = error
        if isinstance(error, RunFailed) and isinstance(error.__cause__, HarnessError):
            origin = error.__cause__
        message = redact(error.cause)
        if _is_ours(error):
            return cls("interrupted", message)
        if isinstance(origin, StartTimedOut):
            return cls("timed_out", message)
        if isinstance(origin, OutOfMemory):
            return cls("out_of_memory", message)
        if isinstance(origin, ProcessEnded):
            killed = any(origin.status in (-number, 128 + number) for number in _STOPPING)
            return cls("failed", message, origin.quoted, origin.ending, killed)
        return cls("failed", message, origin.quoted, refused=isinstance(origin, UsageError))


def _is_ours(error: BaseException) -> bool:
    """Whether it began with the machine or with a request to stop, and so says nothing of the setting."""
    if isinstance(error, HostTrouble | KeyboardInterrupt):
        return True
    if isinstance(error, OSError):
        return error.errno in _HOST_ERRORS
    if isinstance(error, RunFailed) and isinstance(error.__cause__, OSError):
        return True
    return error.__cause__ is not None and _is_ours(error.__cause__)


def unfinished(summary: Summary) -> Shortfall | None:
    """A run that ended well may still lack a load or a cell, and then its figures are not like the others'."""
    for cell in summary["cells"]:
        if cell["status"] != "done":
            return _of_cell(cell)
    for load in summary["loads"]:
        if load["probe"]:
            continue
        if _lost_too_many(load, has_slo=bool(summary["slo"])):
            return _of_failed_requests(load)
        if load["error"]:
            return Shortfall("dropped", load["error"])
    return None


def explained(failure: Shortfall, folder: Path, summary: Summary | None) -> Shortfall:
    """What the run's folder adds to a failure. A process's last lines often only point to an error further up."""
    log = _read_log(folder)
    for line in _ERROR_LINE.findall(_without_our_errors(log)):
        if is_out_of_memory(line) or _NO_ROOM_FOR_CACHE.search(line):
            return Shortfall("out_of_memory", line)
    last_words = [*log.splitlines()[-_LAST_LINES:], failure.quoted, *_errors_of_cells(RunFolder(folder))]
    if troubles := _HOST_ERROR_LINE.findall("\n".join(last_words)):
        return Shortfall("interrupted", troubles[-1])
    if _WORKER_DIED in log and not _ERROR_LINE.search(log.partition(_WORKER_DIED)[0]):
        failure = replace(failure, killed=True)
    causes = [line for line in _ERROR_LINE.findall(log) if not _POINTS_ELSEWHERE.search(line)]
    if _is_refusal(causes, folder, summary):
        failure = replace(failure, refused=True)
    if failure.ending and causes:
        return Shortfall("failed", f"{failure.ending} {causes[-1]}", killed=failure.killed, refused=failure.refused)
    their_words = [_without_our_errors(failure.quoted), *_refusals_of_all(summary)]
    if any(map(is_out_of_memory, their_words)) or _no_cell_fitted(RunFolder(folder)):
        return replace(failure, status="out_of_memory")
    return failure


def telling_breakdown(folder: Path, summary: Summary, slo: Slo | None) -> str | None:
    """The errors of a server that went on, if but for them the run could have won."""
    loads = scored_loads(summary)
    if not slo or not any(load["failed"] for load in loads):  # without an SLO, as many errors as matter fail the run
        return None
    found = None
    for load, failed in zip(loads, _failed_requests(folder, summary, loads), strict=True):
        broken = int(_is_breakdown(failed).sum())
        share = broken / max(load["sent"] - int((failed["failure"] == "cancelled").sum()), 1)
        if load["slo_share"] is not None and load["slo_share"] + share < slo.share - _ROUNDING:
            return None
        if broken and (load["meets_slo"] is False or share > MOST_FAILED_SHARE):
            found = _of_failed_requests(load).message
    return found


def _is_refusal(causes: Sequence[str], folder: Path, summary: Summary | None) -> bool:
    """Of the command, by the last error in the log; or of requests, by a server that did not break."""
    loads = summary["loads"] if summary else []
    if not summary or not any(load["sent"] for load in loads):
        return bool(causes and _REFUSAL.match(causes[-1]))
    failed = pd.concat(_failed_requests(folder, summary, loads))
    return bool((failed["http_status"] >= HTTPStatus.BAD_REQUEST).any()) and not _is_breakdown(failed).any()


def _failed_requests(folder: Path, summary: Summary, loads: Sequence[Load]) -> list[pd.DataFrame]:
    """Of each load."""
    assert summary["run"], "a load is part of a run"
    numbers = {entry["name"]: entry["load"] for entry in summary["run"]["load"]["loads"]}
    requests = read_requests(folder)
    failed = requests[(requests["stage"] == "timed") & requests["failure"].notna()]
    return [failed[failed["load"] == numbers[load["name"]]] for load in loads]


def _is_breakdown(failed: pd.DataFrame) -> "pd.Series[bool]":
    return failed["failure"].isin(_BREAKDOWNS) | (failed["http_status"].fillna(0) >= HTTPStatus.INTERNAL_SERVER_ERROR)


def _of_cell(cell: Cell) -> Shortfall:
    message = cell["error"] or cell["status"]
    if cell["status"] == "out_of_memory":
        return Shortfall("out_of_memory", message)
    return Shortfall("failed", message)


def _lost_too_many(load: Load, *, has_slo: bool) -> bool:
    """Under an SLO, failures are misses. Without one, a server could win by refusing its work."""
    if not load["completed"]:
        return True
    return not has_slo and load["failed"] > MOST_FAILED_SHARE * load["sent"]


def _of_failed_requests(load: Load) -> Shortfall:
    counted = f"{load['failed']:,} of {load['sent']:,} requests failed at {load['name']}"
    if not load["failures"]:
        return Shortfall("failed", f"{counted}.")
    commonest = load["failures"][0]
    message = f"{counted} ({commonest['cause']}: {commonest['example']})."
    if commonest["cause"] == "client":
        return Shortfall("interrupted", message)
    if commonest["cause"] == "timeout":
        return Shortfall("timed_out", message)
    return Shortfall("failed", message, quoted=commonest["example"] or "")


def _read_log(folder: Path) -> str:
    log = folder / WORKLOAD_LOG
    return log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""


def _without_our_errors(output: str) -> str:
    return _OUR_ERROR_LINE.sub("", output)


def _refusals_of_all(summary: Summary | None) -> list[str]:
    """What the server answered, if it completed no request at all."""
    if not summary or any(load["completed"] for load in summary["loads"]):
        return []
    return [failure["example"] or "" for load in summary["loads"] for failure in load["failures"]]


def _errors_of_cells(folder: RunFolder) -> list[str]:
    """They quote the engine."""
    return [cell["error"] or "" for cell in folder.read_manifest()["cells"]] if folder.exists() else []


def _no_cell_fitted(folder: RunFolder) -> bool:
    """Such a run measured nothing, and so has no summary."""
    if not folder.exists():
        return False
    statuses = {cell["timed"] for cell in folder.read_manifest()["cells"]}
    return statuses == {"out_of_memory"}
