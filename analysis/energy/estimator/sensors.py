"""The ways in which a source may see power.

A sample is the mean over a window that ends some lag before its stamp, and it may have passed a low-pass filter.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from harness.analysis.energy.estimator.schedule import Schedule
from harness.analysis.powerlog.model import Floats, Source

_NVML_UPDATE_S = 0.1  # of instant and averaged power, however often they are polled
_NVML_AVERAGE_S = 1.0
# An exponential decay is a mixture of windows with Gamma(2) lengths. These are its quartiles' means, in time constants.
_DECAY_WINDOWS = (0.59, 1.31, 2.15, 3.95)

# Prior weights of lags, and of (window, time constant), in units of `blur_s`.
_LAGS = {0: 4, 0.25: 4, 0.5: 3, 0.75: 2, 1: 2, 1.25: 1, 1.5: 1, 2: 0.5, 2.5: 0.2, 3: 0.1, 4: 0.05}
_LAGS |= {-0.25: 1, -0.5: 0.3, -1: 0.1}  # the log's clock may be behind the steps'
_CANDIDATES: dict[Source, tuple[dict[float, float], dict[tuple[float, float], float]]] = {
    # An H200's samples fit a window of 1 and a lag of 0.2.
    "buffered": (
        _LAGS,
        {(0.02, 0): 1, (0.5, 0): 1, (1, 0): 6, (1.5, 0): 1, (2, 0): 1, (2.5, 0): 0.4, (3.5, 0): 0.3, (5, 0): 0.3}
        | {(0.02, 0.5): 1.5, (0.02, 0.9): 1.5, (0.02, 1.4): 1, (0.02, 2.2): 0.5, (1, 0.4): 1, (1, 1): 0.5},
    ),
    # A snapshot of unknown age acts like a window.
    "instant": (
        _LAGS,
        {(0.02, 0): 2, (0.25, 0): 1, (0.5, 0): 1, (0.75, 0): 2, (1, 0): 3, (2, 0): 0.5, (0.02, 0.5): 0.5},
    ),
    # A source of unknown kind counts as averaged, so short windows are among these.
    "average": (
        {0: 2, 0.025: 1, 0.05: 2, 0.1: 2, 0.15: 1, 0.25: 0.5, 0.5: 0.2},
        {(window, 0): 0.7 for window in (0.02, 0.05, 0.1, 0.175, 0.25, 0.375, 0.5, 0.75, 1.25, 2)}
        | {(1, 0): 6, (0.02, 0.15): 0.5, (0.02, 0.5): 0.5},
    ),
}


@dataclass(frozen=True)
class Sensors:
    """The candidates for one log."""

    lag_s: Floats
    window_s: Floats
    decay_s: Floats
    prior: Floats
    update_s: float  # the time between independent readings
    blur_s: float  # the source is trusted to show nothing shorter than this
    reach_s: float  # samples this long after a cell are still of use

    def seen(self, schedule: Schedule, stamp_s: Floats, which: int) -> Floats:
        """The share of each kind of time in each sample, if the sensor is this candidate."""
        lengths = np.array(_DECAY_WINDOWS if self.decay_s[which] else [0])
        back_s = np.append(0, self.window_s[which] + lengths * self.decay_s[which])
        elapsed_s = schedule.until(stamp_s - self.lag_s[which] - back_s[:, None])
        weights = 1 / (len(lengths) * back_s[1:])
        return np.tensordot(np.append(weights.sum(), -weights), elapsed_s, 1)

    def age_s(self, which: int) -> float:
        """The mean age of what a sample shows."""
        return float(self.lag_s[which] + self.window_s[which] / 2 + self.decay_s[which])


@lru_cache(maxsize=64)
def sensors_for(source: Source, period_s: float) -> Sensors:
    update_s = period_s if source == "buffered" else max(period_s, _NVML_UPDATE_S)
    blur_s = max(period_s, _NVML_AVERAGE_S) if source == "average" else update_s
    # Instant power that is logged faster than NVML updates it may come from a faster sensor.
    units_s = [blur_s, period_s] if source == "instant" and period_s < update_s / 2 else [blur_s]
    lags, shapes = _CANDIDATES[source]
    lag_s, window_s, decay_s, prior = np.array(
        [
            (lag * unit_s, window * unit_s, decay * unit_s, lag_weight * shape_weight)
            for unit_s in units_s
            for lag, lag_weight in lags.items()
            for (window, decay), shape_weight in shapes.items()
        ]
    ).T
    return Sensors(lag_s, window_s, decay_s, prior / prior.sum(), update_s, blur_s, blur_s + 5 * update_s)
