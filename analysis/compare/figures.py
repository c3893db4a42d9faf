"""The figures that a comparison knows. A new one is a row in FIGURES, and a name in the schema's Metric."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Literal

from harness.analysis.base import numbers
from harness.analysis.base.errors import UsageError
from harness.analysis.base.numbers import Number
from harness.analysis.compare import load_samples, samples
from harness.analysis.compare.load_samples import LatencyKey, PercentileKey
from harness.analysis.compare.samples import Sample
from harness.analysis.schema.comparison import Metric
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Cell

_joules = partial(numbers.plain, unit="J")
_requests = partial(numbers.plain, unit="requests/s")
_arrivals = partial(numbers.plain, unit="per s")  # requests or conversations


@dataclass(frozen=True)
class Figure:
    name: str  # for people
    choices: tuple[str, ...]  # what selects it for the gate, besides its Metric
    shown: Callable[[float | None], Number]
    read_cell: Callable[[Cell], Sample | None] | None = None
    gated: bool = False  # unless others are chosen
    listed: bool = True  # even if it is not gated
    higher_is_better: bool = False
    of_prompt: bool = False  # it is compared per input token if the prompts differ in length
    read_load: Callable[[Load], Sample | None] | None = None
    load_measure: Literal["latency", "share", "pace", "capacity"] | None = None  # None for one that no load run has
    gated_in_load: bool = False  # besides those that are `gated`
    by_slo: bool = False  # its value depends on the SLO
    in_watch: bool = False  # a mean, which stands for the percentiles that a server's histograms do not give

    @property
    def is_share(self) -> bool:
        return self.load_measure == "share"

    def applies(self, *, to_loads: bool) -> bool:
        if self.in_watch:
            return True
        if not self.read_cell and not self.load_measure:  # it comes from the trace, which either kind of run may have
            return True
        if to_loads:
            return self.load_measure is not None
        return self.read_cell is not None

    def gated_by_default(self, *, of_loads: bool) -> bool:
        if of_loads and self.gated_in_load:
            return True
        return self.gated


def _percentile(name: str, latency: LatencyKey, rank: PercentileKey, *, gated: bool = False) -> Figure:
    word = latency.removesuffix("_ms")
    choices: tuple[str, ...]
    if rank == "median":
        choices = (word,)
    elif rank == "p90":
        choices = (f"{word}_p90", "tail")
    else:
        choices = (f"{word}_p99", "p99")
    return Figure(
        f"{rank} {name}",
        choices,
        numbers.milliseconds,
        gated=gated,
        listed=rank == "median",
        read_load=partial(load_samples.percentile, latency, rank),
        load_measure="latency",
    )


FIGURES: dict[Metric, Figure] = {
    "ttft_ms": Figure(
        "TTFT",
        ("ttft",),
        numbers.milliseconds,
        lambda c: samples.mean(c["ttft_ms"]),
        gated=True,
        of_prompt=True,
        in_watch=True,
    ),
    "tpot_ms": Figure(
        "TPOT", ("tpot",), numbers.milliseconds, lambda c: samples.mean(c["tpot_ms"]), gated=True, in_watch=True
    ),
    "e2e_ms": Figure(
        "end-to-end time", ("e2e",), numbers.milliseconds, lambda c: samples.mean(c["e2e_ms"]), in_watch=True
    ),
    "ttft_median_ms": _percentile("TTFT", "ttft_ms", "median", gated=True),
    "tpot_median_ms": _percentile("TPOT", "tpot_ms", "median", gated=True),
    "itl_median_ms": _percentile("ITL", "itl_ms", "median"),
    "e2e_median_ms": _percentile("end-to-end time", "e2e_ms", "median"),
    "tokens_per_s": Figure(
        "throughput",
        ("throughput",),
        partial(numbers.plain, unit="tokens/s"),
        lambda c: samples.mean(c["tokens_per_s"]),
        higher_is_better=True,
        read_load=load_samples.throughput,
        load_measure="pace",
        gated_in_load=True,
    ),
    "goodput_per_s": Figure(
        "goodput",
        ("goodput",),
        _requests,
        higher_is_better=True,
        read_load=load_samples.goodput,
        load_measure="pace",
        by_slo=True,
    ),
    "slo_share": Figure(
        "share within the SLO",
        ("slo",),
        numbers.share,
        gated=True,
        higher_is_better=True,
        read_load=load_samples.slo_share,
        load_measure="share",
        by_slo=True,
    ),
    "completed_share": Figure(
        "share completed",
        ("failures",),
        numbers.share,
        gated=True,
        higher_is_better=True,
        read_load=load_samples.completed_share,
        load_measure="share",
    ),
    "capacity_per_s": Figure(
        "capacity", ("capacity",), _arrivals, gated=True, higher_is_better=True, load_measure="capacity"
    ),
    "cost_per_million_tokens": Figure(
        "cost per M tokens", ("cost",), numbers.plain, read_load=load_samples.cost, load_measure="pace"
    ),
    "tokens_per_step": Figure(
        "tokens per request and step", (), numbers.plain, higher_is_better=True, load_measure="pace"
    ),
    "cached_share": Figure("prefix cache hits", (), numbers.share, higher_is_better=True, load_measure="share"),
    "reusable_share": Figure("possible hits", (), numbers.share, higher_is_better=True, load_measure="share"),
    "evicted_tokens": Figure("tokens evicted", (), numbers.count, load_measure="pace"),
    "other_replica_tokens": Figure("tokens on another replica", (), numbers.count, load_measure="pace"),
    "needed_tokens": Figure("cache tokens needed", (), numbers.count, load_measure="pace"),
    "cache_saved_ms": Figure("prefill saved", (), numbers.milliseconds, higher_is_better=True, load_measure="pace"),
    "cache_lost_ms": Figure("prefill lost to misses", (), numbers.milliseconds, load_measure="pace"),
    "cache_saved_j": Figure("joules saved", (), _joules, higher_is_better=True, load_measure="pace"),
    "cache_lost_j": Figure("joules lost to misses", (), _joules, load_measure="pace"),
    "later_turns_ttft_ms": Figure("mean TTFT after turn 1", (), numbers.milliseconds, load_measure="latency"),
    "conversation_median_ms": Figure("median conversation", (), numbers.milliseconds, load_measure="latency"),
    "j_per_token": Figure(
        "J/token",
        ("energy",),
        _joules,
        samples.cell_energy,
        gated=True,
        read_load=load_samples.energy,
        load_measure="pace",
    ),
    "j_per_step": Figure("J/step", ("energy",), _joules, gated=True),
    "kernel_ns": Figure("kernel time", ("kernel_time",), numbers.nanoseconds, gated=True),
    "ttft_p90_ms": replace(
        _percentile("TTFT", "ttft_ms", "p90"), read_cell=lambda c: samples.p90(c["ttft_ms"]), of_prompt=True
    ),
    "tpot_p90_ms": replace(_percentile("TPOT", "tpot_ms", "p90"), read_cell=lambda c: samples.p90(c["tpot_ms"])),
    "itl_p90_ms": _percentile("ITL", "itl_ms", "p90"),
    "e2e_p90_ms": replace(
        _percentile("end-to-end time", "e2e_ms", "p90"), read_cell=lambda c: samples.p90(c["e2e_ms"])
    ),
    "ttft_p99_ms": _percentile("TTFT", "ttft_ms", "p99"),
    "tpot_p99_ms": _percentile("TPOT", "tpot_ms", "p99"),
    "itl_p99_ms": _percentile("ITL", "itl_ms", "p99"),
    "e2e_p99_ms": _percentile("end-to-end time", "e2e_ms", "p99"),
    "torch_peak_allocated_bytes": Figure(
        "peak torch memory",
        ("torch_memory", "memory"),
        numbers.size,
        lambda c: samples.size(c["memory"]["torch_peak_allocated_bytes"], c["repeats"]),
        listed=False,
    ),
    "gpu_used_bytes": Figure(
        "GPU memory",
        ("gpu_memory", "memory"),
        numbers.size,
        lambda c: samples.size(c["memory"]["gpu_used_bytes"], c["repeats"]),
        listed=False,
    ),
}
_DEFAULT = "default"


@dataclass(frozen=True)
class GatedFigures:
    """What --gate chose."""

    by_name: dict[str, list[Metric]]  # what each of its names selects

    @cached_property
    def metrics(self) -> list[Metric]:
        return list(dict.fromkeys(chain.from_iterable(self.by_name.values())))

    @property
    def named(self) -> set[Metric]:
        """Those that were asked for by more than `default`."""
        return {metric for name, metrics in self.by_name.items() if name != _DEFAULT for metric in metrics}

    def shows(self, metric: Metric) -> bool:
        return FIGURES[metric].listed or metric in self.metrics


def chosen(names: str | Iterable[str], *, of_loads: bool = False) -> GatedFigures:
    """Of batch runs, or of load runs. A name is that of a group or of one metric."""
    groups = _groups(of_loads=of_loads)
    selections = groups | {metric: [metric] for metric in FIGURES}
    by_name = {}
    for name in _single_names(names):
        if name not in selections:
            raise UsageError(f"There is no figure {name!r} to gate.", f"Choose from {', '.join(groups)}.")
        by_name[name] = [metric for metric in selections[name] if FIGURES[metric].applies(to_loads=of_loads)]
    return GatedFigures(by_name)


def _groups(*, of_loads: bool) -> dict[str, list[Metric]]:
    groups = {_DEFAULT: [metric for metric, figure in FIGURES.items() if figure.gated_by_default(of_loads=of_loads)]}
    for metric, figure in FIGURES.items():
        for choice in figure.choices:
            groups.setdefault(choice, []).append(metric)
    return groups


def _single_names(names: str | Iterable[str]) -> list[str]:
    """Each text may hold several, with commas between them."""
    texts = [names] if isinstance(names, str) else list(names)
    if not texts:
        return [_DEFAULT]
    words = []
    for text in texts:
        found = text.replace(",", " ").split()
        words += found or [text]  # a blank is kept, to be refused
    return [word.lower().replace("-", "_") for word in words]
