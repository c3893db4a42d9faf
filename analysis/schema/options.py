"""What the user tells the diagnosis, and their prices."""

import math
from dataclasses import asdict, dataclass

from harness.analysis.base.errors import UsageError


@dataclass(frozen=True)
class DiagnosisOptions:
    model: str | None = None  # a built-in shape, a config.json, a folder or a hub name; instead of the run's model
    weight_bits: float | None = None  # instead of what the config's dtype and quantization give
    peak_tflops: float | None = None  # these two are of one GPU, instead of the table's
    peak_gb_per_s: float | None = None
    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name != "model" and value is not None and not 0 < value < math.inf:
                raise UsageError(f"{name} cannot be {value}.", "Give a finite number above 0.")


@dataclass(frozen=True)
class Prices:
    """In any one currency."""

    gpu_hour_price: float | None = None  # of one GPU
    kwh_price: float | None = None

    def __post_init__(self) -> None:
        for name, price in asdict(self).items():
            if price is not None and not 0 <= price < math.inf:
                raise UsageError(f"--{name.replace('_', '-')} cannot be {price}.", "Give a finite number, 0 or more.")
