"""Reads the CUDA calls that may launch work, places each by the rules, and finds the one behind a kernel (rule 1)."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from harness.analysis.trace.arrays import FOREVER, Bools, Buffer, Ints, factorize, max_by, sort_by_first, stack, sum_by
from harness.analysis.trace.attribution.ranges import process_of
from harness.analysis.trace.attribution.rules import Rules
from harness.analysis.trace.read.export import CALLS, Export, RowChunk, SqlColumn, as_text

# Over half of a trace's calls are of these kinds, which launch nothing. A call that is not listed is read.
_HARMLESS = re.compile(
    r"(?:cu|cuda|hip)(?:[A-Z][a-z]+){0,2}?"
    r"(?:Get|Set(?:Attribute|Device|Current)|Query|IsCapturing|Occupancy|Peek|Record|WaitEvent|Create|Destroy)"
)
_GRAPH = re.compile(r"(?:cu|cuda|hip)GraphLaunch")
_WAITING = re.compile(r"(?:cu|cuda|hip)(?:\w*Synchronize|Memcpy(?:DtoH|WithStream)?(?:_|$))")
_BACKTRACE = 67  # such a row repeats its call's correlation id
_COLUMNS = (
    SqlColumn("start"),
    SqlColumn("end", optional=True),
    SqlColumn("globalTid"),
    SqlColumn("correlationId"),
    SqlColumn("nameId", optional=True),
)
NO_LAUNCH = 0  # the context of work whose launch call is not in the trace


@dataclass(frozen=True)
class Contexts:
    """What the rules say of a call. Most calls share theirs with their neighbours; a context may be listed twice."""

    phase_range: Ints
    scenario_range: Ints
    inferred: Bools
    graph: Bools  # the call replays a CUDA graph
    sync_calls: Ints
    sync_ns: Ints


class Launches:
    """The calls in order of process and correlation id. The last one stands for every missing call."""

    def __init__(self, export: Export, rules: Rules) -> None:
        self._processes: dict[int, int] = {}
        listed = export.select("StringIds", "id", "value", where="value GLOB 'cu*' OR value GLOB 'hip*'")
        names = {key: as_text(value) for key, value in listed if isinstance(key, int)}
        self._graph_ids = [key for key, name in names.items() if _GRAPH.match(name)]
        self._waiting_ids = [key for key, name in names.items() if _WAITING.match(name)]
        buffer = Buffer(export.capacity(CALLS) + 1, np.int64, np.int64, np.int64, np.int32)
        absent, zero = np.array([-1]), np.array([0])
        contexts = [Contexts(absent, absent, zero > 0, zero > 0, zero, zero)]
        known = 1
        for chunk in export.chunks(CALLS, _COLUMNS, _filter(export, names)):
            thread, start = chunk["globalTid"], chunk["start"]
            export.note_times(int(start.min()), int(start.max()))
            found, context = self._place(chunk, rules)
            buffer.append(self._keys(process_of(thread), chunk["correlationId"]), thread, start, context + known)
            contexts.append(found)
            known += len(found.graph)
        buffer.append(np.array([FOREVER]), np.array([-FOREVER]), zero, np.array([NO_LAUNCH]))
        columns = buffer.release()
        sort_by_first(columns)
        self._sorted_keys, self.thread, self.start, self.context = columns
        self.contexts = stack(contexts)

    def find(self, process: Ints, correlation: Ints) -> Ints:
        """The index of each piece of work's launch call."""
        keys = self._keys(process, correlation)
        low, high = np.searchsorted(self._sorted_keys, [keys.min(), keys.max()])  # a short stretch stays in the cache
        index: Ints = np.searchsorted(self._sorted_keys[low:high], keys) + low
        index[(self._sorted_keys[index] != keys) | (correlation == -1)] = len(self._sorted_keys) - 1
        return index

    def empty_graphs(self, worked: Bools) -> Ints:
        """The contexts of the graph launches whose work the trace lacks, given which calls have some."""
        graphs = np.flatnonzero(self.contexts.graph[self.context])
        graphs = graphs[(graphs == 0) | (self._sorted_keys[graphs] != self._sorted_keys[graphs - 1])]
        empty, full = graphs[~worked[graphs]], graphs[worked[graphs]]
        if len(empty) and len(full):  # graphs are recorded, and the last ones were only queued when the capture closed
            process, size = self._sorted_keys >> 40, len(self._processes)
            known = np.flatnonzero(worked[:-1])
            last = max_by(process[known], self.start[known], size)[process[empty]]
            empty = empty[(self.start[empty] < last) | ~np.isin(process[empty], process[full])]
        return self.context[empty]

    def _keys(self, process: Ints, correlation: Ints) -> Ints:
        distinct, which = factorize(process)
        numbers = [self._processes.setdefault(value, len(self._processes)) for value in distinct.tolist()]
        keys: Ints = correlation & (2**40 - 1)
        if any(numbers):
            keys |= (np.array(numbers) << 40)[which]
        return keys

    def _place(self, chunk: RowChunk, rules: Rules) -> tuple[Contexts, Ints]:
        thread, start, name = chunk["globalTid"], chunk["start"], chunk["nameId"]
        phase_range, inferred = rules.phase_range(thread, start)
        flags = inferred.view(np.uint8) * 2 + np.isin(name, self._graph_ids, kind="sort")
        packed, context = factorize(
            ((phase_range + 1) << 32) + ((rules.scenario_range(thread, start) + 1) << 2) + flags
        )
        waits = np.flatnonzero(np.isin(name, self._waiting_ids, kind="sort"))
        found = Contexts(
            (packed >> 32) - 1,
            ((packed & 0xFFFFFFFF) >> 2) - 1,
            packed & 2 > 0,
            packed & 1 > 0,
            np.bincount(context[waits], minlength=len(packed)),
            sum_by(context[waits], np.maximum(chunk["end"][waits], start[waits]) - start[waits], len(packed)),
        )
        return found, context


def _filter(export: Export, names: dict[int, str]) -> str:
    """Skips the commonest harmless calls. A few comparisons cost SQLite much less than `NOT IN` a long list."""
    seen = Counter(key for key in export.sample(CALLS, "nameId") if _HARMLESS.match(names.get(key, "")))
    tests = [f"nameId IS NOT {key}" for key, _ in seen.most_common(8)]
    if "eventClass" in export.columns(CALLS):
        tests.append(f"eventClass IS NOT {_BACKTRACE}")
    return " AND ".join([*tests, "start IS NOT NULL"])
