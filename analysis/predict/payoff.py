"""Whether speculation pays: the same requests are simulated with it and without it, and at other acceptances.

Both servers share one model, so what it gets wrong about both cancels. The interval comes from the server that never
ran: it is simulated again as fast and as slow as its draft's cost, its host and its smaller steps leave open.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from harness.analysis.predict.changes import DRAFT_TOKENS, GivenValue, with_changes
from harness.analysis.predict.margins import FASTER, SLOWER, ErrorSize, least_margin
from harness.analysis.predict.model import ServerModel
from harness.analysis.predict.settings import CannotSimulate, EngineSettings
from harness.analysis.predict.simulation import Simulation, simulate
from harness.analysis.schema.payoff import BreakEven, Payoff, PayoffChange, PayoffVerdict
from harness.analysis.serving.slo import Latencies
from harness.analysis.traffic.arrivals import Traffic

RUN_BOTH = "Send the same traffic to the server without speculation, and `harness compare` the two runs."
_FEWEST_REQUESTS, _MOST_REQUESTS = 300, 2_000
_LIVES = 6  # of a request: the server is empty when a stretch begins
_TOKENS = 100_000  # in the answers of a stretch, unless its server takes longer to fill
_FAITHFUL = 1.5  # a simulation of the load as it ran has a median end-to-end time within this factor of the real one
_REFINEMENTS = 2
_NEAR_SHARE = 0.03


class _Figures(NamedTuple):
    """Logarithms, of means and of sums over the same requests."""

    e2e: float
    tpot: float
    ttft: float
    joules: float  # these two are NaN without a power log
    above_idle: float


class _Gap(NamedTuple):
    """One figure with speculation, less the same without."""

    middle: float
    low: float
    high: float


def unknown_payoff(why: str) -> Payoff:
    return Payoff(
        time="unknown",
        energy="unknown",
        why_unknown=why,
        e2e=None,
        tpot=None,
        ttft=None,
        j_per_token=None,
        j_above_idle=None,
        time_break_even=None,
        energy_break_even=None,
        draft_share=None,
        draft_basis=None,
        kept_graph_tokens=None,
        requests=None,
    )


def requests_to_weigh(latencies: Latencies, duration_s: float, output_tokens: float) -> int:
    """So many from a load's start show it. `output_tokens` is the mean."""
    under_way = float(np.nansum(latencies.e2e_ms)) / 1e3 / duration_s
    enough = min(_FEWEST_REQUESTS, _TOKENS / max(output_tokens, 1))
    return math.ceil(min(max(enough, _LIVES * under_way), _MOST_REQUESTS))


def weigh(model: ServerModel, settings: EngineSettings, traffic: Traffic, real: Latencies | None = None) -> Payoff:
    """`real` are the same requests' measured latencies. Raises HarnessError where it cannot tell."""
    assert model.drafting
    speculating = simulate(model, traffic, settings)
    misfit = _misfit(speculating, real) if real else 0.0
    plain, kept_graph_tokens = _without_speculation(speculating, traffic)
    size = ErrorSize().for_steps_of(plain)
    ends = [simulate(size.model_at(end, model), traffic, plain.settings) for end in (FASTER, SLOWER)]

    span_s = None if traffic.concurrency else max(speculating.duration_s, plain.duration_s)
    own, without = _figures(speculating, span_s), [_figures(one, span_s) for one in (plain, *ends)]
    time_error, power_error = math.hypot(least_margin("e2e_ms"), misfit), size.joules * least_margin("energy_j")
    busy_share = math.exp(without[0].above_idle - without[0].joules)
    errors = _Figures(time_error, time_error, least_margin("ttft_ms"), busy_share * power_error, power_error)
    e2e, tpot, ttft, joules, above_idle = map(_gap, own, zip(*without, strict=True), errors)

    search = _Search(speculating, traffic, span_s)
    return Payoff(
        time=_verdict(e2e),
        energy=_verdict(joules),
        why_unknown=None,
        e2e=_change(e2e),
        tpot=_change(tpot),
        ttft=_change(ttft),
        j_per_token=_change(joules),
        j_above_idle=_change(above_idle),
        time_break_even=search.break_even(lambda figures: figures.e2e - own.e2e, e2e),
        energy_break_even=search.break_even(lambda figures: figures.joules - own.joules, joules),
        draft_share=model.drafting.decode_share if settings.drafts == model.drafting.measured else None,
        draft_basis=model.drafting.basis,
        kept_graph_tokens=kept_graph_tokens,
        requests=len(speculating.requests.first_s),
    )


def _misfit(simulation: Simulation, real: Latencies) -> float:
    miss = abs(math.log(np.nanmedian(simulation.latencies.e2e_ms) / np.nanmedian(real.e2e_ms)))
    if simulation.coverage.unseen or not miss < math.log(_FAITHFUL):
        raise CannotSimulate("A simulation does not reproduce this load's latency.", RUN_BOTH)
    return miss


def _without_speculation(speculating: Simulation, traffic: Traffic) -> tuple[Simulation, int | None]:
    """vLLM then derives smaller graphs. If the run cannot tell of steps outside them, the server keeps its own."""
    settings, plain = speculating.settings, dict[str, GivenValue]({DRAFT_TOKENS: 0})
    simulation = simulate(speculating.model, traffic, with_changes(settings, plain))
    if not simulation.coverage.unseen:
        return simulation, None
    if settings.graph_sizes and not settings.cudagraph_capture_sizes:
        plain["max-cudagraph-capture-size"] = largest = settings.graph_sizes[-1]
        simulation = simulate(speculating.model, traffic, with_changes(settings, plain))
        if not simulation.coverage.unseen:
            return simulation, largest
    raise CannotSimulate("A server without it runs a kind of step that this one never showed.", RUN_BOTH)


def _figures(simulation: Simulation, span_s: float | None) -> _Figures:
    """At a fixed rate a GPU that is done sooner idles on, so joules are all of one span of time."""
    latencies, power, joules = simulation.latencies, simulation.model.power, simulation.energy_j
    sums = [float(np.nansum(each_ms)) for each_ms in (latencies.e2e_ms, latencies.tpot_ms, latencies.ttft_ms)]
    if power and joules:
        above_idle_j = joules - power.idle_w * simulation.duration_s
        sums += [above_idle_j + power.idle_w * (span_s or simulation.duration_s), above_idle_j]
    else:
        sums += [0, 0]
    return _Figures(*(math.log(total) if total > 0 else math.nan for total in sums))


def _gap(own: float, without: Sequence[float], error: float) -> _Gap | None:
    """`without` has the likeliest first."""
    if not math.isfinite(own + sum(without) + error):
        return None
    middle = own - without[0]
    down, up = max(without) - without[0], without[0] - min(without)
    return _Gap(middle, middle - math.hypot(down, error), middle + math.hypot(up, error))


def _change(gap: _Gap | None) -> PayoffChange | None:
    return gap and PayoffChange(change=math.expm1(gap.middle), low=math.expm1(gap.low), high=math.expm1(gap.high))


def _verdict(gap: _Gap | None) -> PayoffVerdict:
    if not gap:
        return "unknown"
    if gap.high < 0:
        return "pays"
    return "costs" if gap.low > 0 else "too_close"


class _Tried(NamedTuple):
    accepted_share: float
    tokens_per_step: float
    figures: _Figures


class _Crossing(NamedTuple):
    accepted_share: float
    tokens_per_step: float


@dataclass
class _Search:
    """Over the share of drafted tokens that hold. The drafts are as many and as long as they were."""

    speculating: Simulation
    traffic: Traffic
    span_s: float | None
    _tried: list[_Tried] = field(default_factory=list)

    def break_even(self, moved: Callable[[_Figures], float], gap: _Gap | None) -> BreakEven | None:
        """`moved` is how far a figure is from that at the measured acceptance."""
        if not (gap and self.speculating.replicas[0].request_steps):
            return None
        if not self._tried:
            self._start()
        for _ in range(_REFINEMENTS):
            if not (found := self._crossing(moved, gap.middle)) or self._is_near_a_try(found.accepted_share):
                break
            self._try(found.accepted_share)
        likeliest, low, high = (self._crossing(moved, each) for each in gap)
        return BreakEven(
            tokens_per_step=likeliest and likeliest.tokens_per_step,
            tokens_per_step_low=low and low.tokens_per_step,
            tokens_per_step_high=high and high.tokens_per_step,
            accepted_share=likeliest and likeliest.accepted_share,
        )

    def _start(self) -> None:
        drafting, settings = self.speculating.model.drafting, self.speculating.settings
        assert drafting
        self._note(drafting.acceptance.cut_to(settings.num_speculative_tokens).accepted_share, self.speculating)
        self._try(0.0)
        self._try(1.0)

    def _is_near_a_try(self, accepted_share: float) -> bool:
        return any(abs(one.accepted_share - accepted_share) < _NEAR_SHARE for one in self._tried)

    def _try(self, accepted_share: float) -> None:
        model, settings = self.speculating.model, self.speculating.settings
        assert model.drafting
        acceptance = model.drafting.acceptance.cut_to(settings.num_speculative_tokens).at_share(accepted_share)
        self._note(accepted_share, simulate(model.accepting(acceptance), self.traffic, settings))

    def _note(self, accepted_share: float, simulation: Simulation) -> None:
        decode_tokens = int((simulation.requests.output_tokens - 1).sum())
        tokens_per_step = max(decode_tokens / max(simulation.replicas[0].request_steps, 1), 1)
        self._tried.append(_Tried(accepted_share, tokens_per_step, _figures(simulation, self.span_s)))
        self._tried.sort(key=lambda one: one.accepted_share)

    def _crossing(self, moved: Callable[[_Figures], float], gap: float) -> _Crossing | None:
        """Where the gap first closes, on a line between the logarithms of two tries."""
        gaps = [gap + moved(one.figures) for one in self._tried]
        at = next((at for at, each in enumerate(gaps) if each <= 0), None)
        if at is None:
            return None
        before, after = self._tried[max(at - 1, 0)], self._tried[at]
        way = gaps[at - 1] / (gaps[at - 1] - gaps[at]) if at else 0.0
        tokens = before.tokens_per_step * (after.tokens_per_step / before.tokens_per_step) ** way
        if after.tokens_per_step != before.tokens_per_step:
            way = (tokens - before.tokens_per_step) / (after.tokens_per_step - before.tokens_per_step)
        return _Crossing(before.accepted_share + way * (after.accepted_share - before.accepted_share), tokens)
