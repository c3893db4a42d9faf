"""An export for ui.perfetto.dev, in the Trace Event format. It is written as the kernels are read."""

import functools
import gzip
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from harness.analysis.evidence.reading import Evidence, Progress
from harness.analysis.timeline.passes import PassSteps, readings, timed_pass, trace_shifts_ns, traced_pass
from harness.analysis.trace import iter_kernels
from harness.analysis.trace.classes import load_classifier
from harness.analysis.trace.results import Attribution

_LONGEST_NAME = 160  # the format repeats a name in every event, and a demangled one can run to kilobytes


class _Tracks:
    """Numbers the tracks. Perfetto needs the slices of a track to nest, so ones that overlap go to a further lane."""

    def __init__(self) -> None:
        self._groups: dict[str, int] = {}
        self._lanes: dict[tuple[str, str], list[list[int]]] = defaultdict(list)  # each lane's id, and its last end
        self._names: list[str] = []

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
        times = f'"ts":{start_ns / 1e3:.3f},"dur":{(end_ns - start_ns) / 1e3:.3f}'
        return f'{{"ph":"X","pid":{pid},"tid":{lane[0]},{times},{fields}}}'

    def names(self) -> list[str]:
        return self._names

    def _named(self, kind: str, name: str, pid: int | None) -> int:
        number = len(self._names) + 1
        event = {"ph": "M", "name": kind, "pid": pid or number, "tid": number, "args": {"name": name}}
        self._names.append(json.dumps(event))
        return number


def write(path: Path, evidence: Evidence, progress: Progress) -> None:
    with gzip.open(path, "wt", compresslevel=1, encoding="ascii") as file:
        file.write('{"displayTimeUnit":"ns","traceEvents":[')
        file.writelines(f"{',' if number else ''}\n{event}" for number, event in enumerate(_events(evidence, progress)))
        file.write("\n]}\n")


def _events(evidence: Evidence, progress: Progress) -> Iterator[str]:
    """Both passes share one axis, which starts with the earlier one: Perfetto drops negative times."""
    tracks = _Tracks()
    timed, traced = timed_pass(evidence), traced_pass(evidence)
    passes = list(filter(None, (timed, traced)))
    shared_ns = next((steps.zero_ns for steps in passes if steps.zero_ns is not None), 0)

    def zero_ns(steps: PassSteps) -> int:
        return shared_ns if steps.zero_ns is None else steps.zero_ns

    origin_ns = min((zero_ns(steps) + int(steps.start_ns.min(initial=steps.span_ns[0])) for steps in passes), default=0)
    for steps in passes:
        yield from _phases(tracks, steps, zero_ns(steps) - origin_ns)
        yield from _sensors(tracks, evidence, steps, zero_ns(steps) - origin_ns)
    if traced and evidence.attribution:
        yield from _kernels(tracks, evidence, evidence.attribution, zero_ns(traced) - origin_ns, progress)
    yield from tracks.names()


def _phases(tracks: _Tracks, steps: PassSteps, shift_ns: int) -> Iterator[str]:
    fields = [f'"name":"{phase}","cat":"phase","args":{json.dumps({"cell": cell})}' for cell, phase in steps.kinds]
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
    options, shifts_ns, done = evidence.inputs.options, (trace_shifts_ns(attribution) + shift_ns).tolist(), 0

    @functools.cache
    def fields(name: str, phase: str) -> str:
        return f'"name":{json.dumps(name[:_LONGEST_NAME])},"cat":"{phase}"'

    for chunk in iter_kernels(
        evidence.inputs.traces,
        phase_patterns=options.phase_patterns,
        classify=load_classifier(options.kernel_classes),
        inferred_steps=evidence.inferred_steps,
        nsys_path=options.nsys_path,
    ):
        group = "Kernels" if len(shifts_ns) == 1 else f"Kernels of trace {chunk.trace}"
        columns = (chunk.start_ns, chunk.end_ns, chunk.gpu, chunk.stream)
        rows = zip(*(column.tolist() for column in columns), chunk.name, chunk.phase, strict=True)
        for start_ns, end_ns, gpu, stream, name, phase in sorted(rows):
            span_ns = start_ns + shifts_ns[chunk.trace], end_ns + shifts_ns[chunk.trace]
            yield tracks.slice(group, f"GPU {gpu} stream {stream}", *span_ns, fields(name, phase))
        done += len(chunk.start_ns)
        progress("Exporting to Perfetto", done / max(attribution.total["kernels"], 1))
