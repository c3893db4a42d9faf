"""Ends a command and all that it started if we die with no chance to, as by SIGKILL or for lack of RAM.

A shell waits on a pipe that only we hold, which costs a measurement nothing. Once the pipe closes, the shell becomes
`python -m harness.launch.guard MARK SESSION`. By then the command's processes are nobody's children, so they are
found by a variable that they inherit, by their sessions, and by descent from those.
"""

import contextlib
import os
import subprocess
import sys
import uuid

import psutil

from harness.analysis.base.secrets import split_environment

_WAIT_THEN_RUN = 'read end; exec "$@"'
_GRACE_S = 2
_ROUNDS = 5  # a process may start another while it is being ended


def new_mark() -> str:
    return f"HARNESS_CHILD_{uuid.uuid4().hex}"


class Guard:
    """For a command that leads `session` and has `mark` among its variables."""

    def __init__(self, mark: str, session: int) -> None:
        theirs, self._pipe = os.pipe()  # a bare descriptor, as collecting a file object would set the guard off
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT_THEN_RUN, "guard", sys.executable, "-P", "-m", __name__, mark, str(session)],
            env=split_environment()[0],  # nsys records it
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(theirs)
        self.pid = self._shell.pid
        self._on_duty = True

    def dismiss(self) -> None:
        if self._on_duty:
            self._on_duty = False
            self._shell.kill()
            self._shell.wait()
            os.close(self._pipe)


def _family(mark: str, sessions: set[int]) -> set[psutil.Process]:
    """Adds to `sessions` those of the processes found. No stranger can join a session."""
    session_of, parent_of, family = {}, {}, set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE:
                parent_of[process], session_of[process] = process.ppid(), os.getsid(process.pid)
                if mark in process.environ():
                    family.add(process)
    while True:
        sessions.update(session_of[process] for process in family)
        pids = {process.pid for process in family}
        kin = {process for process, session in session_of.items() if session in sessions or parent_of[process] in pids}
        if kin <= family:
            return family
        family |= kin


def _end_family(mark: str, sessions: set[int]) -> None:
    """Politely first, so that a server can free its shared memory and nsys its files."""
    for send in (psutil.Process.terminate, *[psutil.Process.kill] * _ROUNDS):
        family = _family(mark, sessions)
        for process in family:
            with contextlib.suppress(psutil.Error):
                send(process)
        if not family:
            return
        psutil.wait_procs(list(family), timeout=_GRACE_S if send is psutil.Process.terminate else 0.2)


if __name__ == "__main__":
    _end_family(sys.argv[1], {int(sys.argv[2])})
