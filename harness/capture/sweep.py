"""Runs a profile's cells: the timed pass in a process without nsys, then the traced pass in one under it.

With `trace.single_load` one process runs both, and nsys, attached from its start, collects only during the second.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import psutil

from harness import environment
from harness.analysis.base.errors import HarnessError
from harness.analysis.base.secrets import mask_command, redact
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.engines import ENGINES
from harness.analysis.runfolder.files import TRACE_STEM, trace_files
from harness.analysis.runfolder.manifest import CellStatus, EngineInfo
from harness.analysis.runfolder.profile import Profile
from harness.analysis.runfolder.records import Generation, Key, Pass
from harness.analysis.trace.read.nsys import Nsys
from harness.capture.machine import family_rss_bytes
from harness.capture.recording import Recorder
from harness.capture.sweep_energy import IntervalTarget, write_io_log
from harness.config import plan
from harness.config.jobs import BeginTracedPass, CellFailed, Job, LoadEngine, OutOfMemory, StartCapture
from harness.config.plan import PlannedCell
from harness.launch.reports import receiving_reports
from harness.launch.session import Session
from harness.launch.tracing import collect_trace, sweep_command
from harness.launch.workload import WORKER, Workload
from harness.progress import ProgressDisplay

_UNFINISHED = ("pending", "failed")  # a cell that ran out of memory would do so again
_PRIMING_S = 2.0  # for each cell

_SESSION_SETTLES_S = 0.5  # on a GPU, ranges that begin just after `nsys start` returns can be missing


class Sweep:
    """Runs whatever the manifest shows as unfinished, so a new run and a resumed one take the same path."""

    def __init__(
        self, profile: Profile, recorder: Recorder, nsys: Nsys | None, counters: dict[str, str] | None = None
    ) -> None:
        """`counters` are nsys's flags for those."""
        self._counters = counters
        self._profile = profile
        self._recorder = recorder
        self._nsys = nsys
        self._manifest = recorder.manifest
        self._outside_server = ENGINES[profile.engine].outside_server
        self._cells = plan.cells(profile)
        self._entries = {CellId.of(entry): entry for entry in self._manifest["cells"]}
        self._generations = self._keep_finished()
        self._ended, self._planned = 0, len(self._todo("timed")) + len(self._todo("traced"))
        self._progress = ProgressDisplay(log_each=True, gauges=self._gauges)
        self._session = Session(nsys, counters, profile.trace.nsys_args) if nsys and profile.trace.single_load else None
        self._loaded = contextlib.ExitStack()  # holds the worker until its last pass is over
        self._worker: Workload | None = None

    def run(self) -> None:
        self._recorder.folder.rewrite(self._generations)
        self._recorder.save()
        with self._progress, self._loaded:
            try:
                self._timed_pass()
            finally:
                with contextlib.suppress(OSError, HarnessError):  # it repeats requests.csv, so nothing is lost
                    write_io_log(self._recorder, self._generations)
            if self._nsys:
                self._traced_pass(self._nsys)
        entries = self._manifest["cells"]
        failed = [entry for entry in entries if "failed" in (entry["timed"], entry["traced"])]
        if failed := failed or ([] if any(entry["timed"] == "done" for entry in entries) else entries):
            raise HarnessError(f"{len(failed)} of {len(entries)} cells failed. The first: {failed[0]['error']}")

    def _keep_finished(self) -> dict[Key, Generation]:
        """One trace holds the whole traced pass, so if any of that pass is missing, all of it runs again."""
        found = self._recorder.folder.read(self._manifest)
        entries = self._manifest["cells"]
        if self._nsys and (not self._manifest["traces"] or self._todo("timed") or self._todo("traced")):
            for entry in entries:
                entry["traced"] = "out_of_memory" if entry["timed"] == "out_of_memory" else "pending"
        for entry in entries:
            if entry["timed"] == "failed":
                entry["timed"] = "pending"
            if entry["timed"] != "out_of_memory" and entry["traced"] != "out_of_memory":
                entry["error"] = None
        return {key: generation for key, generation in found.items() if self._entries[key.cell][key.run_pass] == "done"}

    def _todo(self, run_pass: Pass) -> list[PlannedCell]:
        return [cell for cell in self._cells if self._entries[cell.id][run_pass] in _UNFINISHED]

    def _timed_pass(self) -> None:
        if not (cells := self._todo("timed")):
            return
        with self._for_pass(()) as worker:
            primed = 0
            for number, cell in enumerate(cells):
                if number and self._profile.cooldown_s:
                    self._doing("Cooling down")
                    self._pause(self._profile.cooldown_s)
                self._doing(f"Timing {cell.id.label}")
                target = IntervalTarget(self._profile, self._recorder, cell.id.label)
                with self._attempt(worker, cell, "timed") as repeats:
                    primed += self._prime(worker, plan.priming_jobs(self._profile, cell)[primed:])
                    self._time(worker, cell, range(-self._profile.warmups, self._profile.repeats), repeats)
                    while target.needs_more(repeats):
                        self._time(worker, cell, [len(repeats)], repeats)

    def _prime(self, worker: Workload, jobs: list[Job]) -> int:
        """Returns how many ran. A slow cell gains little from them, so it leaves the rest to the next cell."""
        deadline = None
        for done, job in enumerate(jobs):
            if deadline and time.monotonic() > deadline:
                return done
            worker.ask(job)
            self._recorder.watch()
            deadline = deadline or time.monotonic() + _PRIMING_S  # the first may have compiled kernels
        return len(jobs)

    def _time(self, worker: Workload, cell: PlannedCell, numbers: Iterable[int], repeats: list[Generation]) -> None:
        """The jobs go together: a worker that waits for the next one loses its CPU, which lengthens TTFT."""
        jobs = [plan.timed_job(self._profile, cell, number) for number in numbers]
        for job, generation in zip(jobs, worker.ask_each(jobs), strict=True):
            self._recorder.watch()
            if not job.warmup:
                repeats.append(generation)

    def _traced_pass(self, nsys: Nsys) -> None:
        for cell in self._todo("traced"):
            if (status := self._entries[cell.id]["timed"]) != "done":
                self._entries[cell.id]["traced"] = status
                self._ended += 1
        if not (cells := [cell for cell in self._todo("traced") if self._entries[cell.id]["timed"] == "done"]):
            return
        on_gpu = self._manifest["engine"] is not None and self._manifest["engine"]["device"] == "cuda"
        command = sweep_command(nsys, self._profile, self._recorder.folder.path, on_gpu=on_gpu, counters=self._counters)
        command = self._session.launch_command if self._session else command
        self._manifest["nsys_command"] = mask_command(command)
        self._manifest["trace_scope"] = "windows" if plan.is_windowed(self._profile) else "all"
        self._manifest["traces"] = []
        self._recorder.save()
        for stale in trace_files(self._recorder.folder.path):
            stale.unlink()
        folder = self._recorder.folder.path
        receiving = contextlib.nullcontext() if self._session else receiving_reports(folder)  # a window has its own
        with collect_trace(nsys, folder, self._manifest, needs_kernels=on_gpu), receiving:
            with self._loaded, self._for_pass(command) as worker:
                self._trace_cells(worker, cells)
            self._recorder.stop_power()

    def _trace_cells(self, worker: Workload, cells: list[PlannedCell]) -> None:
        """nsys gives one capture window per report, so every warm-up comes before it opens."""
        with contextlib.ExitStack() as capture:
            if self._session:
                worker.ask(BeginTracedPass())
            if self._session and not plan.is_windowed(self._profile):
                capture.enter_context(self._session.window(self._recorder.folder.path, TRACE_STEM, worker.tmpdir))
            self._warm_up(worker, cells)
            if self._session and plan.is_windowed(self._profile):
                capture.enter_context(self._session.window(self._recorder.folder.path, TRACE_STEM, worker.tmpdir))
                time.sleep(_SESSION_SETTLES_S)
            elif plan.is_windowed(self._profile):
                worker.ask(StartCapture())
            for cell in cells:
                self._doing(f"Tracing {cell.id.label}")
                with self._attempt(worker, cell, "traced") as windows:
                    for job in self._traced_jobs(cell, warmup=False):
                        windows.append(worker.ask(job))
                        self._recorder.watch()
            self._doing("Writing the trace")

    def _warm_up(self, worker: Workload, cells: list[PlannedCell]) -> None:
        for cell in cells:
            self._doing(f"Warming up {cell.id.label} under nsys")
            with contextlib.suppress(OutOfMemory, CellFailed):  # the cell's real attempt records it
                for job in self._traced_jobs(cell, warmup=True) if self._profile.warmups else ():
                    worker.ask(job)

    def _traced_jobs(self, cell: PlannedCell, *, warmup: bool) -> list[Job]:
        lengths = [
            max(request.output_tokens or cell.scenario.output_tokens for request in generation.requests)
            for key, generation in self._generations.items()
            if key.cell == cell.id and key.run_pass == "timed"
        ]
        return plan.traced_jobs(self._profile, cell, statistics.median_low(lengths), warmup=warmup)

    def _for_pass(self, nsys_command: Sequence[str]) -> contextlib.AbstractContextManager[Workload]:
        """A worker of the pass's own, or the one that both share."""
        if not self._session:
            return self._engine(nsys_command)
        self._worker = self._worker or self._loaded.enter_context(self._engine(self._session.launch_command))
        return contextlib.nullcontext(self._worker)

    @contextlib.contextmanager
    def _engine(self, nsys_command: Sequence[str]) -> Iterator[Workload]:
        self._doing("Loading the model" + (" under nsys" if nsys_command else ""))
        worker = Workload(self._recorder.log, self._recorder.watch)
        env = {environment.RUN_DIR: str(self._recorder.folder.path.absolute()), "PYTHONSAFEPATH": "1"}
        with worker.running(nsys_command, WORKER, (), env):
            try:
                self._note_engine(
                    worker.ask(LoadEngine(self._profile, traced=bool(nsys_command) and not self._session))
                )
                yield worker
            except BaseException:
                worker.stop()
                raise
            if status := worker.finish():
                raise worker.failure("After its last cell, the engine's process", status)

    def _note_engine(self, info: EngineInfo) -> None:
        """The manifest describes the engine as it first loaded: in the timed pass."""
        first = self._manifest["engine"] = self._manifest["engine"] or info
        if not self._outside_server and _identity(first) != _identity(info):
            raise HarnessError(
                f"The run began with {_identity(first)}, and now has {_identity(info)}.", "Start a new run instead."
            )
        if self._manifest["settings"] and self._profile.model == "auto":
            self._manifest["settings"]["model"] = info["model"]["name"]
        power = self._profile.power
        self._recorder.start_power(power.gpus or info["gpu_uuids"], power.interval_ms, power.idle_s)
        self._recorder.save()

    @contextlib.contextmanager
    def _attempt(self, worker: Workload, cell: PlannedCell, run_pass: Pass) -> Iterator[list[Generation]]:
        """Collects a cell's generations and records how it ends. A fault of the cell alone does not end the run."""
        generations: list[Generation] = []
        try:
            yield generations
        except OutOfMemory as error:
            self._record(worker, cell, run_pass, "out_of_memory", [], error)
        except HarnessError as error:
            self._record(worker, cell, run_pass, "failed", generations, error)
            if not isinstance(error, CellFailed):
                raise
        else:
            self._record(worker, cell, run_pass, "done", generations, None)

    def _record(
        self,
        worker: Workload,
        cell: PlannedCell,
        run_pass: Pass,
        status: CellStatus,
        generations: list[Generation],
        error: HarnessError | None,
    ) -> None:
        numbered = enumerate(self._with_memory(worker, generations), 1)
        rows = {Key(cell.scenario.name, cell.batch_size, run_pass, n): one for n, one in numbered}
        self._recorder.folder.append(rows)
        self._generations |= rows
        self._entries[cell.id][run_pass] = status
        if error:
            self._entries[cell.id]["error"] = redact(str(error))
            self._progress.say(f"{cell.id.label}: {redact(error.cause.splitlines()[0])}")
        if self._recorder.sampler and not self._outside_server:
            self._recorder.sampler.check_tenants()
        self._recorder.warn(worker.warnings)
        self._recorder.save()
        self._ended += 1

    def _with_memory(self, worker: Workload, generations: list[Generation]) -> list[Generation]:
        """Read once, as the cell ends, since the engine does not wait between repeats."""
        gpu = self._recorder.sampler.memory() if self._recorder.sampler else None
        machine = psutil.virtual_memory()
        with_memory = functools.partial(
            replace,
            gpu_used_bytes=gpu.used_bytes if gpu else None,
            gpu_free_bytes=gpu.free_bytes if gpu else None,
            gpu_total_bytes=gpu.total_bytes if gpu else None,
            process_rss_bytes=None if self._outside_server else family_rss_bytes(worker.pid),
            machine_used_bytes=machine.total - machine.available,
            machine_total_bytes=machine.total,
        )
        return [replace(one, repeat=with_memory(one.repeat)) for one in generations]

    def _pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.2))
            self._recorder.watch()

    def _doing(self, what: str) -> None:
        self._progress.update(what, self._ended / self._planned)

    def _gauges(self) -> str:
        sampler = self._recorder.sampler
        watts, memory = (sampler.latest_w(), sampler.memory()) if sampler else (None, None)
        shown = [] if watts is None else [f"{watts:.0f} W"]
        if memory:
            shown.append(f"{memory.used_bytes / 2**30:.1f}/{memory.total_bytes / 2**30:.0f} GiB")
        return "  ".join(shown)


def _identity(info: EngineInfo) -> str:
    model = info["model"]
    return f"{model['name']} (revision {model['revision']}, {model['dtype']}) on {info['device']}"
