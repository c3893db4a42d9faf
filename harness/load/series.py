"""A server that answers, put through a run's loads: first all the timed ones, then a traced window at each."""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.load import LoadEntry, LoadStage
from harness.analysis.runfolder.load_requests import drop_requests, read_requests
from harness.analysis.serving.capacity import RateOutcome
from harness.analysis.serving.client import is_client_limited, judge
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.traffic.arrivals import Traffic
from harness.capture.recording import Recorder
from harness.load import capacity
from harness.load.address import ROUTES, ServerAddress
from harness.load.loading import Loading, Outcomes
from harness.load.metrics import Scraper
from harness.load.plan import Plan
from harness.load.prompts import Writer
from harness.load.sender import Order
from harness.load.senders import Senders
from harness.progress import ProgressDisplay

_SATURATED = 0.8  # of a core; beyond it a process's time stamps run late
_TOO_SHORT_TO_TELL_S = 1.0
_STREAMS_PER_PROCESS, _RATE_PER_PROCESS = 2500, 1000
_RAMP_S = 3.0  # of traffic before a traced window, for the batch to fill
_NSYS_S = 60.0  # traffic to spare, for nsys to start


@dataclass
class LoadSeries:
    plan: Plan
    recorder: Recorder
    address: ServerAddress
    writer: Writer
    senders: Senders
    display: ProgressDisplay
    watch: Callable[[], None]  # raises to end the run
    stop_hopeless: bool
    _processes: int = 1  # that the last load needed
    _tallies: list[Outcomes] = field(default_factory=list)

    def run_timed(self) -> None:
        for load in self._loads:
            if load["status"] != "done":
                self._measure(load)
        if self.plan.settings.find_capacity:
            self._find_capacity()
        if self._tallies and not any(tally.completed for tally in self._tallies):
            last = self._tallies[-1]
            causes = ", ".join(f"{count:,} {cause}" for cause, count in last.failures.most_common())
            raise HarnessError(f"No request completed ({causes}). The last one's error: {last.last_error}")

    def run_traced(self, window: Callable[[LoadEntry], AbstractContextManager[None]]) -> None:
        window_s = self.plan.settings.window_s
        for load in self._loads:
            if load["traced"] == "pending":
                self.display.update(f"Tracing {load['name']}", 0)
                with self._loading(
                    load, "traced", self.plan.traffic.lasting(load, _RAMP_S + window_s + _NSYS_S)
                ) as loading:
                    self._follow_for(loading, min(_RAMP_S, 2 * window_s))
                    with window(load):
                        self._follow_for(loading, window_s)
                load["traced"] = "done"
                self.recorder.save()

    @property
    def _loads(self) -> list[LoadEntry]:
        return self.recorder.manifest["load"]["loads"]

    def _find_capacity(self) -> None:
        outcomes = self._rate_outcomes()
        while sum(load["probe"] for load in self._loads) < capacity.MOST_PROBES:
            if not (rate := capacity.next_rate(outcomes)):
                break
            self._measure(self.plan.add_load(self._loads, rate=rate, probe=True))
            outcomes = self._rate_outcomes()
        if self.plan.settings.nsys:  # the two rates either side of the capacity are the ones worth a trace
            either_side = capacity.bracket(outcomes)
            for load in self._loads:
                if load["rate"] in either_side:
                    load["traced"] = load["traced"] or "pending"

    def _rate_outcomes(self) -> list[RateOutcome]:
        """Each load as the analysis will judge it."""
        table, slo = read_requests(self.recorder.folder.path), self.plan.settings.slo
        assert slo
        outcomes = []
        for load in self._loads:
            if load["rate"]:
                timed = TimedRequests.of(load, table)
                outcomes.append(RateOutcome(load["rate"], judge(timed, slo).meets_slo, is_client_limited(timed, slo)))
        return outcomes

    def _measure(self, load: LoadEntry) -> None:
        """A load that saturates the client is measured again with more processes."""
        settings, most = self.plan.settings, _most_processes()
        expected = int((load["concurrency"] or 0) // _STREAMS_PER_PROCESS + (load["rate"] or 0) // _RATE_PER_PROCESS)
        self._processes = settings.processes or min(max(self._processes, expected), most)
        if settings.warmup:
            self.display.update(f"Warming up for {load['name']}", 0)
            with self._loading(load, "warmup", self.plan.traffic.warmup(load)) as warmup:
                for _ in warmup.follow(self.watch):
                    pass
        while (loading := self._time(load)).elapsed_s > _TOO_SHORT_TO_TELL_S and not settings.processes:
            health = loading.tally.health
            if not health or health["cpu_share"] < _SATURATED or not self._processes == health["processes"] < most:
                break
            self._processes = min(2 * self._processes, most)
            self.display.say(f"{load['name']} was too much for the client: again, with {self._processes} processes.")
            load["status"] = "pending"
            self.recorder.save()
            drop_requests(self.recorder.folder.path, [(load["load"], "timed")])
        tally = loading.tally
        self.display.say(f"{load['name']}: {tally.completed:,} of {tally.ended:,} requests completed.")
        self._tallies.append(tally)

    def _time(self, load: LoadEntry) -> Loading:
        traffic = self.plan.traffic.timed(load)
        loading, scraper = self._loading(load, "timed", traffic), Scraper(self.address)
        load["error"], drained_ns = None, None
        try:
            with scraper, loading:
                for _ in loading.follow(self.watch):
                    self.display.update(f"Loading at {load['name']}", loading.fraction)
                    may_stop = (load["probe"] or self.stop_hopeless) and loading.elapsed_s < traffic.duration_s
                    if may_stop and not drained_ns and loading.hopeless:
                        loading.drain()
                        load["error"], drained_ns = "It was ended early, as it had missed the SLO.", time.time_ns()
            load["status"] = "done"
        except BaseException as error:
            load["status"] = "cut" if loading.tally.ended else "pending"
            load["error"] = (
                error.cause.partition("\n")[0] if isinstance(error, HarnessError) else "The run was stopped."
            )
            raise
        finally:
            tally = loading.tally
            load["start_ns"], load["end_ns"] = loading.start_ns or None, tally.last_end_ns or None
            whole = load["status"] == "done" and not drained_ns and not traffic.concurrency
            planned_end_ns = loading.start_ns + round(traffic.duration_s * 1e9) if whole else 0
            load["arrivals_end_ns"] = max(planned_end_ns, tally.last_planned_ns) or None
            load["metrics"], load["client"] = scraper.result(), tally.health
        self.recorder.save()
        return loading

    def _follow_for(self, loading: Loading, seconds: float) -> None:
        until_s = time.monotonic() + seconds
        for _ in loading.follow(self.watch):
            if time.monotonic() > until_s:
                return

    def _loading(self, load: LoadEntry, stage: LoadStage, traffic: Traffic) -> Loading:
        settings, url = self.plan.settings, self.address.api + ROUTES[self.writer.endpoint]
        salt = secrets.token_hex(6)
        order = Order(load["load"], stage, traffic, self.writer, url, self.address.headers, settings.timeout_s, salt)
        return Loading(self.senders, order, self._processes, self.recorder.folder.path, self.address, settings.slo)


def _most_processes() -> int:
    """Half of the cores, since the server may need the others; but two where there are two."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // 2, min(cores, 2)), 32)
