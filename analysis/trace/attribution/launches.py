"""Reads the CUDA calls that may launch work, places each by the rules, and finds the one behind a kernel (rule 1)."""

import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from harness.analysis.trace.arrays import FOREVER, Bools, Buffer, Ints, factorize, max_by, sort_by_first, stack, sum_by
from harness.analysis.trace.attribution.ranges import process_of
from harness.analysis.trace.attribution.rules import PlacementRules
from harness.analysis.trace.read.export import CALLS, CHUNK_ROWS, Export, SqlColumn, as_text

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
_LONGEST_CALL_NS = 86_400 * 10**9  # a damaged end must not stretch the time axis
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


@dataclass(frozen=True)
class HostWaits:
    """The calls in which a thread waits for the GPU."""

    thread: Ints
    start: Ints
    ns: Ints


class Launches:
    """The calls in order of process and correlation id. The last one stands for every missing call."""

    def __init__(self, export: Export) -> None:
        self._processes: dict[int, int] = {}
        listed = export.select("StringIds", "id", "value", where="value GLOB 'cu*' OR value GLOB 'hip*'")
        names = {key: as_text(value) for key, value in listed if isinstance(key, int)}
        graph_ids = [key for key, name in names.items() if _GRAPH.match(name)]
        waiting_ids = [key for key, name in names.items() if _WAITING.match(name)]
        other_ids = [key for key, name in names.items() if "Launch" not in name]
        buffer = Buffer(export.capacity(CALLS) + 1, np.int64, np.int64, np.int64, np.int64, np.bool_, np.bool_)
        zero = np.array([0])
        waits = [HostWaits(zero[:0], zero[:0], zero[:0])]
        for chunk in export.chunks(CALLS, _COLUMNS, _filter(export, names)):
            thread, start, name = chunk["globalTid"], chunk["start"], chunk["nameId"]
            export.note_times(int(start.min()), int(start.max()))
            ids, which = factorize(name)
            graph, waiting, other = (np.isin(ids, some)[which] for some in (graph_ids, waiting_ids, other_ids))
            end = np.clip(chunk["end"], start, start + _LONGEST_CALL_NS)
            buffer.append(self._keys(process_of(thread), chunk["correlationId"]), thread, start, end, graph, ~other)
            waits.append(HostWaits(thread[waiting], start[waiting], end[waiting] - start[waiting]))
        buffer.append(np.array([FOREVER]), np.array([-FOREVER]), zero, np.array([-FOREVER]), zero, zero)
        columns = buffer.release()
        sort_by_first(columns)
        self._sorted_keys, self.thread, self.start, self.end, self.graph, self.launching = columns
        self.waits = stack(waits)

    def place(self, rules: PlacementRules) -> None:
        """Gives each call its `context`, an index into `contexts`."""
        absent, zero = np.array([-1]), np.array([0])
        contexts = [Contexts(absent, absent, zero > 0, zero > 0, zero, zero)]
        self.context = np.full(len(self.start), NO_LAUNCH, np.int32)
        known, size = 1, len(self.start) - 1
        for first in range(0, size, CHUNK_ROWS):
            block = slice(first, min(first + CHUNK_ROWS, size))
            found, context = _place(self.thread[block], self.start[block], self.graph[block], rules)
            self.context[block] = context + known
            contexts.append(found)
            known += len(found.graph)
        waits = self.waits
        found, context = _place(waits.thread, waits.start, np.zeros(len(waits.ns), bool), rules)
        size = len(found.graph)
        waited = replace(
            found, sync_calls=np.bincount(context, minlength=size), sync_ns=sum_by(context, waits.ns, size)
        )
        self.contexts = stack([*contexts, waited])

    def find(self, process: Ints, correlation: Ints) -> Ints:
        """The index of each piece of work's launch call."""
        keys = self._keys(process, correlation)
        low, high = np.searchsorted(self._sorted_keys, [keys.min(), keys.max()])  # a short stretch stays in the cache
        index: Ints = np.searchsorted(self._sorted_keys[low:high], keys) + low
        index[(self._sorted_keys[index] != keys) | (correlation == -1)] = len(self._sorted_keys) - 1
        return index

    def empty_graphs(self, worked: Bools) -> Ints:
        """The contexts of the graph launches whose work the trace lacks, given which calls have some."""
        graphs = self._outermost(self.contexts.graph[self.context])
        empty, full = graphs[~worked[graphs]], graphs[worked[graphs]]
        if len(empty) and len(full):  # graphs are recorded, and the last ones were only queued when the capture closed
            process, size = self._sorted_keys >> 40, len(self._processes)
            known = np.flatnonzero(worked[:-1])
            last = max_by(process[known], self.start[known], size)[process[empty]]
            empty = empty[(self.start[empty] < last) | ~np.isin(process[empty], process[full])]
        contexts: Ints = self.context[empty]
        return contexts

    def count_lost(self, worked: Bools) -> int:
        """The single kernels' launches that lack their work, if most do: a few lie at any edge."""
        singles = self._outermost(self.launching & ~self.graph)
        empty = int((~worked[singles]).sum())
        return empty if 2 * empty > len(singles) else 0

    def _outermost(self, chosen: Bools) -> Ints:
        """A runtime call and the driver call inside it share an id, and the first has the work."""
        calls = np.flatnonzero(chosen)
        first: Ints = calls[(calls == 0) | (self._sorted_keys[calls] != self._sorted_keys[calls - 1])]
        return first

    def _keys(self, process: Ints, correlation: Ints) -> Ints:
        distinct, which = factorize(process)
        numbers = [self._processes.setdefault(value, len(self._processes)) for value in distinct.tolist()]
        keys: Ints = correlation & (2**40 - 1)
        if any(numbers):
            keys |= (np.array(numbers) << 40)[which]
        return keys


def _place(thread: Ints, start: Ints, graph: Bools, rules: PlacementRules) -> tuple[Contexts, Ints]:
    phase_range, inferred = rules.phase_range(thread, start)
    flags = inferred.view(np.uint8) * 2 + graph
    packed, context = factorize(((phase_range + 1) << 32) + ((rules.scenario_range(thread, start) + 1) << 2) + flags)
    none = np.zeros(len(packed), np.int64)
    found = Contexts((packed >> 32) - 1, ((packed & 0xFFFFFFFF) >> 2) - 1, packed & 2 > 0, packed & 1 > 0, none, none)
    return found, context


def _filter(export: Export, names: dict[int, str]) -> str:
    """Skips the commonest harmless calls. A few comparisons cost SQLite much less than `NOT IN` a long list."""
    seen = Counter(key for key in export.sample(CALLS, "nameId") if _HARMLESS.match(names.get(key, "")))
    tests = [f"nameId IS NOT {key}" for key, _ in seen.most_common(8)]
    if "eventClass" in export.columns(CALLS):
        tests.append(f"eventClass IS NOT {_BACKTRACE}")
    return " AND ".join([*tests, "start IS NOT NULL"])
