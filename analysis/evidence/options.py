"""What the user can say about an analysis, apart from its sources."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from harness.analysis.base.errors import UsageError
from harness.analysis.powerlog.model import LogOptions
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.options import DiagnosisOptions, Prices
from harness.analysis.schema.serving import Slo


@dataclass(frozen=True)
class Options:
    power: Path | None = None  # instead of a run folder's own log
    log: LogOptions = field(default_factory=LogOptions)
    idle_w: float | None = None  # summed over GPUs; instead of the manifest's
    phase_patterns: tuple[tuple[Phase, re.Pattern[str]], ...] = ()
    kernel_classes: Path | None = None
    diagnosis: DiagnosisOptions = field(default_factory=DiagnosisOptions)
    label: str | None = None
    nsys_path: str | None = None
    exports: Path | None = None  # a folder that keeps the exports of reports
    prices: Prices = field(default_factory=Prices)  # these three replace a run's own
    slo: Slo | None = None  # its limits only
    slo_share: float | None = None
    infer_phases: bool = False

    def __post_init__(self) -> None:
        if self.idle_w is not None and not 0 <= self.idle_w < math.inf:
            raise UsageError(f"Idle power cannot be {self.idle_w} W.", "Give a finite number, 0 or more.")
