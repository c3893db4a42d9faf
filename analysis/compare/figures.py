"""The figures that a comparison knows. A new one is a row in FIGURES, and a name in the schema's Metric."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from harness.analysis.base import numbers
from harness.analysis.base.errors import UsageError
from harness.analysis.base.numbers import Number
from harness.analysis.compare import samples
from harness.analysis.compare.samples import Sampled
from harness.analysis.schema.comparison import Metric
from harness.analysis.schema.summary import Cell

_joules = partial(numbers.plain, unit="J")


@dataclass(frozen=True)
class Figure:
    name: str  # for people
    choices: tuple[str, ...]  # what selects it for the gate, besides its Metric
    shown: Callable[[float | None], Number]
    read: Callable[[Cell], Sampled | None] | None = None  # None for one that only a trace has
    gated: bool = False  # unless others are chosen
    listed: bool = True  # even if it is not gated
    higher_is_better: bool = False
    of_prompt: bool = False  # it is compared per input token if the prompts differ in length


FIGURES: dict[Metric, Figure] = {
    "ttft_ms": Figure(
        "TTFT", ("ttft",), numbers.milliseconds, lambda c: samples.mean(c["ttft_ms"]), gated=True, of_prompt=True
    ),
    "tpot_ms": Figure("TPOT", ("tpot",), numbers.milliseconds, lambda c: samples.mean(c["tpot_ms"]), gated=True),
    "e2e_ms": Figure("end-to-end time", ("e2e",), numbers.milliseconds, lambda c: samples.mean(c["e2e_ms"])),
    "tokens_per_s": Figure(
        "throughput",
        ("throughput",),
        partial(numbers.plain, unit="tokens/s"),
        lambda c: samples.mean(c["tokens_per_s"]),
        higher_is_better=True,
    ),
    "j_per_token": Figure("J/token", ("energy",), _joules, samples.cell_energy, gated=True),
    "j_per_step": Figure("J/step", ("energy",), _joules, gated=True),
    "kernel_ns": Figure("kernel time", ("kernel_time",), numbers.nanoseconds, gated=True),
    "ttft_p90_ms": Figure(
        "p90 TTFT",
        ("ttft_p90", "tail"),
        numbers.milliseconds,
        lambda c: samples.p90(c["ttft_ms"]),
        listed=False,
        of_prompt=True,
    ),
    "tpot_p90_ms": Figure(
        "p90 TPOT", ("tpot_p90", "tail"), numbers.milliseconds, lambda c: samples.p90(c["tpot_ms"]), listed=False
    ),
    "e2e_p90_ms": Figure(
        "p90 end-to-end time",
        ("e2e_p90", "tail"),
        numbers.milliseconds,
        lambda c: samples.p90(c["e2e_ms"]),
        listed=False,
    ),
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


def chosen(names: str | Iterable[str]) -> dict[str, list[Metric]]:
    """The figures that each name selects. A name may be several, with commas between them."""
    groups: dict[str, list[Metric]] = {_DEFAULT: [metric for metric, figure in FIGURES.items() if figure.gated]}
    for metric, figure in FIGURES.items():
        for choice in figure.choices:
            groups.setdefault(choice, []).append(metric)
    known = groups | {metric: [metric] for metric in FIGURES}
    texts = [names] if isinstance(names, str) else list(names) or [_DEFAULT]
    words = [word.lower().replace("-", "_") for text in texts for word in text.replace(",", " ").split() or [text]]
    if unknown := [word for word in words if word not in known]:
        raise UsageError(f"There is no figure {unknown[0]!r} to gate.", f"Choose from {', '.join(groups)}.")
    return {word: known[word] for word in words}
