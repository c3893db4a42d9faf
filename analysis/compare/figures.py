"""The figures that a comparison knows. A new one is a row in FIGURES, and a name in the schema's Metric."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from harness.analysis.base import numbers
from harness.analysis.base.errors import UsageError
from harness.analysis.base.numbers import Number
from harness.analysis.compare import load_samples, samples
from harness.analysis.compare.load_samples import Latency
from harness.analysis.compare.samples import Sampled
from harness.analysis.schema.comparison import Metric
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Cell

_joules = partial(numbers.plain, unit="J")
_requests = partial(numbers.plain, unit="requests/s")


@dataclass(frozen=True)
class Figure:
    name: str  # for people
    choices: tuple[str, ...]  # what selects it for the gate, besides its Metric
    shown: Callable[[float | None], Number]
    read: Callable[[Cell], Sampled | None] | None = None  # of a batch run's cell
    gated: bool = False  # unless others are chosen
    listed: bool = True  # even if it is not gated
    higher_is_better: bool = False
    of_prompt: bool = False  # it is compared per input token if the prompts differ in length
    read_load: Callable[[Load], Sampled | None] | None = None
    of_load: Literal["latency", "share", "pace", "capacity"] | None = None  # None for one that no load run has
    gated_in_load: bool = False  # besides those that are `gated`
    by_slo: bool = False

    def applies(self, *, to_loads: bool) -> bool:
        """A figure that is neither a cell's nor a load's comes from the trace."""
        return bool(self.of_load or not self.read) if to_loads else bool(self.read or not self.of_load)


def _percentile(name: str, latency: Latency, rank: str, *, gated: bool = False) -> Figure:
    word = latency.removesuffix("_ms")
    return Figure(
        f"{rank} {name}",
        {"median": (word,), "p90": (f"{word}_p90", "tail"), "p99": (f"{word}_p99", "p99")}[rank],
        numbers.milliseconds,
        gated=gated,
        listed=rank == "median",
        read_load=partial(load_samples.percentile, latency, rank),
        of_load="latency",
    )


FIGURES: dict[Metric, Figure] = {
    "ttft_ms": Figure(
        "TTFT", ("ttft",), numbers.milliseconds, lambda c: samples.mean(c["ttft_ms"]), gated=True, of_prompt=True
    ),
    "tpot_ms": Figure("TPOT", ("tpot",), numbers.milliseconds, lambda c: samples.mean(c["tpot_ms"]), gated=True),
    "e2e_ms": Figure("end-to-end time", ("e2e",), numbers.milliseconds, lambda c: samples.mean(c["e2e_ms"])),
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
        of_load="pace",
        gated_in_load=True,
    ),
    "goodput_per_s": Figure(
        "goodput",
        ("goodput",),
        _requests,
        higher_is_better=True,
        read_load=load_samples.goodput,
        of_load="pace",
        by_slo=True,
    ),
    "slo_share": Figure(
        "share within the SLO",
        ("slo",),
        numbers.share,
        gated=True,
        higher_is_better=True,
        read_load=load_samples.slo_share,
        of_load="share",
        by_slo=True,
    ),
    "completed_share": Figure(
        "share completed",
        ("failures",),
        numbers.share,
        gated=True,
        higher_is_better=True,
        read_load=load_samples.completed_share,
        of_load="share",
    ),
    "capacity_per_s": Figure(
        "capacity", ("capacity",), _requests, gated=True, higher_is_better=True, of_load="capacity"
    ),
    "cost_per_million_tokens": Figure(
        "cost per M tokens", ("cost",), numbers.plain, read_load=load_samples.cost, of_load="pace"
    ),
    "j_per_token": Figure(
        "J/token", ("energy",), _joules, samples.cell_energy, gated=True, read_load=load_samples.energy, of_load="pace"
    ),
    "j_per_step": Figure("J/step", ("energy",), _joules, gated=True),
    "kernel_ns": Figure("kernel time", ("kernel_time",), numbers.nanoseconds, gated=True),
    "ttft_p90_ms": replace(
        _percentile("TTFT", "ttft_ms", "p90"), read=lambda c: samples.p90(c["ttft_ms"]), of_prompt=True
    ),
    "tpot_p90_ms": replace(_percentile("TPOT", "tpot_ms", "p90"), read=lambda c: samples.p90(c["tpot_ms"])),
    "itl_p90_ms": _percentile("ITL", "itl_ms", "p90"),
    "e2e_p90_ms": replace(_percentile("end-to-end time", "e2e_ms", "p90"), read=lambda c: samples.p90(c["e2e_ms"])),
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
DEFAULT = "default"


def chosen(names: str | Iterable[str], *, loads: bool = False) -> dict[str, list[Metric]]:
    """What each name selects, in batch runs or load runs. A name may be several, with commas between them."""
    usual = [metric for metric, figure in FIGURES.items() if figure.gated or (loads and figure.gated_in_load)]
    groups: dict[str, list[Metric]] = {DEFAULT: usual}
    for metric, figure in FIGURES.items():
        for choice in figure.choices:
            groups.setdefault(choice, []).append(metric)
    known = groups | {metric: [metric] for metric in FIGURES}
    texts = [names] if isinstance(names, str) else list(names) or [DEFAULT]
    words = [word.lower().replace("-", "_") for text in texts for word in text.replace(",", " ").split() or [text]]
    if unknown := [word for word in words if word not in known]:
        raise UsageError(f"There is no figure {unknown[0]!r} to gate.", f"Choose from {', '.join(groups)}.")
    return {word: [metric for metric in known[word] if FIGURES[metric].applies(to_loads=loads)] for word in words}
