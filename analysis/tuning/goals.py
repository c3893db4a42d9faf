"""The figures that tuning can aim at. A new one is a row in GOALS, and a name in the schema's TuneGoal."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.schema.tuning import TuneGoal


@dataclass(frozen=True)
class Aim:
    name: str  # in a sentence
    column: str
    shown: Callable[[float | None], Number] = numbers.plain
    higher_is_better: bool = False
    needs: str = "at least one completed request"  # to be known

    def merit(self, value: float) -> float:
        """More is better."""
        return value if self.higher_is_better else -value


GOALS: dict[TuneGoal, Aim] = {
    "ttft": Aim("median TTFT", "TTFT", numbers.milliseconds),
    "tpot": Aim("median TPOT", "TPOT", numbers.milliseconds, needs="answers of two tokens or more"),
    "e2e": Aim("median end-to-end time", "End to end", numbers.milliseconds),
    "tokens_per_s": Aim("tokens/s", "Tokens/s", higher_is_better=True),
    "goodput": Aim("goodput", "Goodput", partial(numbers.plain, unit="req/s"), higher_is_better=True, needs="--slo"),
    "j_per_token": Aim("J/token", "J/token", needs="an NVIDIA GPU whose power can be read"),
    "cost": Aim("cost per million tokens", "Cost/M", needs="--gpu-hour-price, or --kwh-price and a GPU's power"),
}
