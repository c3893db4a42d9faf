"""Gathers what analysis finds for each request, one load at a time, as the columns of `RequestResult`."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats, RowNumbers
from harness.analysis.schema.serving import TIME_CAUSES, RequestResult
from harness.analysis.serving.causes import SLOW_CAUSES
from harness.analysis.serving.client import SloOutcome
from harness.analysis.serving.joules import RequestJoules
from harness.analysis.serving.replicas import NO_REPLICA, ServedSteps
from harness.analysis.serving.slo import Latencies
from harness.analysis.serving.slowest import NO_CAUSE, Slowness

_REPLICAS = ("replica", "prefill_replica")


class RequestColumns:
    """Each `put_` takes the rows of one load's requests. A column that nothing fills takes no memory."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._columns: dict[str, Floats] = {}
        self._replicas = {name: np.full(length, NO_REPLICA, np.int16) for name in _REPLICAS}

    def put_latencies(self, rows: RowNumbers, latencies: Latencies) -> None:
        self._put("ttft_ms", rows, latencies.ttft_ms)
        self._put("tpot_ms", rows, latencies.tpot_ms)
        self._put("e2e_ms", rows, latencies.e2e_ms)

    def put_outcome(self, rows: RowNumbers, outcome: SloOutcome, slow: Slowness) -> None:
        self._put("met_slo", rows, np.where(outcome.counted, outcome.within, np.nan))
        self._put("cause", rows, np.where(outcome.within, NO_CAUSE, slow.cause))

    def put_parts(self, rows: RowNumbers, parts_ms: Floats) -> None:
        for cause, part_ms in zip(TIME_CAUSES, parts_ms.T, strict=True):
            self._put(f"{cause}_ms", rows, part_ms)

    def put_replicas(self, rows: RowNumbers, served: ServedSteps) -> None:
        for name, replica in zip(_REPLICAS, (served.replica, served.prefill_replica), strict=True):
            self._replicas[name][rows] = replica

    def put_joules(self, rows: RowNumbers, joules: RequestJoules) -> None:
        self._put("energy_j", rows, joules.energy_j)
        self._put("energy_low_j", rows, np.maximum(joules.energy_j - joules.margin_j, 0))
        self._put("energy_high_j", rows, joules.energy_j + joules.margin_j)
        self._put("with_idle_j", rows, joules.energy_j + joules.idle_share_j)

    def frame(self) -> pd.DataFrame:
        unknown = np.full(self._length, np.nan)
        columns: dict[str, Any] = {name: self._columns.get(name, unknown) for name in RequestResult.__annotations__}
        columns["met_slo"] = pd.arrays.BooleanArray(columns["met_slo"] == 1, np.isnan(columns["met_slo"]))
        codes = np.nan_to_num(columns["cause"], nan=NO_CAUSE).astype(np.int8)
        columns["cause"] = pd.Categorical.from_codes(codes, pd.Index(SLOW_CAUSES))
        for name, replica in self._replicas.items():
            columns[name] = pd.arrays.IntegerArray(replica, replica == NO_REPLICA)
        return pd.DataFrame(columns, copy=False)

    def _put(self, name: str, rows: RowNumbers, values: NDArray[Any]) -> None:
        if name not in self._columns:
            self._columns[name] = np.full(self._length, np.nan)
        self._columns[name][rows] = values
