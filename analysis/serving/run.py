"""From a load run's evidence to its part of the summary."""

from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.base.errors import HarnessError, Notice, UsageError
from harness.analysis.base.stats import ratio
from harness.analysis.energy.align import clock_ahead_s
from harness.analysis.energy.money import cost
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import Evidence
from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.load import RecordedLoadSettings, RecordedSlo
from harness.analysis.runfolder.load_requests import read_chunks
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.schema.options import Prices
from harness.analysis.schema.serving import TIME_CAUSES, Load, Percentiles, RequestResult, Serving, Slo
from harness.analysis.serving import causes, client, scatter
from harness.analysis.serving.capacity import capacity, rate_outcomes
from harness.analysis.serving.holdups import load_steps
from harness.analysis.serving.joules import Ledger, RequestJoules, unknown_load_energy
from harness.analysis.serving.notices import load_notices
from harness.analysis.serving.percentiles import between_tokens, over_arrivals
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.slowest import NO_CAUSE, Slowness, Splits, misses, slowest, slowness
from harness.analysis.serving.steps import JoinedSteps, covers, join_steps


def analyze_loads(evidence: Evidence, run: Manifest, warnings: list[Notice]) -> Serving:
    """Adds its warnings, and sets `evidence.request_results`."""
    table, step_log, options = evidence.load_requests, evidence.step_log, evidence.inputs.options
    assert table is not None
    settings = run["load"]["settings"]
    every = [TimedRequests.of(entry, table) for entry in run["load"]["loads"] if entry["status"] != "pending"]
    steps = [join_steps(timed, step_log) if step_log and covers(step_log, timed) else None for timed in every]
    log = evidence.log
    ledger = Ledger(every, steps, log, clock_ahead_s(log, evidence.utc_offset_s), evidence.idle_w) if log else None
    analyst = _Analyst(evidence, run, _slo(options, settings), options.prices, ledger, len(table))
    loads = [analyst.load(timed, own) for timed, own in zip(every, steps, strict=True)]
    evidence.request_results = analyst.results()
    model, slo = ledger.cost_model() if ledger else None, analyst.slo
    warnings += load_notices(loads, model, metered=bool(log), hooked=bool(step_log))
    warnings += analyst.warnings[:1]
    return Serving(
        loads=loads,
        slo=cast(RecordedSlo, asdict(slo)) if slo else None,
        capacity=capacity(rated) if slo and (rated := rate_outcomes(loads)) else None,
        cost_model=model,
    )


def _slo(options: Options, settings: RecordedLoadSettings) -> Slo | None:
    """New limits replace the run's own, and keep its share unless that is given too."""
    recorded = Slo(**settings["slo"]) if settings["slo"] else None
    slo = options.slo or recorded
    if not slo:
        if options.slo_share is not None:
            raise UsageError("--slo-share needs an SLO, and this run has none.", "Add --slo, as in --slo ttft=200.")
        return None
    return replace(slo, share=(recorded or slo).share if options.slo_share is None else options.slo_share)


class _Analyst:
    """Describes one load at a time, and gathers the results of their requests."""

    def __init__(
        self, evidence: Evidence, run: Manifest, slo: Slo | None, prices: Prices, ledger: Ledger | None, rows: int
    ) -> None:
        self.slo, self._prices, self._ledger, self._run, self._rows = slo, prices, ledger, run, rows
        self._folder = evidence.inputs.folder
        self.warnings: list[Notice] = []
        self._columns: dict[str, NDArray[Any]] = {}

    def load(self, timed: TimedRequests, steps: JoinedSteps | None) -> Load:
        entry, done, latencies, slo = timed.entry, timed.completed, timed.latencies, self.slo
        splits = _splits(timed, steps) if steps else None
        judged, slow = client.judge(timed, slo) if slo else None, slowness(timed, slo, splits)
        energy, joules = self._ledger.account(timed) if self._ledger else (unknown_load_energy(), None)
        prompts, duration_s = timed.numbers("prompt_tokens")[done].sum(), timed.duration_s or None
        prompt_tokens = int(prompts) if np.isfinite(prompts) else None
        output_tokens = int(timed.numbers("output_tokens")[done].sum())
        load = Load(
            name=entry["name"],
            rate=entry["rate"],
            concurrency=entry["concurrency"],
            speed=entry["speed"],
            probe=entry["probe"],
            status=entry["status"],
            error=entry["error"],
            duration_s=duration_s,
            sent=len(timed),
            completed=int(done.sum()),
            failed=int((~done).sum()),
            failures=client.failures(timed),
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            tokens_estimated=bool(timed.column("estimated")[done].any()),
            cached_share=client.cached_share(timed, steps.cached_tokens if steps else None),
            requests_per_s=ratio(int(done.sum()), duration_s),
            tokens_per_s=ratio(output_tokens, duration_s),
            tokens_per_s_error=scatter.throughput_error(timed),
            input_tokens_per_s=ratio(prompt_tokens, duration_s),
            ttft_ms=over_arrivals(latencies.ttft_ms),
            tpot_ms=over_arrivals(latencies.tpot_ms),
            itl_ms=self._itl(timed),
            itl_estimated=bool((timed.column("chunks_spread") | timed.column("estimated"))[done].any()),
            e2e_ms=over_arrivals(latencies.e2e_ms),
            send_lag_ms=over_arrivals(1e3 * (timed.seconds("sent") - timed.seconds("planned"))),
            completed_share_error=scatter.share_error(done),
            slo_share=ratio(int(judged.within.sum()), int(judged.counted.sum())) if judged else None,
            slo_share_error=scatter.share_error(judged.within[judged.counted]) if judged else None,
            meets_slo=judged.meets_slo if judged else None,
            goodput_per_s=ratio(int(judged.within.sum()), duration_s) if judged else None,
            misses=misses(timed, slo, judged, slow) if slo and judged else None,
            queue_growing=client.is_queue_growing(timed),
            client_limited=client.is_client_limited(timed, slo),
            **energy,
            **cost(self._prices, self._run, ratio(output_tokens, duration_s), energy["j_per_output_token"]),
            client=entry["client"],
            server=entry["metrics"],
            ttft_split=causes.as_split(splits.ttft_ms) if splits else None,
            e2e_split=causes.as_split(splits.e2e_ms) if splits else None,
            steps=load_steps(timed, splits, self._run["engine"]) if splits else None,
            slowest=slowest(timed, slow, splits, joules.energy_j if joules else None),
        )
        parts_ms = splits.e2e_ms if splits else None
        del splits  # a million requests' are 48 MB more
        self._keep(timed, judged, slow, parts_ms, joules)
        return load

    def _itl(self, timed: TimedRequests) -> Percentiles | None:
        assert self._folder
        streams = timed.table[["first_chunk", "chunks"]].iloc[timed.rows[timed.completed]]
        try:
            return between_tokens(read_chunks(self._folder, streams), int((streams["chunks"] > 1).sum()))
        except HarnessError as error:
            self.warnings.append(Notice(code="chunks_unusable", message=f"ITL is unknown. {error}"))
            return None

    def _keep(
        self,
        timed: TimedRequests,
        judged: client.SloOutcome | None,
        slow: Slowness,
        parts_ms: Floats | None,
        joules: RequestJoules | None,
    ) -> None:
        def put(name: str, values: NDArray[Any]) -> None:
            if name not in self._columns:
                self._columns[name] = np.full(self._rows, np.nan)
            self._columns[name][timed.rows] = values

        for name in ("ttft_ms", "tpot_ms", "e2e_ms"):
            put(name, getattr(timed.latencies, name))
        if judged:
            put("met_slo", np.where(judged.counted, judged.within, np.nan))
            put("cause", np.where(judged.within, NO_CAUSE, slow.cause))
        if parts_ms is not None:
            for cause, part_ms in zip(TIME_CAUSES, parts_ms.T, strict=True):
                put(f"{cause}_ms", part_ms)
        if joules:
            put("energy_j", joules.energy_j)
            put("energy_low_j", np.maximum(joules.energy_j - joules.margin_j, 0))
            put("energy_high_j", joules.energy_j + joules.margin_j)
            put("with_idle_j", joules.energy_j + joules.idle_share_j)

    def results(self) -> pd.DataFrame:
        unknown = np.full(self._rows, np.nan)
        columns: dict[str, Any] = {name: self._columns.get(name, unknown) for name in RequestResult.__annotations__}
        columns["met_slo"] = pd.arrays.BooleanArray(columns["met_slo"] == 1, np.isnan(columns["met_slo"]))
        codes = np.nan_to_num(columns["cause"], nan=NO_CAUSE).astype(np.int8)
        columns["cause"] = pd.Categorical.from_codes(codes, pd.Index(TIME_CAUSES))
        return pd.DataFrame(columns, copy=False)


def _splits(timed: TimedRequests, steps: JoinedSteps) -> Splits:
    planned_s = np.where(timed.completed, timed.seconds("planned"), np.nan)
    first_ms = causes.split_ms(steps, planned_s, timed.seconds("first"), first_token=True)
    return Splits(steps, first_ms, causes.split_ms(steps, planned_s, timed.seconds("last"), first_token=False))
