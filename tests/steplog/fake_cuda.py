"""Stands in for `torch.cuda` and for the host's clocks, in made-up time.

As on a real GPU, an event takes the time at which its stream reaches it, the GPU's clock drifts from the host's, and
the time between two events is a float32 of milliseconds.
"""

import threading
from types import SimpleNamespace as Of

import numpy as np

CALL_NS = 2_000  # that each call of CUDA takes


def gpu(index):
    return Of(type="cuda", index=index)


class Machine:
    """`now_ns` is the true time, and what the host's monotonic clock says."""

    def __init__(self, drift):
        self.drift = drift
        self.now_ns, self.to_unix_ns = 5 * 10**12, 1_800_000_000 * 10**9
        self.pauses_ns = []  # the host loses its CPU for this long in each of its next waits for an event
        self.streams, self.events, self.waits = [], 0, 0
        self.contexts = set()  # the GPUs that were called on
        self._current, self._thread = {}, threading.local()

    def monotonic_ns(self):
        return self.now_ns

    def time_ns(self):
        return self.now_ns + self.to_unix_ns

    def launch(self, device, work_ns):
        """Queue work on the current stream, and return the Unix time at which it will end."""
        stream = self.current_stream(device)
        stream.free_ns = max(stream.free_ns, self.now_ns) + work_ns
        return stream.free_ns + self.to_unix_ns

    def current_stream(self, device):
        if device.index not in self._current:
            self.use_new_stream(device)
        return self._current[device.index]

    def use_new_stream(self, device):
        self._current[device.index] = self.Stream(device)

    def Stream(self, device):
        self.streams.append(Of(device=device, free_ns=0))
        return self.streams[-1]

    def Event(self, *, enable_timing):
        assert enable_timing
        self.events += 1
        return _Event(self)

    def set_device(self, device):
        self._thread.gpu = device.index

    def synchronize(self, device):
        self.wait_until(max(stream.free_ns for stream in self.streams if stream.device == device))

    def wait_until(self, at_ns):
        self.waits += 1
        self.now_ns = max(self.now_ns, at_ns) + CALL_NS

    def call_without_a_device(self):
        self.contexts.add(getattr(self._thread, "gpu", 0))


class _Event:
    def __init__(self, machine):
        self._machine = machine

    def record(self, stream):
        self._machine.now_ns += CALL_NS
        self.device, self.at_ns = stream.device, max(self._machine.now_ns, stream.free_ns)

    def query(self):
        self._machine.call_without_a_device()
        return self.at_ns <= self._machine.now_ns

    def synchronize(self):
        self._machine.call_without_a_device()
        self._machine.wait_until(self.at_ns)
        if self._machine.pauses_ns:
            self._machine.now_ns += self._machine.pauses_ns.pop(0)

    def elapsed_time(self, other):
        if self.device != other.device or max(self.at_ns, other.at_ns) > self._machine.now_ns:
            raise RuntimeError("CUDA error: the events are of two devices, or not yet reached")
        return float(np.float32((other.at_ns - self.at_ns) * (1 + self._machine.drift) / 1e6))
