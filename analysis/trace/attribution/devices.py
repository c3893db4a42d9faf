"""Tells which of several traces' GPUs are one device, as when an engine writes a file for each stage or capture."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.analysis.trace.arrays import Ints, factorize, factorize_pairs, max_by
from harness.analysis.trace.attribution.ranks import MergedSteps
from harness.analysis.trace.attribution.tally import Tally
from harness.analysis.trace.read.metadata import pid_of

Devices = list[dict[int, int]]  # for each trace, from the id of each GPU that ran kernels to a number for the run


@dataclass(frozen=True)
class _Capture:
    """A trace's use of one GPU."""

    tally: Tally
    steps: frozenset[int]  # their numbers in the run

    def may_follow(self, other: "_Capture") -> bool:
        """Ranks share steps, even if their clocks are far apart."""
        return self.tally.trace.is_apart_from(other.tally.trace) and self.steps.isdisjoint(other.steps)


def number_devices(tallies: Sequence[Tally], merged: MergedSteps) -> Devices:
    """GPUs of one UUID, or else of one id and name, are one device if they were traced at different times."""
    numbers: dict[object, int] = {}
    alike: defaultdict[object, list[list[_Capture]]] = defaultdict(list)  # each device's captures so far
    devices: Devices = []
    for tally, steps in zip(tallies, merged.number, strict=True):
        kinds = {gpu["id"]: gpu["uuid"] or (gpu["id"], gpu["name"]) for gpu in tally.trace.metadata.gpus}
        capture = _Capture(tally, frozenset(steps.tolist()))
        devices.append({})
        for gpu in sorted({tally.ranks[rank].gpu for rank in factorize(tally.names.rank)[0]}):
            kind = kinds.get(gpu, (gpu, None))
            devices[-1][gpu] = numbers.setdefault((kind, _place(capture, alike[kind])), len(numbers))
    return devices


def _place(capture: _Capture, devices: list[list[_Capture]]) -> int:
    """Adds it to the first device that was free for it, or to a new one."""
    for number, earlier in enumerate(devices):
        if all(capture.may_follow(each) for each in earlier):
            earlier.append(capture)
            return number
    devices.append([capture])
    return len(devices) - 1


def devices_by_row(tallies: Sequence[Tally], devices: Devices, replica_of: Mapping[int, int]) -> Ints:
    """How many of them ran each row's kernels. A step is one replica's, so only the replica with the most counts."""
    rows = np.concatenate([tally.names.row for tally in tallies])
    used, replica = [], []
    for tally, numbers in zip(tallies, devices, strict=True):
        of_ranks = [(numbers.get(rank.gpu, -1), replica_of.get(pid_of(rank.process), 0)) for rank in tally.ranks]
        own_used, own_replica = np.array(of_ranks, np.int64).reshape(-1, 2)[tally.names.rank].T
        used.append(own_used)
        replica.append(own_replica)
    row_of_group, _, group = factorize_pairs(rows, np.concatenate(replica))
    counts = np.bincount(factorize_pairs(group, np.concatenate(used))[0], minlength=len(row_of_group))
    return np.maximum(max_by(row_of_group, counts, tallies[0].trace.rules.rows), 0)
