"""A load run as a library call: start or find the server, load it, and analyze the folder.

What stops a run from beginning is raised. Once it has begun, a failure is returned with whatever was measured.
"""

import contextlib
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import HarnessError, Notice, UsageError
from harness.analysis.base.secrets import MASK, mask_command
from harness.analysis.evidence.unserved import cut_silent_windows, cut_unserved_loads, restated
from harness.analysis.runfolder.files import MANIFEST
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.load import LoadRun, LoadStage, ServerInfo
from harness.analysis.runfolder.load_requests import drop_requests, read_requests
from harness.analysis.runfolder.manifest import LOAD_FORMAT_VERSION, Manifest, is_watched, run_kind
from harness.analysis.runfolder.profile import Power
from harness.analysis.runfolder.validation import checked_manifest
from harness.capture.recording import Recorder, RunFailed, new_manifest
from harness.capture.runs import RunOptions, RunResult, capture_and_analyze
from harness.config.locality import runs_here, server_processes
from harness.config.server_config import with_config_file
from harness.load.address import ServerAddress
from harness.load.client.pool import SenderPool
from harness.load.handshake import Terms, quoted, shake_hands
from harness.load.inputs import learn_files
from harness.load.liveness import Liveness, ServerHung
from harness.load.measuring import LoadMeasurer
from harness.load.observer import Observer
from harness.load.overflow import context_notices
from harness.load.plan import Plan
from harness.load.preview import DRAWN_REPLAY, file_lines
from harness.load.prompts import Writer
from harness.load.server import ServerPlan, started
from harness.load.settings import LoadSettings
from harness.load.sweep import LoadSweep
from harness.power.usage import BoardSearch, BoardsInUse
from harness.progress import ProgressDisplay


@dataclass(frozen=True)
class Limits:
    """For a caller that tries many settings."""

    stop_hopeless: bool = False  # end a load's arrivals once it has clearly missed the SLO
    # Called once a started server has been measured, and before it is stopped.
    afterwards: Callable[[ServerAddress, Writer], None] | None = None


def run_load(
    settings: LoadSettings, folder: Path, options: RunOptions | None = None, limits: Limits | None = None
) -> RunResult:
    chosen = options or RunOptions()
    return capture_and_analyze(lambda: capture_load(settings, folder, chosen, limits or Limits()), folder, chosen)


def settings_to_resume(folder: Path, given: dict[str, Any]) -> LoadSettings:
    """Those that the run in the folder began with, and over them the fields that are given again."""
    return replace(LoadSettings.from_recorded(_read(folder)["load"]["settings"]), **given)


def capture_load(settings: LoadSettings, folder: Path, options: RunOptions, limits: Limits) -> None:
    plan = Plan.of(settings)
    manifest = _resumed(plan, folder, options.nsys_path) if options.resume else _new(plan, options.label)
    if manifest["status"] == "complete":
        return
    try:
        with SenderPool() as senders, ProgressDisplay() as display:
            for line in file_lines(plan):
                display.say(line)
            _Run(plan, Recorder(folder, manifest), options, limits, senders, display).run()
    except RunFailed as failure:
        loads = manifest["load"]["loads"]
        failure.has_results = any(load["status"] != "pending" for load in loads)
        if not isinstance(failure.__cause__, UsageError):  # the same settings would be refused again
            kept = "Finished requests are kept; " if failure.has_results else ""
            failure.remedy = f"{kept}`harness load --resume -o {shlex.quote(str(folder))}` runs what did not finish."
        raise


class _Run:
    def __init__(
        self,
        plan: Plan,
        recorder: Recorder,
        options: RunOptions,
        limits: Limits,
        senders: SenderPool,
        display: ProgressDisplay,
    ) -> None:
        self._plan, self._settings, self._recorder, self._options = plan, plan.settings, recorder, options
        self._limits, self._senders, self._display = limits, senders, display
        self._record = recorder.manifest["load"]
        self._handshake_s = 0.0

    def run(self) -> None:
        if self._settings.command:
            self._load_started(ServerPlan.of(self._settings.command, self._settings.url))
        else:
            self._load_running(ServerAddress.parse(self._settings.url or ""))

    def _load_running(self, address: ServerAddress) -> None:
        terms = self._shake_hands(address, None)  # first, so that a wrong URL leaves the folder as it was
        with self._recording():
            gpus = BoardSearch(starts_later=False).for_server(server_processes(address.host, address.port))
            sweep = self._sweep(address, terms, gpus, self._recorder.watch)
            with self._requiring_service():
                sweep.run_timed()

    def _load_started(self, plan: ServerPlan) -> None:
        recorder, address = self._recorder, ServerAddress.parse(plan.url)
        observer = Observer(replace(self._settings, command=plan.command), recorder, self._options.nsys_path)
        with self._recording(), observer.serving() as launch:
            boards = BoardSearch(starts_later=True)
            file_words = with_config_file(plan.command).file_words
            self._record["config_words"] = None if file_words is None else mask_command(file_words)
            self._display.update("Starting the server", 0)
            timeout_s = self._settings.start_timeout_s

            def watch() -> None:
                recorder.watch()
                observer.starting(self._display.say)

            with started(plan, recorder.log, timeout_s, watch, launch.prefix, launch.env) as server:
                terms = self._shake_hands(address, server.ready_s)
                gpus = boards.for_server([server.workload.pid], observer.ready())
                if engine := recorder.manifest["engine"]:
                    terms = terms.past_a_router(engine["name"])
                sweep = self._sweep(address, terms, gpus, server.check)
                with self._requiring_service():
                    sweep.run_timed()
                    self._reopen_cut_windows()
                    sweep.run_traced(partial(observer.window, server.workload.tmpdir))
                self._display.update("Stopping the server", 0)
                recorder.stop_power()
                if self._limits.afterwards:
                    self._limits.afterwards(address, terms.writer)
                observer.stopping()

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        with self._recorder.recording(fresh=not self._options.resume):
            if self._options.resume:
                self._forget_unfinished()
            yield

    @contextlib.contextmanager
    def _requiring_service(self) -> Iterator[None]:
        """However the block ends, nothing counts as done that the server did not serve."""
        manifest, folder = self._recorder.manifest, self._recorder.folder.path
        try:
            yield
        except HarnessError as error:
            requests = read_requests(folder)
            cut_unserved_loads(manifest, requests)
            if isinstance(error, ServerHung):
                cut_silent_windows(manifest, requests, is_confirmed=lambda _: True)
            raise
        if cause := cut_unserved_loads(manifest, read_requests(folder)):
            raise HarnessError(cause)

    def _forget_unfinished(self) -> None:
        unwanted: list[tuple[int, LoadStage]] = []
        for load in self._record["loads"]:
            if load["status"] != "done":
                load["status"], load["error"] = "pending", None
                unwanted += [(load["load"], "warmup"), (load["load"], "timed")]
            if load["traced"] != "done":
                unwanted.append((load["load"], "traced"))
        if any(load["status"] == "done" for load in self._record["loads"]):
            message = "This run was resumed, so its loads were measured in more than one stretch of time."
            self._recorder.warn([Notice(code="resumed", message=message)])
        self._recorder.save()
        drop_requests(self._recorder.folder.path, unwanted)

    def _reopen_cut_windows(self) -> None:
        """They stay cut until a server is ready for them, so that a resume which fails sooner leaves them out too."""
        for load in self._record["loads"]:
            if load["traced"] == "cut":
                load["traced"] = "pending"

    def _shake_hands(self, address: ServerAddress, ready_s: float | None) -> Terms:
        self._display.update("Asking the server what it takes", 0)
        began_s = time.monotonic()
        terms = shake_hands(address, self._settings, self._plan.prompts, has_turns=self._plan.has_turns)
        self._handshake_s = time.monotonic() - began_s
        model, before = quoted(terms.writer.model), self._record["server"]
        if before and before["model"] != model:
            raise HarnessError(f"The run began on {before['model']}, and the server has {model}.", "Start a new run.")
        too_long = context_notices(self._plan, terms.writer, terms.max_context_tokens)
        self._recorder.warn(too_long)
        for notice in too_long:
            self._display.say(notice["message"])
        self._record["settings"]["endpoint"] = terms.writer.endpoint
        self._record["server"] = ServerInfo(
            url=address.root,
            model=model,
            local=runs_here(address.host, address.port),
            software=terms.software,
            max_context_tokens=terms.max_context_tokens,
            ready_s=ready_s,
            prompts=terms.writer.kind,
            fixed_output=terms.writer.fixes_output,
        )
        return terms

    def _rule_out_hang(self, address: ServerAddress, terms: Terms) -> None:
        """Unless the handshake was too quick for a timeout, or got the server to count a prompt's tokens."""
        was_slow = self._handshake_s >= self._settings.timeout_s
        uncounted = self._plan.prompts or any(notice["code"] == "prompt_length_unchecked" for notice in terms.notices)
        if was_slow and uncounted:
            Liveness(address, terms.writer, self._settings.timeout_s).require("before the first load")

    def _sweep(self, address: ServerAddress, terms: Terms, gpus: BoardsInUse, watch: Callable[[], None]) -> LoadSweep:
        self._rule_out_hang(address, terms)
        self._recorder.warn(terms.notices)
        if (replay := self._plan.traffic.replay) and replay.is_drawn:
            self._recorder.warn([Notice(code="replay_approximate", message=DRAWN_REPLAY)])
        if (server := self._record["server"]) and server["local"]:
            self._display.update("Measuring idle power", 0)
            self._recorder.warn(gpus.notices)
            self._recorder.start_power(gpus.uuids, Power().interval_ms, Power().idle_s)
        else:
            message = "The server is on another machine, so its power is unknown. Run harness there to get joules."
            self._recorder.warn([Notice(code="remote_server", message=message)])
        plan = self._plan.fitted_to(self._recorder.manifest)
        self._recorder.save()
        stop_hopeless = self._limits.stop_hopeless
        measurer = LoadMeasurer(
            plan, self._recorder, address, terms.writer, self._senders, self._display, watch, stop_hopeless
        )
        return LoadSweep(measurer)


def _new(plan: Plan, label: str | None) -> Manifest:
    settings = plan.settings.recorded()  # first, so that the URL's login is known when the command line is masked
    manifest = new_manifest("load", "load", label)
    manifest["format_version"] = LOAD_FORMAT_VERSION
    manifest["load"] = LoadRun(settings=settings, server=None, loads=plan.first_loads(), config_words=None)
    return manifest


def _resumed(plan: Plan, folder: Path, nsys_path: str | None) -> Manifest:
    manifest, now = _read(folder), dict(plan.settings.recorded())
    learn_files(manifest["load"]["settings"], plan.settings.recorded())
    before = dict(manifest["load"]["settings"])
    now["endpoint"] = now["endpoint"] or before["endpoint"]
    if changed := [name for name in now if now[name] != before[name]]:
        raise UsageError(
            f"The run in {folder} began with other settings for: {', '.join(changed)}.",
            f"Finish it with `harness load --resume -o {folder}` alone, or start a new run.",
        )
    manifest = restated(manifest, read_requests(folder), folder, nsys_path)
    if manifest["status"] != "complete" and any(MASK in word for word in plan.settings.command or ()):
        raise UsageError("The run's command held a secret, which was not kept.", "Give the command again after `--`.")
    return manifest


def _read(folder: Path) -> Manifest:
    if not RunFolder(folder).exists():
        raise UsageError(f"There is no run to resume in {folder}.", "Write `harness load --resume -o RUN_DIR`.")
    manifest = checked_manifest(RunFolder(folder).read_manifest(), folder / MANIFEST)
    if run_kind(manifest) != "load":
        raise UsageError(f"{folder} holds no load run.", f"Write `harness profile --resume {folder}`.")
    if is_watched(manifest):
        raise UsageError(f"{folder} holds a watch, which cannot be resumed.", "Start a new one with `harness watch`.")
    return manifest
