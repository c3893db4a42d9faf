"""The one rule for `--require-slo`, in every command that has it."""

from collections.abc import Sequence

from harness.analysis.base import numbers
from harness.analysis.base.bounds import share_between
from harness.analysis.base.errors import UsageError
from harness.analysis.base.text import listed
from harness.analysis.runfolder.load import RecordedSlo
from harness.analysis.schema.comparison import EXIT_STATUSES, GateStatus, SloCheck
from harness.analysis.schema.serving import Load, wanted_share
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.watch import Period
from harness.analysis.serving.capacity import capacities, has_missed, overruled_loads
from harness.analysis.serving.workloads import by_workload

_MOST_NAMED = 5


def need_slo(slo: object) -> None:
    """A command calls this before its long work, where it knows its SLO by then."""
    if not slo:
        raise UsageError(
            "--require-slo needs a load run with an SLO.",
            "Give `harness load` or `harness analyze` one, as in --slo ttft=200,tpot=20.",
        )


def check_run(summary: Summary) -> SloCheck:
    """Of a whole run, or of the loads that were chosen from it."""
    need_slo(summary["slo"])
    assert summary["run"], "it has an SLO, but no run"
    entries = summary["run"]["load"]["loads"]
    not_run = [entry["name"] for entry in entries if entry["status"] == "pending"]
    shows_all = len(summary["loads"]) + len(not_run) == len(entries)
    return check_slo(summary["loads"], summary["slo"], not_run if shows_all else ())


def check_slo(loads: Sequence[Load], slo: RecordedSlo | None, not_run: Sequence[str] = ()) -> SloCheck:
    """The loads were judged by an SLO. A search's probes are meant to miss, so they count only if no rate held."""
    overruled = overruled_loads(loads)
    counted = [load for load in loads if not load["probe"] and load["name"] not in overruled]
    counted += _lowest_probes_of_failed_searches(loads)
    missed = [load for load in counted if has_missed(load) and not load["client_limited"]]
    if missed:
        named = listed([f"{load['name']} ({how_it_missed(load, slo)})" for load in missed], _MOST_NAMED)
        return _result("tripped", f"Failed: the SLO was missed at {named}.", missed)

    doubts = [f"{load['name']} {doubt}" for load in counted if (doubt := _doubt(load))]
    doubts += [f"{name} did not run" for name in not_run]
    if not doubts and not any(load["meets_slo"] for load in loads):
        doubts = ["no load finished"]
    if doubts:
        message = f"Undecided: whether the SLO is met cannot be told, since {listed(doubts, _MOST_NAMED)}."
        return _result("undecided", message)
    but_probes = " but the search's probes" if any(load["probe"] and has_missed(load) for load in loads) else ""
    message = f"Passed: no load{but_probes} missed the SLO."
    if brief := [load["name"] for load in counted if load["rate"] and load["sustained"] is None]:
        message += f" But {listed(brief, _MOST_NAMED)} was too short to show that the server sustains it."
    return _result("passed", message)


def how_it_missed(load: Load, slo: RecordedSlo | None) -> str:
    if load["meets_slo"]:
        return "its queue kept growing"
    return f"{shown_share(load, slo).text} within it"


def shown_share(row: Load | Period, slo: RecordedSlo | None, *, with_interval: bool = False) -> numbers.Number:
    """Its share within the SLO, rounded so that it agrees with its verdict."""
    low, high, wanted = row["slo_share_low"], row["slo_share_high"], wanted_share(slo)
    if row["basis"] == "metrics":
        return share_between(low, high, wanted)
    return numbers.share_interval(row["slo_share"], low if with_interval else None, high, wanted)


def _lowest_probes_of_failed_searches(loads: Sequence[Load]) -> list[Load]:
    groups = by_workload(load for load in loads if load["probe"])
    failed = [each["workload"] for each in capacities(loads) if not each["rate"] and each["workload"] in groups]
    return [min(reversed(groups[workload]), key=lambda load: load["rate"] or 0) for workload in failed]


def _doubt(load: Load) -> str | None:
    if has_missed(load):
        return "was held back by the client"
    if load["meets_slo"] is None and load["basis"] == "metrics":
        return "has metrics that do not show it"
    if load["meets_slo"] is None:
        return "has an unknown TPOT" if load["tpot_unknown"] else "was cut short"
    return None


def _result(status: GateStatus, message: str, missed: Sequence[Load] = ()) -> SloCheck:
    names = [load["name"] for load in missed]
    return SloCheck(status=status, exit_status=EXIT_STATUSES[status], missed=names, message=message)
