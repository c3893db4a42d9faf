"""What a run would do, as lines of text. A missing nsys or library is a warning, since nothing is run."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.secrets import mask_command
from harness.analysis.base.text import printable
from harness.analysis.runfolder.profile import Profile
from harness.analysis.trace.read.nsys import Nsys, find_nsys
from harness.capture import preflight
from harness.capture.recording import check_free
from harness.config import plan
from harness.launch.counters import LONG_TRACE_HZ, counter_flags, sweep_frequency_hz
from harness.launch.session import Session
from harness.launch.tracing import sweep_command, user_command
from harness.launch.workload import WORKER, python_module

Say = Callable[[str], None]


def preview_profile(
    profile: Profile, folder: Path, nsys_path: str | None, say: Say, *, may_exist: bool = False
) -> Iterator[str]:
    check_free(folder, force=may_exist)
    preflight.check_settings(profile)
    try:
        preflight.check_installed(profile)
    except HarnessError as error:
        say(f"Warning: {error}")
    yield printable(f"Profile {profile.name}: engine {profile.engine}, model {profile.model}, into {folder}")
    yield f"Timed pass: {profile.warmups} warm-up(s) and {profile.repeats} repeat(s) of each cell"
    for cell in plan.cells(profile):
        prompt = f"{cell.scenario.prompt_tokens} tokens" if cell.scenario.prompt_tokens else "text"
        yield printable(f"  {cell.id.label}: {prompt} in, {cell.scenario.output_tokens} out")
    if profile.trace.enabled:
        windows = f"the prefill, and {profile.trace.decode_steps} decode steps at the start, middle and end"
        yield f"Traced pass: {windows if plan.is_windowed(profile) else 'everything'}"
        nsys = _nsys_if_found(nsys_path, say)
        counters = counter_flags(nsys, sweep_frequency_hz(profile)) if profile.trace.counters else {}
        prefix = sweep_command(nsys, profile, folder, on_gpu=True, counters=counters)
        if profile.trace.single_load:
            prefix = Session(nsys, extra=profile.trace.nsys_args).launch_command
        yield shlex.join(mask_command([*prefix, *python_module(WORKER), "SOCKET"]))


def preview_command(
    command: Sequence[str],
    extra: Sequence[str],
    folder: Path,
    nsys_path: str | None,
    say: Say,
    *,
    may_exist: bool = False,
    counters: bool = False,
) -> str:
    check_free(folder, force=may_exist)
    nsys = _nsys_if_found(nsys_path, say)
    prefix = user_command(nsys, folder, extra, counter_flags(nsys, LONG_TRACE_HZ) if counters else {})
    return shlex.join(mask_command([*prefix, *command]))


def _nsys_if_found(nsys_path: str | None, say: Say) -> Nsys | None:
    try:
        return find_nsys(nsys_path)
    except HarnessError as error:
        say(f"Warning: {error}")
        return None
