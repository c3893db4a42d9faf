"""An export for ui.perfetto.dev, in the Trace Event format. It is written as the kernels are read."""

import functools
import gzip
import heapq
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from harness.analysis.evidence.reading import Evidence, Progress
from harness.analysis.timeline.loads import RequestLife, loads_passes, request_lives
from harness.analysis.timeline.passes import PassSteps, kernels, passes, readings, shared_axis_shifts_ns
from harness.analysis.trace.results import Attribution

if TYPE_CHECKING:
    from harness.analysis.serving.results import ServingAnalysis

_LONGEST_NAME = 160  # the format repeats a name in every event, and a demangled one can run to kilobytes


class _Tracks:
    """Numbers the tracks. Perfetto needs the slices of a track to nest, so ones that overlap go to a further lane."""

    def __init__(self) -> None:
        self._groups: dict[str, int] = {}
        self._lanes: dict[tuple[str, str], list[list[int]]] = defaultdict(list)  # each lane's id, and its last end
        self.names: list[str] = []

    def group(self, name: str) -> int:
        if name not in self._groups:
            self._groups[name] = self._named("process_name", name, None)
        return self._groups[name]

    def slice(self, group: str, track: str, start_ns: int, end_ns: int, fields: str) -> str:
        pid, lanes = self.group(group), self._lanes[group, track]
        lane = next((lane for lane in lanes if lane[1] <= start_ns), None)
        if lane is None:
            lane = [self._named("thread_name", f"{track} (overlap {len(lanes)})" if lanes else track, pid), 0]
            lanes.append(lane)
        lane[1] = end_ns
        return f'{{"ph":"X","pid":{pid},"tid":{lane[0]},{_times(start_ns, end_ns)},{fields}}}'

    def lane(self, group: str, name: str) -> str:
        """The fields that put an event on a new track."""
        pid = self.group(group)
        return f'"pid":{pid},"tid":{self._named("thread_name", name, pid)}'

    def _named(self, kind: str, name: str, pid: int | None) -> int:
        number = len(self.names) + 1
        event = {"ph": "M", "name": kind, "pid": pid or number, "tid": number, "args": {"name": name}}
        self.names.append(json.dumps(event))
        return number


def _times(start_ns: int, end_ns: int) -> str:
    return f'"ts":{start_ns / 1e3:.3f},"dur":{(end_ns - start_ns) / 1e3:.3f}'


def write(path: Path, evidence: Evidence, serving: "ServingAnalysis | None", progress: Progress) -> None:
    with gzip.open(path, "wt", compresslevel=1, encoding="ascii") as file:
        file.write('{"displayTimeUnit":"ns","traceEvents":[')
        events = _events(evidence, serving, progress)
        file.writelines(f"{',' if number else ''}\n{event}" for number, event in enumerate(events))
        file.write("\n]}\n")


def _events(evidence: Evidence, serving: "ServingAnalysis | None", progress: Progress) -> Iterator[str]:
    """Both passes share one axis, which starts with the earlier one: Perfetto drops negative times."""
    tracks = _Tracks()
    loads = loads_passes(serving)
    every = [*loads, *passes(evidence)]
    shifts_ns = shared_axis_shifts_ns(every)
    if serving and loads:
        yield from _requests(tracks, request_lives(serving), shifts_ns[0])
    for steps, shift_ns in zip(every, shifts_ns, strict=True):
        yield from _phases(tracks, steps, shift_ns)
        if not any(steps is replica for replica in loads[1:]):
            yield from _sensors(tracks, evidence, steps, shift_ns)
    if evidence.attribution:
        yield from _kernels(tracks, evidence, evidence.attribution, shifts_ns[-1], progress)
    yield from tracks.names


def _requests(tracks: _Tracks, lives: Iterator[RequestLife], shift_ns: int) -> Iterator[str]:
    """Each takes the first free lane, so the height of the stack is the number under way. There can be thousands."""
    lanes: list[str] = []
    free: list[int] = []
    busy: list[tuple[int, int]] = []  # until when, and which
    for parts, facts in (life for life in lives if life.parts):
        while busy and busy[0][0] <= parts[0].start_ns:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(lanes))
            lanes.append(tracks.lane("Requests", f"lane {len(lanes) + 1:04}"))
        lane, args = heapq.heappop(free), json.dumps(facts)
        heapq.heappush(busy, (parts[-1].end_ns, lane))
        for name, start_ns, end_ns in parts:
            times = _times(start_ns + shift_ns, end_ns + shift_ns)
            yield f'{{"ph":"X",{lanes[lane]},{times},"name":{json.dumps(name)},"cat":"request","args":{args}}}'


def _phases(tracks: _Tracks, steps: PassSteps, shift_ns: int) -> Iterator[str]:
    fields = [f'"name":"{kind.phase}","cat":"phase","args":{json.dumps({"cell": kind.label})}' for kind in steps.kinds]
    for kind, start_ns, end_ns in zip(steps.kind, steps.start_ns + shift_ns, steps.end_ns + shift_ns, strict=True):
        yield tracks.slice(steps.title, "phases", int(start_ns), int(end_ns), fields[kind])


def _sensors(tracks: _Tracks, evidence: Evidence, steps: PassSteps, shift_ns: int) -> Iterator[str]:
    """Perfetto holds a value until the next one, but a power sample describes the time before its stamp."""
    for sensor in readings(evidence, steps):
        head = f'"ph":"C","pid":{tracks.group(steps.title)},"name":{json.dumps(f"GPU {sensor.gpu}")}'
        values = sensor.values[1:] if sensor.quantity == "power_w" else sensor.values
        for time_s, value in zip(sensor.time_s.tolist(), values.tolist(), strict=False):
            if math.isfinite(value):
                time_us = max(time_s * 1e6 + shift_ns / 1e3, 0)
                yield f'{{{head},"ts":{time_us:.3f},"args":{{"{sensor.quantity}":{value}}}}}'


def _kernels(
    tracks: _Tracks, evidence: Evidence, attribution: Attribution, shift_ns: int, progress: Progress
) -> Iterator[str]:
    done = 0

    @functools.cache
    def fields(name: str, phase: str) -> str:
        return f'"name":{json.dumps(name[:_LONGEST_NAME])},"cat":"{phase}"'

    for chunk in kernels(evidence):
        group = "Kernels" if len(attribution.traces) == 1 else f"Kernels of trace {chunk.trace}"
        columns = (chunk.start_ns + shift_ns, chunk.end_ns + shift_ns, chunk.gpu, chunk.stream)
        rows = zip(*(column.tolist() for column in columns), chunk.name, chunk.phase, strict=True)
        for start_ns, end_ns, gpu, stream, name, phase in sorted(rows):
            yield tracks.slice(group, f"GPU {gpu} stream {stream}", start_ns, end_ns, fields(name, phase))
        done += len(chunk.start_ns)
        progress("Exporting to Perfetto", done / max(attribution.total["kernels"], 1))
