"""Starts, resumes and checks the two kinds of run: a profile's sweep, and the user's own command under nsys."""

import json
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from harness.analysis.base.errors import HarnessError, Notice, UsageError
from harness.analysis.base.secrets import redact
from harness.analysis.runfolder.folder import MANIFEST, RunFolder
from harness.analysis.runfolder.manifest import CellEntry
from harness.analysis.runfolder.profile import Power, Profile
from harness.analysis.runfolder.validation import checked_manifest
from harness.analysis.trace.read.nsys import Nsys
from harness.capture import preflight
from harness.capture.recording import Recorder, new_manifest
from harness.capture.sweep import Sweep
from harness.config import plan
from harness.launch.processes import Interrupted
from harness.launch.scrub import hide_from_nsys
from harness.launch.tracing import collect_trace, stop_collecting, sweep_command, user_command
from harness.launch.workload import Workload
from harness.power.sampler import other_tenants


def run_profile(profile: Profile, folder: Path, label: str | None, nsys_path: str | None) -> None:
    manifest = new_manifest("sweep", profile.name, label)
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
    _sweep(profile, Recorder(folder, manifest), nsys_path, fresh=True)


def resume_profile(profile: Profile, folder: Path, nsys_path: str | None) -> None:
    """`profile` must be the one that the run began with."""
    manifest = checked_manifest(RunFolder(folder).read_manifest(), folder / MANIFEST)
    if manifest["kind"] != "sweep":
        raise UsageError(f"{folder} holds a traced command, which cannot be resumed.", "Run the command again.")
    before, now = manifest["settings"] or {}, _recorded(profile)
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
        _sweep(profile, recorder, nsys_path, fresh=False)


def run_command(
    command: Sequence[str], folder: Path, label: str | None, nsys_path: str | None, nsys_args: Sequence[str]
) -> None:
    if not shutil.which(command[0]):
        raise UsageError(f"Cannot run {command[0]}: there is no such program.", "A script needs `python` before it.")
    recorder = Recorder(folder, new_manifest("command", "command", label))
    manifest = recorder.manifest
    nsys = _check_machine(recorder, nsys_path)
    prefix = user_command(nsys, folder, nsys_args)
    manifest["nsys_command"], manifest["trace_scope"] = [redact(part) for part in (*prefix, *command)], "all"
    with recorder.recording(fresh=True):
        recorder.warn(other_tenants(None))
        recorder.start_power(None, Power().interval_ms, Power().idle_s)
        workload = Workload(recorder.log, recorder.watch, echo=_echo)
        env = {"HARNESS_TRACE_STEPS": "1", "HARNESS_RUN_DIR": str(folder.absolute())}
        with (
            collect_trace(nsys, folder, manifest, needs_kernels=bool(manifest["gpus"])),
            workload.running(prefix, "harness.launch.handover", command, env),
        ):
            try:
                status = workload.finish()
            except BaseException as error:
                _echo("Writing the trace. Press Ctrl-C again to give it up.\n")
                stop_collecting(prefix)
                workload.stop(error.signal if isinstance(error, Interrupted) else signal.SIGINT)
                raise
            recorder.stop_power()
            if status:
                raise workload.failure("The command", status)


def _sweep(profile: Profile, recorder: Recorder, nsys_path: str | None, *, fresh: bool) -> None:
    nsys = _check_machine(recorder, nsys_path) if profile.trace.enabled else None
    sweep_command(None, profile, recorder.folder.path, on_gpu=True)  # refuses bad nsys flags before the timed pass
    preflight.check_engine(profile)
    with recorder.recording(fresh=fresh):
        if profile.engine != "ollama" and profile.hf.device != "cpu":  # Ollama's server is another process by design
            recorder.warn(other_tenants(profile.power.gpus))
        Sweep(profile, recorder, nsys).run()


def _check_machine(recorder: Recorder, nsys_path: str | None) -> Nsys:
    hide_from_nsys()
    nsys = preflight.check_nsys(nsys_path)
    recorder.manifest["versions"]["nsys"] = nsys.version
    try:
        preflight.check_space(recorder.folder.path)
    except HarnessError as error:  # a small trace may still fit
        recorder.warn([Notice(code="low_disk", message=str(error))])
    return nsys


def _recorded(profile: Profile) -> dict[str, object]:
    """The settings as the manifest holds them: as JSON, and without any token or password."""
    settings: dict[str, object] = json.loads(profile.model_dump_json())
    return {key: value if key == "scenarios" else _redacted(value) for key, value in settings.items()}


def _redacted(value: object) -> object:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def _echo(line: str) -> None:
    sys.stderr.write(line)  # stdout holds only our results
