"""What a prediction is asked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from harness.analysis.base.errors import UsageError
from harness.analysis.predict.changes import GivenValue, setting_name
from harness.analysis.predict.router import Router
from harness.analysis.predict.simulation import MOST_REPLICAS
from harness.analysis.schema.options import Prices
from harness.analysis.schema.serving import Slo
from harness.analysis.traffic.settings import check_range

MOST_SETTINGS = 1_000


@dataclass(frozen=True, kw_only=True)
class Question:
    """Wrong ones raise UsageError, which names their flags."""

    run: Path
    traffic: Mapping[str, Any] = field(default_factory=dict)  # the fields of TrafficSettings that were given
    changes: Mapping[str, GivenValue] = field(default_factory=dict)
    vary: Mapping[str, Sequence[GivenValue]] = field(default_factory=dict)
    replicas: int | None = None
    router: Router | None = None
    find_replicas: bool = False
    slo: Slo | None = None  # its limits only. These three replace the run's own
    slo_share: float | None = None
    prices: Prices = field(default_factory=Prices)
    check: Path | None = None
    label: str | None = None
    command_line: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_range("--replicas", [self.replicas], 1, MOST_REPLICAS)
        if self.router not in (None, *get_args(Router)):
            raise UsageError(f"There is no router {self.router!r}.", f"Give one of {', '.join(get_args(Router))}.")
        self._check_settings()
        self._check_searches()
        if self.traffic.get("prompt_file"):
            raise UsageError(
                "Only a server can count the tokens of a file's prompts.",
                "Give --prompt-tokens, or --replay a run of that file.",
            )

    @property
    def find_capacity(self) -> bool:
        return bool(self.traffic.get("find_capacity"))

    @property
    def asks_for_sizing(self) -> bool:
        return self.find_replicas or self.replicas is not None

    def _check_settings(self) -> None:
        names = [setting_name(name) for name in (*self.changes, *self.vary)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"{twice[0]} is given twice.", "Give it once, to --set or to --vary.")
        if not 0 < (count := math.prod(map(len, self.vary.values()))) <= MOST_SETTINGS:
            raise UsageError(f"The grid has {count:,} settings.", f"Give it from 1 to {MOST_SETTINGS:,}.")

    def _check_searches(self) -> None:
        if self.find_replicas and self.find_capacity:
            raise UsageError(
                "--find-replicas needs a fixed traffic, and --find-capacity a fixed server.", "Give one of them."
            )
        if self.find_replicas and self.replicas:
            raise UsageError("--find-replicas chooses the number of replicas.", "Leave out --replicas.")
        if self.check and (self.traffic or self.changes or self.vary or self.replicas or self.find_replicas):
            raise UsageError(
                "--check takes the traffic and the settings from the other run.", "Leave out the options for those."
            )
