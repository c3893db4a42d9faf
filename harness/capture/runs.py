"""Run, then analyze: a profile's sweep, or the user's own command under nsys.

What stops a run from beginning is raised, and leaves the folder as it was. Once it has begun, a failure is returned.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness import environment
from harness.analysis.base.errors import HarnessError, Notice, UsageError
from harness.analysis.base.secrets import mask_command, mask_settings
from harness.analysis.energy.money import run_prices
from harness.analysis.evidence.inputs import find_inputs
from harness.analysis.evidence.options import Options
from harness.analysis.outputs.writing import Output, analyze_into
from harness.analysis.runfolder.engines import ENGINES
from harness.analysis.runfolder.files import MANIFEST
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.manifest import CellEntry, run_kind, without_secrets
from harness.analysis.runfolder.profile import Power, Profile
from harness.analysis.runfolder.range_names import SGLANG_RANGES
from harness.analysis.runfolder.validation import checked_manifest
from harness.analysis.schema.options import Prices
from harness.analysis.schema.summary import Summary
from harness.capture import preflight
from harness.capture.hook_reports import hook_faults, note_engine
from harness.capture.recording import Recorder, RunFailed, RunStopped, check_free, new_manifest
from harness.capture.sweep import Sweep
from harness.config import plan
from harness.launch.counters import LONG_TRACE_HZ, sweep_frequency_hz
from harness.launch.reports import receiving_reports
from harness.launch.signals import Interrupted
from harness.launch.tracing import collect_trace, stop_collecting, user_command
from harness.launch.workload import Workload
from harness.power.selection import other_tenants
from harness.progress import ProgressDisplay


@dataclass(frozen=True)
class RunOptions:
    label: str | None = None
    nsys_path: str | None = None
    force: bool = False  # replace the run in the folder
    resume: bool = False  # finish it, with the profile that it began with
    prices: Prices = field(default_factory=Prices)
    infer_phases: bool = False

    def __post_init__(self) -> None:
        if self.force and self.resume:
            raise UsageError("--resume finishes a run and --force replaces it.", "Give one of them.")


@dataclass(frozen=True)
class RunResult:
    """A run that failed or was interrupted still has the summary of whatever it did measure."""

    summary: Summary | None = None
    page: Path | None = None
    failure: HarnessError | None = None


def run_profile(profile: Profile, folder: Path, options: RunOptions) -> RunResult:
    capture = _resume_sweep if options.resume else _new_sweep
    return capture_and_analyze(lambda: capture(profile, folder, options), folder, options)


def run_command(
    command: Sequence[str], nsys_args: Sequence[str], folder: Path, options: RunOptions, *, counters: bool = False
) -> RunResult:
    return capture_and_analyze(lambda: _trace_command(command, nsys_args, folder, options, counters), folder, options)


def run_to_resume(given: Path | None) -> Path:
    """The folder of a run that is named by its folder or its manifest."""
    folder = given.parent if given and given.name == MANIFEST else given
    if not folder or not RunFolder(folder).exists():
        raise UsageError(f"There is no run to resume in {folder or '.'}.", "Write `harness profile --resume RUN_DIR`.")
    return folder


def capture_and_analyze(capture: Callable[[], None], folder: Path, options: RunOptions) -> RunResult:
    preflight.check_platform()
    check_free(folder, force=options.force or options.resume)
    try:
        capture()
    except RunFailed as failure:
        with contextlib.suppress(OSError):  # the run's own failure is the one to tell
            if failure.has_results:
                result = _analyze(folder, options)
                only_the_analysis_failed = result.failure and isinstance(failure, RunStopped)
                return result if only_the_analysis_failed else replace(result, failure=failure)
        return RunResult(failure=failure)
    return _analyze(folder, options)


def _analyze(folder: Path, options: RunOptions) -> RunResult:
    try:
        with ProgressDisplay() as display:
            asked = Options(nsys_path=options.nsys_path, prices=options.prices, infer_phases=options.infer_phases)
            inputs = find_inputs([folder], asked)
            outcome = analyze_into(Output(folder), inputs, display.update)
    except HarnessError as error:
        return RunResult(failure=error)
    return RunResult(outcome.summary, outcome.page, outcome.failure)


def _new_sweep(profile: Profile, folder: Path, options: RunOptions) -> None:
    manifest = new_manifest("sweep", profile.name, options.label)
    manifest["settings"] = _recorded(profile)
    traced = profile.trace.enabled
    manifest["cells"] = [
        CellEntry(
            scenario=cell.scenario.name,
            batch_size=cell.batch_size,
            timed="pending",
            traced="pending" if traced else None,
            error=None,
        )
        for cell in plan.cells(profile)
    ]
    _sweep(profile, Recorder(folder, manifest), options, fresh=True)


def _resume_sweep(profile: Profile, folder: Path, options: RunOptions) -> None:
    manifest = checked_manifest(RunFolder(folder).read_manifest(), folder / MANIFEST)
    if run_kind(manifest) == "load":
        raise UsageError(f"{folder} holds a load run.", f"Write `harness load --resume {folder}`.")
    if run_kind(manifest) != "sweep":
        raise UsageError(f"{folder} holds a traced command, which cannot be resumed.", "Run the command again.")
    before, now = without_secrets(manifest)["settings"] or {}, _recorded(profile)
    if profile.model == "auto":
        now["model"] = before.get("model")
    if changed := [key for key in before if before[key] != now.get(key)]:
        raise UsageError(
            f"The run in {folder} began with other settings for: {', '.join(changed)}.",
            f"Finish it with `harness profile --resume {folder}` alone, or start a new run.",
        )
    recorder = Recorder(folder, manifest)
    if manifest["status"] != "complete":
        message = "This run was resumed, so its cells were measured in more than one process and stretch of time."
        recorder.warn([Notice(code="resumed", message=message)])
        _sweep(profile, recorder, options, fresh=False)


def _trace_command(
    command: Sequence[str], nsys_args: Sequence[str], folder: Path, options: RunOptions, counters: bool
) -> None:
    if not shutil.which(command[0]):
        raise UsageError(f"Cannot run {command[0]}: there is no such program.", "A script needs `python` before it.")
    recorder = Recorder(folder, new_manifest("command", "command", options.label))
    manifest = recorder.manifest
    nsys = preflight.prepare_tracing(recorder, options.nsys_path)
    sampling = preflight.prepare_counters(recorder, nsys, LONG_TRACE_HZ) if counters else {}
    prefix = user_command(nsys, folder, nsys_args, sampling)
    manifest["nsys_command"], manifest["trace_scope"] = mask_command([*prefix, *command]), "all"
    with recorder.recording(fresh=True):
        recorder.warn(other_tenants(None))
        recorder.start_power(None, Power().interval_ms, Power().idle_s)
        workload = Workload(recorder.log, recorder.watch, echo=_echo)
        env = {
            environment.TRACE_STEPS: "1",
            environment.TRACE_TO_EXIT: "1",
            environment.RUN_DIR: str(folder.absolute()),
            SGLANG_RANGES: os.environ.get(SGLANG_RANGES, "1"),
        }
        with (
            collect_trace(nsys, folder, manifest, needs_kernels=bool(manifest["gpus"])),
            receiving_reports(folder),
            workload.running(prefix, "harness.launch.handover", command, env),
        ):
            try:
                status = workload.finish()
            except BaseException as error:
                _echo("Writing the trace. Press Ctrl-C again to give it up.\n")
                stop_collecting(prefix, workload.tmpdir)
                workload.stop(error.signal if isinstance(error, Interrupted) else signal.SIGINT)
                raise
            finally:
                note_engine(recorder)
                recorder.warn(hook_faults(recorder.log))
            recorder.stop_power()
            if status:
                raise workload.failure("The command", status)


def _sweep(profile: Profile, recorder: Recorder, options: RunOptions, *, fresh: bool) -> None:
    if options.prices != Prices():
        recorder.manifest["prices"] = run_prices(options.prices, recorder.manifest)
    nsys = preflight.prepare_tracing(recorder, options.nsys_path) if profile.trace.enabled else None
    preflight.check_engine(profile)
    counters = {}
    if nsys and profile.trace.counters:
        counters = preflight.prepare_counters(recorder, nsys, sweep_frequency_hz(profile))
    with recorder.recording(fresh=fresh):
        if not ENGINES[profile.engine].outside_server and profile.hf.device != "cpu":
            recorder.warn(other_tenants(profile.power.gpus))
        Sweep(profile, recorder, nsys, counters).run()


def _recorded(profile: Profile) -> dict[str, object]:
    """The settings as the manifest holds them: as JSON, and without any token or password."""
    settings: dict[str, object] = json.loads(profile.model_dump_json())
    return {**mask_settings(settings), "scenarios": settings["scenarios"]}


def _echo(line: str) -> None:
    sys.stderr.write(line)  # stdout holds only our results
