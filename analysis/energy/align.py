"""Matches a power log to a trace: which of its GPUs ran the work, and how its clock relates to Unix time."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.energy.estimator.readings import readings_of
from harness.analysis.powerlog.model import GpuLog, PowerLog
from harness.analysis.schema.trace import TraceGpu, TraceInfo, used_gpus


def gpus_in_use(log: PowerLog, traces: Sequence[TraceInfo]) -> tuple[PowerLog, list[Notice]]:
    """The log cut down to the GPUs that ran kernels."""
    used = used_gpus(traces)
    if not used:
        return log, []
    found = {id(match): match for gpu in used if (match := _match(gpu, log.gpus))}
    wanted = ", ".join(gpu["uuid"] or f"GPU {gpu['id']}" for gpu in used)
    logged = ", ".join(gpu.uuid or f"GPU {gpu.gpu}" for gpu in log.gpus)
    if not found:
        raise HarnessError(
            f"The trace ran on {wanted}, but {log.path} holds only {logged}.",
            "Give a log of the GPU that ran the work.",
        )
    notices = []
    if len(found) < len(used):
        message = (
            f"Energy counts only {len(found)} of the {len(used)} GPUs in use: the trace ran on {wanted}, and the power "
            f"log holds {logged}. Log all of them."
        )
        notices.append(Notice(code="power_gpus_missing", message=message))
    if len(found) < len(log.gpus) and any(trace["profiler"] == "torch" for trace in traces):
        message = (
            f"A torch trace does not identify its GPUs, so energy is that of the log's GPU "
            f"{', '.join(gpu.gpu for gpu in found.values())}, by number. If the process saw only some GPUs, as with "
            "CUDA_VISIBLE_DEVICES, its numbers differ: give a log of only the GPUs that it used."
        )
        notices.append(Notice(code="power_gpus_by_number", message=message))
    return replace(log, gpus=list(found.values())), notices


def _match(gpu: TraceGpu, logged: Sequence[GpuLog]) -> GpuLog | None:
    if gpu["uuid"] and any(entry.uuid for entry in logged):
        return next((entry for entry in logged if _bare(entry.uuid or "") == _bare(gpu["uuid"])), None)
    if len(logged) == 1:  # a log of one GPU often does not say which
        return logged[0]
    return next((entry for entry in logged if entry.gpu == str(gpu["id"])), None)


def _bare(uuid: str) -> str:
    return uuid.strip().lower().removeprefix("gpu-").replace("-", "")


def clock_ahead_s(log: PowerLog, utc_offset_s: int | None) -> float:
    """How far the log's times are ahead of Unix time. Zoneless dates are in the zone of the machine that ran."""
    if log.clock == "none":
        raise HarnessError(
            f"{log.path} has no times, so it cannot be aligned with the steps.",
            "Record a log with timestamps, as `harness power -- COMMAND` does. `harness power LOG` gives its total.",
        )
    return (utc_offset_s or 0) if log.clock == "local" else 0


def require_overlap(log: PowerLog, ahead_s: float, start_s: float, end_s: float) -> None:
    """Refuse a log that has no sample between the trace's start and end, which are Unix times."""
    stamps = [time_s for gpu in log.gpus if len(time_s := readings_of(gpu).time_s)]
    if not stamps:
        raise HarnessError(f"{log.path} has no power reading for the GPUs in use.", "Give another log.")
    first_s, last_s = min(time_s[0] for time_s in stamps) - ahead_s, max(time_s[-1] for time_s in stamps) - ahead_s
    if first_s <= end_s and last_s >= start_s:
        return
    trace = f"the trace runs from {_date(start_s)} to {_date(end_s)}"
    offset = f"a further --power-offset {start_s - first_s:.3f} would make the two start together"
    if log.clock == "relative":
        raise HarnessError(
            f"{log.path} counts from an unknown start, {first_s:.3f} s to {last_s:.3f} s, and {trace}.",
            f"Give the Unix time of the log's zero with --power-offset SECONDS; {offset}.",
        )
    raise HarnessError(
        f"{log.path} does not overlap the trace: the log runs from {_date(first_s)} to {_date(last_s)}, and {trace}.",
        "If it is this run's log, name the zone of its dates with --power-zone, or shift it with "
        f"--power-offset SECONDS; {offset}.",
    )


def _date(unix_s: float) -> str:
    try:
        return f"{datetime.fromtimestamp(0, UTC) + timedelta(seconds=unix_s):%Y-%m-%d %H:%M:%S} UTC"
    except OverflowError:
        return f"Unix time {unix_s:.6g}"
