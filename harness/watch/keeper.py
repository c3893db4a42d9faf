"""Runs a server for `harness watch -- COMMAND` and keeps its output, so that the server does not need the watcher.

`python -m harness.watch.keeper LOG COMMAND...` ends when the server does, with its status. The log has no secret or
prompt, and a cap. Where it cannot be written, the output is dropped and the server runs on.
"""

import logging
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from logging.handlers import RotatingFileHandler

from harness.analysis.base.echoes import without_prompts
from harness.analysis.base.secrets import mask_command, redact

_LOG_BYTES = 10_000_000  # the one before it is kept too
_LAST_LINES_S = 2


def _keep(log: str, command: list[str]) -> int:
    mask_command(command)  # so that the log loses its secrets too
    for number in (signal.SIGINT, signal.SIGTERM):  # the server gets them too. Ignoring them would be inherited
        signal.signal(number, lambda *_: None)
    output = subprocess.PIPE
    server = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, text=True, errors="replace")
    pump = threading.Thread(target=_write, args=(server.stdout, log), daemon=True)
    pump.start()
    status = server.wait()
    pump.join(_LAST_LINES_S)
    return status if status >= 0 else 128 - status


def _write(lines: Iterable[str], log: str) -> None:
    logging.raiseExceptions = False
    file = RotatingFileHandler(log, maxBytes=_LOG_BYTES, backupCount=1, encoding="utf-8", delay=True)
    for line in lines:
        file.handle(logging.makeLogRecord({"msg": without_prompts(redact(line)).rstrip("\n")}))


if __name__ == "__main__":
    sys.exit(_keep(sys.argv[1], sys.argv[2:]))
