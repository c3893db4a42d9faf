"""The ways in which a source may see power. A sample is the mean over a window that ends some lag before its stamp."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from harness.analysis.powerlog.model import Floats, Source

NVML_UPDATE_S = 0.1  # of instant and averaged power, however often they are polled
NVML_AVERAGE_S = 1.0

# Value and prior weight, in sample periods. An H200's buffered samples fit a window of 1 and a lag of 0.2.
_LAGS = {-1: 0.1, -0.5: 0.3, -0.25: 1, 0: 4, 0.25: 4, 0.5: 3, 0.75: 2, 1: 2, 1.25: 1, 1.5: 1, 2: 0.5, 2.5: 0.2, 3: 0.1}
_WINDOWS = {0.02: 1, 0.5: 1, 1: 6, 1.5: 1, 2: 1, 3: 0.3, 5: 0.1}
_SNAPSHOT_WINDOWS = {0.02: 4, 0.25: 2, 0.5: 1, 1: 3, 2: 0.5}  # a reading of unknown age acts like a window
# In seconds. A source of unknown kind counts as averaged, and may be any of these.
_AVERAGE_LAGS = {0: 2, 0.025: 1, 0.05: 2, 0.1: 2, 0.15: 1, 0.25: 0.5, 0.5: 0.2}
_AVERAGE_WINDOWS = {
    0.02: 0.5,
    0.05: 0.5,
    0.1: 1,
    0.175: 0.5,
    0.25: 1,
    0.375: 0.5,
    0.5: 1,
    0.75: 1,
    1: 6,
    1.5: 0.5,
    2: 0.5,
}


@dataclass(frozen=True)
class Sensors:
    """The candidates for one log."""

    lag_s: Floats
    window_s: Floats
    prior: Floats
    update_s: float  # the time between independent readings
    blur_s: float  # the source is trusted to show nothing shorter than this
    reach_s: float  # samples this long after a cell are still of use


@lru_cache(maxsize=64)
def sensors_for(source: Source, period_s: float) -> Sensors:
    update_s = period_s if source == "buffered" else max(period_s, NVML_UPDATE_S)
    if source == "average":
        blur_s = max(period_s, NVML_AVERAGE_S)
        grids = [_grid(_AVERAGE_LAGS, _AVERAGE_WINDOWS, blur_s)]
    else:
        blur_s = update_s
        windows = _WINDOWS if source == "buffered" else _SNAPSHOT_WINDOWS
        units_s = [update_s, period_s] if period_s < update_s / 2 else [update_s]
        grids = [_grid(_LAGS, windows, unit_s) for unit_s in units_s]
    lag_s, window_s, prior = np.vstack(grids).T
    return Sensors(lag_s, window_s, prior / prior.sum(), update_s, blur_s, blur_s + 3 * update_s)


def _grid(lags: dict[float, float], windows: dict[float, float], unit_s: float) -> Floats:
    return np.array(
        [(lag * unit_s, window * unit_s, a * b) for lag, a in lags.items() for window, b in windows.items()]
    )
