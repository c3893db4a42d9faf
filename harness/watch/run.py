"""A watch as a library call: find the server, read it until the end, and analyze the folder."""

import contextlib
import os
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harness.analysis.base.errors import Notice
from harness.analysis.runfolder.files import OWN_STEP_LOG, WATCHED_METRICS
from harness.analysis.runfolder.load import LoadEntry, LoadRun
from harness.analysis.runfolder.manifest import LOAD_FORMAT_VERSION, Manifest
from harness.analysis.runfolder.steplog import WRITE_EVERY_S
from harness.analysis.runfolder.watched import MetricsSpan
from harness.analysis.traffic.entries import add_load
from harness.capture.hook_reports import hook_faults
from harness.capture.recording import Recorder, RunFailed, new_manifest
from harness.capture.runs import RunOptions, RunResult, capture_and_analyze
from harness.environment import STEP_LOG
from harness.load.server import ServerPlan
from harness.power.sampler import Sampler
from harness.power.usage import BoardSearch
from harness.progress import ProgressDisplay
from harness.watch.live import LiveView
from harness.watch.loop import WatchLoop
from harness.watch.server import WatchedServer
from harness.watch.settings import WatchSettings
from harness.watch.started import StartedServer, noting_hangup
from harness.watch.steps import StepFollower, check_step_log


def run_watch(
    settings: WatchSettings, folder: Path, options: RunOptions | None = None, stop: threading.Event | None = None
) -> RunResult:
    """It ends after `settings.duration_s`, at Ctrl-C or SIGTERM, or when another thread sets `stop`."""
    chosen, ending = options or RunOptions(), stop or threading.Event()
    result = capture_and_analyze(lambda: capture_watch(settings, folder, chosen, ending), folder, chosen)
    if result.failure and not result.page and (folder / WATCHED_METRICS).exists():
        kept = f"What was watched is kept; `harness analyze {shlex.quote(str(folder))}` makes its report."
        result.failure.remedy = f"{result.failure.remedy} {kept}".strip()
    return result


def capture_watch(settings: WatchSettings, folder: Path, options: RunOptions, stop: threading.Event) -> None:
    recorder = Recorder(folder, _new(settings, options.label))
    try:
        (_watch_started if settings.command else _watch_running)(recorder, settings, stop)
    except RunFailed as failure:
        failure.has_results = (folder / WATCHED_METRICS).exists()
        raise


def _watch_running(recorder: Recorder, settings: WatchSettings, stop: threading.Event) -> None:
    """The server comes first, so that a wrong URL leaves the folder as it was."""
    if settings.steps:
        check_step_log(settings.steps)
    with contextlib.closing(WatchedServer(settings.address, settings.model)) as server:
        _describe(recorder.manifest, server)
        with recorder.recording(fresh=True):
            _watch(recorder, server, settings, stop)


def _watch_started(recorder: Recorder, settings: WatchSettings, stop: threading.Event) -> None:
    """Once the server is watched, it may be in use. So only a watch that ends as it was asked to stops it."""
    plan = ServerPlan.of(settings.command or (), settings.url)
    own_log = recorder.folder.path / OWN_STEP_LOG
    steps = settings.steps or Path(os.environ.get(STEP_LOG) or own_log).expanduser()
    with recorder.recording(fresh=True), noting_hangup() as hung_up:
        started, runs_on = StartedServer(plan, recorder.log, steps), False
        try:
            with ProgressDisplay() as display:
                display.update("Starting the server", 0)
                started.wait_until_ready()
            with contextlib.closing(WatchedServer(started.address, settings.model)) as server:
                _describe(recorder.manifest, server)
                runs_on = True
                _watch(recorder, server, replace(settings, steps=steps), stop, lambda: started.runs)
            runs_on = hung_up.is_set()
            _warn_of_hook(recorder)
            started.check("The server")
        except KeyboardInterrupt:
            runs_on = hung_up.is_set()
            raise
        finally:
            if runs_on and started.runs:
                with contextlib.suppress(OSError):  # the terminal may be gone
                    print(f"The server runs on at {plan.url}. {started.how_to_stop}.", file=sys.stderr)
            else:
                started.stop()
                shutil.rmtree(own_log, ignore_errors=True)


def _warn_of_hook(recorder: Recorder) -> None:
    recorder.warn(hook_faults(recorder.log))
    if not recorder.manifest["engine"]:
        message = (
            f"Our hook did not load in this {recorder.manifest['watch']['engine']}, so the figures are from its "
            "metrics alone. It needs vLLM or SGLang, with harness installed in its environment; see workload.log."
        )
        recorder.warn([Notice(code="no_hook", message=message)])


def _watch(
    recorder: Recorder,
    server: WatchedServer,
    settings: WatchSettings,
    stop: threading.Event,
    goes_on: Callable[[], bool] = lambda: True,
) -> None:
    steps = StepFollower(settings.steps, server.address.port, recorder) if settings.steps else None
    _start_power(recorder, server)
    [entry], sampler = recorder.manifest["load"]["loads"], recorder.sampler
    first = server.first_reading()
    if sampler:
        sampler.sample()
    entry["start_ns"] = first.unix_ns
    recorder.save()
    with LiveView(server.address.root, settings.slo, shown=settings.shows_live) as view:

        def each_time(span: MetricsSpan | None) -> None:
            if sampler:
                sampler.sample()
            view.show(span, sampler.latest_w() if sampler else None)
            recorder.watch()
            if steps:
                steps.copy()
            if not goes_on():
                stop.set()

        WatchLoop(recorder.folder.path, first, server.read, each_time).run(settings.duration_s, stop)
    entry["arrivals_end_ns"] = entry["end_ns"] = time.time_ns()
    if steps:
        time.sleep(3 * WRITE_EVERY_S)  # for the server to write its last steps
        steps.copy()


def _start_power(recorder: Recorder, server: WatchedServer) -> None:
    """Idle power stays unknown, since the server is in use."""
    if not server.is_local:
        message = "The server is on another machine, so its power is unknown. Run harness there to get joules."
        recorder.warn([Notice(code="remote_server", message=message)])
        return
    engine = recorder.manifest["engine"]
    gpus = BoardSearch(starts_later=False).for_server(server.pids, engine["gpu_uuids"] if engine else None)
    recorder.warn(gpus.notices)
    if gpus.uuids != []:
        recorder.sampler = Sampler(recorder.folder.power_log(recorder.manifest), gpus.uuids, seldom=True)
        recorder.manifest["gpus"] = recorder.sampler.describe()


def _new(settings: WatchSettings, label: str | None) -> Manifest:
    recorded = settings.recorded()  # first, so that the URL's login is known when the command line is masked
    manifest = new_manifest("load", "watch", label)
    manifest["format_version"] = LOAD_FORMAT_VERSION
    manifest["load"] = LoadRun(settings=recorded, server=None, loads=[_entry()], config_words=None)
    return manifest


def _describe(manifest: Manifest, server: WatchedServer) -> None:
    manifest["load"]["server"], manifest["watch"] = server.info(), server.record()


def _entry() -> LoadEntry:
    """It is done from the start: whenever the watcher ends, what it has read counts."""
    return add_load([]) | {"name": "watched", "status": "done"}
