"""Logs the power of the GPUs in use from a background thread."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from harness.analysis.base.errors import Notice
from harness.analysis.runfolder.manifest import GpuInfo
from harness.power.logfile import LogFile
from harness.power.nvml import GpuMemory
from harness.power.readings import GAP_US, GpuReader, best_source, now_us, steadiest_source
from harness.power.selection import select, tenant_warning, tenant_warnings

DEFAULT_INTERVAL_S = 0.075
_WRITE_EVERY_S = 0.4  # the driver's buffer holds 2.4 s
_CATCH_UP_S = 0.3  # how long to wait for the sample that covers the present moment


class Sampler:
    """Appends to the log at `path` from start() to stop(). Trouble never raises: see `warnings` and `error`.

    `gpus` are UUIDs or NVML indexes; None means all that CUDA_VISIBLE_DEVICES leaves. With no path, nothing is written.
    """

    def __init__(
        self,
        path: Path | None,
        gpus: Sequence[str] | None,
        interval_s: float = DEFAULT_INTERVAL_S,
        *,
        seldom: bool = False,
    ) -> None:
        """With `seldom`, the caller takes each row by `sample`, a second or more apart, and never starts the thread."""
        self.error: OSError | None = None  # a failed write; the rows are kept and tried again
        self._log = LogFile(path) if path else None
        self._interval_s = interval_s
        self._devices, self.warnings = select(gpus)
        choose = steadiest_source if seldom else best_source
        self._sources = {device.uuid: choose(device) for device in self._devices}
        self._idle_w: dict[str, float] = {}
        self._readers: list[GpuReader] = []
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        for device in self._devices:
            if self._sources[device.uuid] is None:
                message = f"GPU {device.index} ({device.name}) gives no power reading, so its energy is unknown."
                self._warn([Notice(code="no_power_reading", message=message)])

    def start(self, now_and_then: Callable[[], None] = lambda: None) -> None:
        """`now_and_then` is called from the background thread, a few times a second."""
        if self._thread:
            return
        self._readers = self._new_readers()
        if not self._readers:
            return
        start_us = now_us()
        for reader in self._readers:
            reader.begin(start_us)
        self._stopping.clear()
        self._thread = threading.Thread(target=self._run, args=(now_and_then,), name="harness-power", daemon=True)
        self._thread.start()

    def sample(self) -> None:
        self._readers = self._readers or self._new_readers()
        for reader in self._readers:
            reader.poll()
        self._write()

    def stop(self) -> None:
        """End the log at this moment."""
        if not self._thread:
            return
        end_us = now_us()
        self._stopping.set()
        self._thread.join()
        self._thread = None
        self._catch_up(end_us, last=True)
        self._warn_of_gaps(end_us)

    def flush(self) -> None:
        """Return once the log on disk reaches this moment."""
        if self._thread:
            self._catch_up(now_us(), last=False)

    def unwritten(self) -> str:
        """The end of the log, if it could not be written."""
        return self._log.unwritten() if self._log else ""

    def measure_idle(self, seconds: float) -> float | None:
        """Wait this long, and return the watts of all GPUs. Only the second half counts, as power falls slowly."""
        was_running = self._thread is not None
        self.start()
        if not self._readers:
            return None
        time.sleep(seconds / 2)
        self.flush()
        with self._lock:
            before = [(reader.integral_j, reader.covered_s) for reader in self._readers]
        time.sleep(seconds / 2)
        (self.flush if was_running else self.stop)()
        with self._lock:
            self._idle_w = {
                reader.device.uuid: round((reader.integral_j - joules) / (reader.covered_s - covered_s), 3)
                for reader, (joules, covered_s) in zip(self._readers, before, strict=True)
                if reader.covered_s > covered_s
            }
        return sum(self._idle_w.values()) if len(self._idle_w) == len(self._readers) else None

    def describe(self) -> list[GpuInfo]:
        return [device.describe(self._sources[device.uuid], self._idle_w.get(device.uuid)) for device in self._devices]

    def latest_w(self) -> float | None:
        """The newest reading, summed over the GPUs."""
        rows = [reader.last for reader in self._readers]
        return sum(row.power_w for row in rows if row) if rows and all(rows) else None

    def memory(self) -> GpuMemory | None:
        """NVML's view at this moment, summed over the GPUs."""
        known = [memory for device in self._devices if (memory := device.memory())]
        if not known or len(known) < len(self._devices):
            return None
        return GpuMemory(
            sum(memory.used_bytes for memory in known),
            sum(memory.free_bytes for memory in known),
            sum(memory.total_bytes for memory in known),
        )

    def check_tenants(self) -> None:
        """Add a warning if a process outside our own tree is using one of the GPUs."""
        self._warn(tenant_warnings(self._devices))

    def keep_only(self, uuids: Sequence[str]) -> None:
        """Once stopped, forget the other GPUs and their tenants. The log keeps their rows."""
        of_others = [tenant_warning(device) for device in self._devices if device.uuid not in uuids]
        self.warnings = [notice for notice in self.warnings if notice not in of_others]
        self._devices = [device for device in self._devices if device.uuid in uuids]

    def _new_readers(self) -> list[GpuReader]:
        return [GpuReader(one, source) for one in self._devices if (source := self._sources[one.uuid])]

    def _run(self, now_and_then: Callable[[], None]) -> None:
        next_poll = next_write = time.monotonic()
        while not self._stopping.wait(max(0.0, min(next_poll, next_write) - time.monotonic())):
            now = time.monotonic()
            if now >= next_write:
                now_and_then()
            with self._lock:
                if now >= next_poll:
                    for reader in self._readers:
                        reader.poll()
                    # Slow readings must not keep the lock from flush(), or the driver from the workload.
                    next_poll = max(now + self._interval_s, time.monotonic() + self._interval_s / 2)
                if now >= next_write:
                    for reader in self._readers:
                        reader.drain()
                    self._write()
                    next_write = now + _WRITE_EVERY_S

    def _catch_up(self, time_us: int, *, last: bool) -> None:
        deadline = time.monotonic() + _CATCH_UP_S
        with self._lock:
            for reader in self._readers:
                reader.poll()
            while late := [reader for reader in self._readers if not reader.covers(time_us)]:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
                for reader in late:
                    reader.drain(time_us if last else None)
            for reader in late:
                reader.hold_until(time_us)
            self._write()

    def _write(self) -> None:
        rows = [(reader, row) for reader in self._readers for row in reader.take()]
        try:
            if self._log:
                self._log.append(rows)
        except OSError as error:
            self.error = error

    def _warn_of_gaps(self, end_us: int) -> None:
        for reader in self._readers:
            gap_s = max(reader.longest_gap_s, reader.silent_s(end_us))
            if gap_s > GAP_US / 1e6 + (0 if reader.source == "buffered" else 2 * self._interval_s):
                message = (
                    f"GPU {reader.device.index} gave no power reading for {gap_s:.1f} s, "
                    "so its energy in that time is estimated or missing. Repeat the run."
                )
                self._warn([Notice(code="power_gap", message=message)])

    def _warn(self, notices: Iterable[Notice]) -> None:
        self.warnings += [notice for notice in notices if notice not in self.warnings]
