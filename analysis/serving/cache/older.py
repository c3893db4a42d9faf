"""Works out which requests shared text, for a replay from before that was recorded."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.refind import replay_again
from harness.analysis.traffic.reuse import planned_reuse

_SAME_TIME_S = 1e-3


def with_sharing(table: pd.DataFrame, run: Manifest, entries: Sequence[LoadEntry], folder: Path | None) -> pd.DataFrame:
    """As it is, unless the replay's file is found, and has the very requests that were sent."""
    if not folder or not len(table) or table["reusable_tokens"].notna().any():
        return table
    if not (source := replay_again(run, folder, only_if_shared=True)):
        return table
    reusable_tokens, reuses = np.full((2, len(table)), np.nan)
    for entry in entries:
        rows = np.flatnonzero((table["load"] == entry["load"]) & (table["stage"] == "timed"))
        traffic, numbers = source.timed(entry), table["request"].to_numpy()[rows]
        if len(rows) and _was_sent(traffic, table.iloc[rows]):
            reusable_tokens[rows], reuses[rows] = _pointers(traffic)[numbers].T
    filled = {"reusable_tokens": reusable_tokens, "reuses": reuses}
    return table.assign(**{name: pd.array(column).astype(table[name].dtype) for name, column in filled.items()})


def _was_sent(traffic: Traffic, sent: pd.DataFrame) -> bool:
    """The oldest runs have no digest of their file. The lengths and times of their requests stand for one."""
    numbers = sent["request"].to_numpy()
    if numbers.min() < 0 or numbers.max() >= len(traffic.numbers):
        return False
    shapes = list(map(traffic.shape, numbers.tolist()))
    asked = sent[["asked_prompt_tokens", "asked_output_tokens"]].to_numpy(float, na_value=np.nan)
    if not np.array_equal(asked, np.array([(shape.prompt_tokens, shape.output_tokens) for shape in shapes], float)):
        return False
    planned_ns = sent["planned_ns"].to_numpy()
    starts_s = (planned_ns - planned_ns.min()) / 1e9 - np.asarray(traffic.times_s)[numbers]
    return bool(np.ptp(starts_s) < _SAME_TIME_S)


def _pointers(traffic: Traffic) -> Floats:
    """A row for each request. Those runs had no conversations."""
    pointers = np.full((len(traffic.numbers), 2), np.nan)
    for request, tokens, holder in planned_reuse(traffic):
        pointers[request.conversation] = tokens, holder.conversation if holder else np.nan
    return pointers
