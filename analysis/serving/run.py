"""From a load run's evidence to its analysis: requests, their steps, the fitted costs, then each load."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from harness.analysis.base.errors import UsageError
from harness.analysis.energy.align import clock_ahead_s
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import Evidence
from harness.analysis.runfolder.load import LoadEntry, RecordedLoadSettings
from harness.analysis.runfolder.load_requests import as_columns
from harness.analysis.runfolder.manifest import Manifest, is_watched, limits_of, overlaps_steps
from harness.analysis.runfolder.replicas import replicas_at, with_replicas
from harness.analysis.schema.serving import Slo
from harness.analysis.serving.cache.figures import CacheAnalyst
from harness.analysis.serving.cache.older import with_sharing
from harness.analysis.serving.capacity import capacities
from harness.analysis.serving.figures import LoadAnalyst
from harness.analysis.serving.joules import Ledger
from harness.analysis.serving.logged_requests import logged_requests
from harness.analysis.serving.notices import load_notices
from harness.analysis.serving.replicas import ServedSteps, join_replicas
from harness.analysis.serving.request_results import RequestColumns
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.results import ServingAnalysis
from harness.analysis.serving.steps import MatchedLog
from harness.analysis.serving.unrecorded_drafts import with_estimated_outcomes
from harness.analysis.serving.watched.run import analyze_metrics
from harness.analysis.serving.watched_loads import WatchedLoad
from harness.analysis.serving.weights_read import possible_routings

_MEANT_IN_CALIBRATION = ("short_load", "prefix_cache_hits")


def analyze_loads(evidence: Evidence, run: Manifest, *, brief: bool = False) -> ServingAnalysis:
    """Where the evidence has no client's requests, they are taken from the server's steps.

    `brief` is enough to fit a model to: it leaves out the causes, ITL, the pairing and the joules.
    """
    slo = _slo(evidence.inputs.options, run["load"]["settings"])
    if is_watched(run):
        return _of_watch(evidence, run, slo, brief=brief)
    ran = [entry for entry in run["load"]["loads"] if entry["status"] != "pending"]
    table, step_logs = _requests(evidence, run, ran)
    from_client = evidence.load_requests is not None
    timed = [TimedRequests.of(entry, table, from_client=from_client, folder=evidence.inputs.folder) for entry in ran]
    return _of_requests(evidence, run, slo, table, timed, step_logs, brief=brief)


def _of_watch(evidence: Evidence, run: Manifest, slo: Slo | None, *, brief: bool) -> ServingAnalysis:
    def analyze(timed: TimedRequests, step_logs: Mapping[int, MatchedLog]) -> ServingAnalysis:
        logged = with_replicas(run, step_logs)
        return _of_requests(evidence, logged, slo, timed.table, [timed], step_logs, brief=brief or not step_logs)

    watch, inputs = analyze_metrics(evidence, run, slo), evidence.inputs
    no_requests = _of_requests(evidence, run, slo, as_columns([]), [], {}, brief=True)
    of_metrics = replace(no_requests, watch=watch, warnings=watch.warnings)
    assert inputs.folder
    return WatchedLoad(inputs.folder, run, inputs.options.prices, watch, analyze).analysis(of_metrics, brief=brief)


def _of_requests(
    evidence: Evidence,
    run: Manifest,
    slo: Slo | None,
    table: pd.DataFrame,
    timed: Sequence[TimedRequests],
    step_logs: Mapping[int, MatchedLog],
    *,
    brief: bool,
) -> ServingAnalysis:
    options, entries = evidence.inputs.options, run["load"]["loads"]
    replicas = [len(replicas_at(run, evidence.inputs.folder, requests.origin_ns)) for requests in timed]
    joined = [join_replicas(requests, step_logs, count) for requests, count in zip(timed, replicas, strict=True)]
    ledger = None if brief or not timed else _ledger(evidence, run, timed, joined)

    columns = RequestColumns(len(table))
    cost_model = ledger.cost_model() if ledger else None
    predicted_price = evidence.prediction.get("prefill_price") if evidence.prediction else None
    caches = CacheAnalyst(limits_of(run["engine"]), joined, cost_model, predicted_price)
    analyst = LoadAnalyst(run, evidence.inputs.folder, slo, options.prices, ledger, columns, caches, brief)
    loads = [analyst.analyze(requests, steps) for requests, steps in zip(timed, joined, strict=True)]
    rows = [load.row for load in loads]
    warnings = load_notices(rows, cost_model, metered=ledger is not None, hooked=bool(step_logs))
    if run["load"]["settings"]["calibrate"]:
        warnings = (notice for notice in warnings if notice["code"] not in _MEANT_IN_CALIBRATION)
    return ServingAnalysis(
        loads=loads,
        load_names={entry["load"]: entry["name"] for entry in entries},
        requests=table,
        request_results=columns.frame(),
        step_logs=step_logs,
        slo=slo,
        capacities=capacities(rows) if slo else [],
        costs=ledger.costs if ledger else None,
        cost_model=cost_model,
        warnings=[*warnings, *analyst.warnings[:1]],
    )


def _slo(options: Options, settings: RecordedLoadSettings) -> Slo | None:
    """New limits replace the run's own, and keep its share unless that is given too."""
    recorded = Slo.from_recorded(settings["slo"]) if settings["slo"] else None
    slo = options.slo or recorded
    if not slo:
        if options.slo_share is not None:
            raise UsageError("--slo-share needs an SLO, and this run has none.", "Add --slo, as in --slo ttft=200.")
        return None
    if options.slo_share is not None:
        return replace(slo, share=options.slo_share)
    if recorded:
        return replace(slo, share=recorded.share)
    return slo


def _requests(
    evidence: Evidence, run: Manifest, entries: Sequence[LoadEntry]
) -> tuple[pd.DataFrame, Mapping[int, MatchedLog]]:
    table = evidence.load_requests
    if table is None:
        return logged_requests(evidence.step_logs, entries)
    table = with_sharing(table, run, entries, evidence.inputs.folder)
    overlaps = overlaps_steps(run["engine"])
    matched = {replica: MatchedLog.by_id(log, table) for replica, log in evidence.step_logs.items()}
    return table, {replica: with_estimated_outcomes(one, table, overlaps=overlaps) for replica, one in matched.items()}


def _ledger(
    evidence: Evidence, run: Manifest, timed: Sequence[TimedRequests], joined: Sequence[ServedSteps | None]
) -> Ledger | None:
    if not (log := evidence.log):
        return None
    routings = possible_routings(run, evidence.inputs.options.diagnosis)
    return Ledger(timed, joined, log, clock_ahead_s(log, evidence.utc_offset_s), evidence.idle_w, routings)
