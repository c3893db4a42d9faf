"""A watch as a library call: find the server, read it until the end, and analyze the folder."""

import contextlib
import threading
import time
from pathlib import Path

from harness.analysis.base.errors import Notice
from harness.analysis.runfolder.files import WATCHED_METRICS
from harness.analysis.runfolder.load import LoadEntry, LoadRun
from harness.analysis.runfolder.manifest import LOAD_FORMAT_VERSION, Manifest
from harness.analysis.runfolder.watched import MetricsSpan
from harness.capture.recording import Recorder, RunFailed, new_manifest
from harness.capture.runs import RunOptions, RunResult, capture_and_analyze
from harness.power.sampler import Sampler
from harness.power.usage import BoardSearch
from harness.watch.live import LiveView
from harness.watch.loop import WatchLoop
from harness.watch.server import WatchedServer
from harness.watch.settings import WatchSettings


def run_watch(
    settings: WatchSettings, folder: Path, options: RunOptions | None = None, stop: threading.Event | None = None
) -> RunResult:
    """It ends after `settings.duration_s`, at Ctrl-C or SIGTERM, or when another thread sets `stop`."""
    chosen, ending = options or RunOptions(), stop or threading.Event()
    return capture_and_analyze(lambda: capture_watch(settings, folder, chosen, ending), folder, chosen)


def capture_watch(settings: WatchSettings, folder: Path, options: RunOptions, stop: threading.Event) -> None:
    # The server comes first, so that a wrong URL leaves the folder as it was.
    with contextlib.closing(WatchedServer(settings.address, settings.model)) as server:
        recorder = Recorder(folder, _new(settings, server, options.label))
        try:
            with recorder.recording(fresh=True):
                _start_power(recorder, server)
                _watch(recorder, server, settings, stop)
        except RunFailed as failure:
            failure.has_results = (folder / WATCHED_METRICS).exists()
            raise


def _watch(recorder: Recorder, server: WatchedServer, settings: WatchSettings, stop: threading.Event) -> None:
    [entry], sampler = recorder.manifest["load"]["loads"], recorder.sampler
    first = server.first_reading()
    if sampler:
        sampler.sample()
    entry["start_ns"] = first.unix_ns
    recorder.save()
    with LiveView(server.address.root, settings.slo) as view:

        def each_time(span: MetricsSpan | None) -> None:
            if sampler:
                sampler.sample()
            view.show(span, sampler.latest_w() if sampler else None)
            recorder.watch()

        WatchLoop(recorder.folder.path, first, server.read, each_time).run(settings.duration_s, stop)
    entry["arrivals_end_ns"] = entry["end_ns"] = time.time_ns()


def _start_power(recorder: Recorder, server: WatchedServer) -> None:
    """Idle power stays unknown, since the server is in use."""
    if not server.is_local:
        message = "The server is on another machine, so its power is unknown. Run harness there to get joules."
        recorder.warn([Notice(code="remote_server", message=message)])
        return
    gpus = BoardSearch(starts_later=False).for_server(server.pids)
    recorder.warn(gpus.notices)
    if gpus.uuids != []:
        recorder.sampler = Sampler(recorder.folder.power_log(recorder.manifest), gpus.uuids, seldom=True)
        recorder.manifest["gpus"] = recorder.sampler.describe()


def _new(settings: WatchSettings, server: WatchedServer, label: str | None) -> Manifest:
    recorded = settings.recorded()  # first, so that the URL's login is known when the command line is masked
    manifest = new_manifest("load", "watch", label)
    manifest["format_version"] = LOAD_FORMAT_VERSION
    manifest["load"] = LoadRun(settings=recorded, server=server.info(), loads=[_entry()], config_words=None)
    manifest["watch"] = server.record()
    return manifest


def _entry() -> LoadEntry:
    """It is done from the start: whenever the watcher ends, what it has read counts."""
    return LoadEntry(
        load=0,
        name="watched",
        rate=None,
        concurrency=None,
        speed=None,
        probe=False,
        duration_s=None,
        seed=None,
        status="done",
        traced=None,
        error=None,
        start_ns=None,
        arrivals_end_ns=None,
        end_ns=None,
        metrics=None,
        client=None,
    )
