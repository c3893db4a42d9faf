"""One load's timed requests as plain arrays, in order of arrival."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats, RowNumbers
from harness.analysis.runfolder.files import LOAD_REQUESTS
from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.serving.pieces import STREAM_COLUMNS, StreamPieces
from harness.analysis.serving.slo import Latencies

if TYPE_CHECKING:
    import pandas as pd

_AT_ONCE = 100_000


def in_parts(length: int) -> list[slice]:
    """Arrays are worked through in these, so that a million requests need no large temporary ones."""
    return [slice(first, min(first + _AT_ONCE, length)) for first in range(0, length, _AT_ONCE)]


def _lacks_its_end(entry: LoadEntry, last_end_ns: int) -> bool:
    """Rows are written as requests end, so a file that lost its end lacks the one that the manifest saw last."""
    return entry["status"] == "done" and last_end_ns < (entry["end_ns"] or 0)


def _completed(table: "pd.DataFrame") -> NDArray[np.bool_]:
    return (table["failure"].isna() & table["first_ns"].notna()).to_numpy()


@dataclass(frozen=True)
class TimedRequests:
    """Times are seconds after `origin_ns`, since a float would round a Unix time. Unknown is NaN."""

    entry: LoadEntry
    table: "pd.DataFrame"  # all of the run's requests
    rows: RowNumbers  # of these in it
    origin_ns: int  # the first planned arrival
    pieces: StreamPieces
    from_client: bool = True  # else they are from the server's steps, and the times are the engine's
    # These are the requests that ended within this time after the origin, so the first of them came before it.
    watched_s: float | None = None

    @classmethod
    def of(
        cls, entry: LoadEntry, table: "pd.DataFrame", *, from_client: bool = True, folder: Path | None = None
    ) -> Self:
        """`folder` has the client's chunks, without which a stream that was held back cannot be told."""
        rows = np.flatnonzero((table["load"] == entry["load"]) & (table["stage"] == "timed"))
        planned_ns = table["planned_ns"].to_numpy()[rows]
        if from_client and _lacks_its_end(entry, int(table["end_ns"].to_numpy()[rows].max(initial=0))):
            lost = f"{LOAD_REQUESTS} lacks its last requests. Restore the file from a copy of the run folder."
            entry = {**entry, "status": "cut", "error": lost}
        origin_ns = int(planned_ns.min()) if len(rows) else 0
        rows = rows[np.argsort(planned_ns, kind="stable")]
        pieces = StreamPieces.of(table[STREAM_COLUMNS].iloc[rows], _completed(table)[rows], folder, entry["client"])
        return cls(entry, table, rows, origin_ns, pieces, from_client)

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, at: int) -> Self:
        """One of the requests, on the same clock."""
        return self.part(slice(at, at + 1))

    def part(self, places: slice | RowNumbers) -> Self:
        return replace(self, rows=self.rows[places], pieces=self.pieces.part(places))

    def from_first_arrival(self) -> Self:
        """As a load of just these requests, on a clock that starts with them."""
        return replace(self, origin_ns=int(self.table["planned_ns"].iloc[self.rows[0]]), watched_s=None)

    def column(self, name: str) -> "pd.Series":
        return self.table[name].iloc[self.rows]

    def _cells(self, name: str) -> Any:
        """Without an index, which takes longer to make than a small load's cells do."""
        return self.table[name].array[self.rows]

    def numbers(self, name: str) -> Floats:
        return np.asarray(self._cells(name).to_numpy(float, na_value=np.nan))

    def seconds(self, name: str) -> Floats:
        """Of `planned`, `sent`, `first`, `last` or `end`."""
        return np.asarray((self._cells(f"{name}_ns") - self.origin_ns).to_numpy(float, na_value=np.nan) / 1e9)

    def send_lag_ms(self) -> Floats:
        return 1e3 * (self.seconds("sent") - self.seconds("planned"))

    def failed_as(self, cause: str) -> NDArray[np.bool_]:
        return (self.column("failure") == cause).to_numpy()

    @cached_property
    def completed(self) -> NDArray[np.bool_]:
        return _completed(self.table)[self.rows]

    @cached_property
    def duration_s(self) -> float:
        return self.watched_s or float(self.seconds("end").max(initial=0))

    @cached_property
    def latencies(self) -> Latencies:
        return self.latencies_from("planned")

    def latencies_from(self, start: str) -> Latencies:
        start_s, first_s, last_s = map(self.seconds, (start, "first", "last"))
        return Latencies.of(
            self.completed,
            start_s,
            first_s,
            last_s,
            self.numbers("output_tokens"),
            first_tokens=self.pieces.first_tokens,
            tpot_unknown=self.pieces.is_unknown,
        )
