"""The process that hosts an engine. It does what the launcher asks, one request at a time.

A message is a list of `WorkerRequest`s, or None to finish. Each request gets a `WorkerReply`, up to the first error.
"""

import contextlib
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from harness import ranges
from harness.analysis.base.errors import HarnessError
from harness.config.jobs import BeginTracedPass, LoadEngine, StartCapture, WorkerReply, WorkerRequest
from harness.engines import Engine, PreparesTracing, engine_package
from harness.launch.handover import connect


class _Host:
    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.capturing = False

    def handle(self, request: WorkerRequest) -> object:
        if isinstance(request, LoadEngine):
            with ranges.named("LLM_init"):
                self.engine = engine_package(request.profile.engine).load(request.profile, request.traced)
            return self.engine.info
        assert self.engine is not None
        if isinstance(request, BeginTracedPass):
            if isinstance(self.engine, PreparesTracing):
                self.engine.begin_traced_pass()
            return None
        if isinstance(request, StartCapture):
            self.capturing = True
            self.engine.capture(True)
            return None
        with ranges.scenario(request.scenario.name, request.batch_size, warmup=request.warmup):
            return self.engine.generate(request)

    def close(self) -> None:
        if self.engine:
            if self.capturing:
                with contextlib.suppress(Exception):  # a dead engine has said why already
                    self.engine.capture(False)
            self.engine.close()


def _serve(connection: Connection) -> None:
    host = _Host()
    try:
        while (requests := connection.recv()) is not None:
            for request in requests:
                result = _outcome(host, request)
                connection.send(WorkerReply(result, host.engine.warnings if host.engine else []))
                if isinstance(result, HarnessError):
                    break
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass  # the launcher has gone, or wants us to stop
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        host.close()


def _outcome(host: _Host, request: WorkerRequest) -> object:
    try:
        return host.handle(request)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, HarnessError):
            return error
        said = " ".join(str(error).split())[:600].rstrip(".")
        quoted = f"{type(error).__name__}: {said}"
        return HarnessError(f"The engine failed with {quoted}.", "workload.log has the details.", quoted=quoted)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job started in the background inherits "ignore"
    _serve(connect(sys.argv[1]))
