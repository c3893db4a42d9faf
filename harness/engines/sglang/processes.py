"""A running `sglang.Engine`: its start, the orders to its schedulers, its death and its end.

When a scheduler fails it sends its parent SIGQUIT, on which SGLang would kill our worker with no word of why.
"""

import contextlib
import functools
import pickle
import re
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from sglang.srt.entrypoints.engine import Engine

from harness.analysis.base.errors import HarnessError
from harness.analysis.roofline.shapes import shape_names
from harness.analysis.runfolder.files import WORKLOAD_LOG
from harness.engines.scheduled import OUT_OF_MEMORY
from harness.engines.sglang.inside.orders import FAULT, RankFacts, run_scheduler
from harness.engines.sglang.layout import SGLANG

_LEAVE_S = 30
_REMEDIES = (
    ("trust_remote_code", "If you trust the model's own code, add --trust-remote-code."),
    ("[Uu]nexpected keyword argument", "Check the names in sglang.args against SGLang's ServerArgs."),
    ("context.length", "Set sglang.context_length to what the model can hold."),
    (
        f"mem.fraction.static|Not enough memory|{OUT_OF_MEMORY.pattern}",
        "Free the GPU, change sglang.mem_fraction_static, or use more GPUs with sglang.tp_size.",
    ),
    (
        "OSError|Invalid repository",
        f"Check the name and the network, set HF_TOKEN for a gated model, or use one of {', '.join(shape_names())}.",
    ),
)


class SchedulerDied(HarnessError):
    """The engine can serve no more."""


class _Quit(KeyboardInterrupt):
    """Of all that a signal's handler may raise, an event loop lets only this kind and SystemExit out."""


def _quit(*_: object) -> None:
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # each rank sends one, and so does SGLang's watchdog
    raise _Quit


class RunningEngine:
    def __init__(self, arguments: dict[str, Any], model: str, replies: Path) -> None:
        """`replies` is a folder that only our processes can reach."""
        self._replies = replies
        (replies / FAULT).unlink(missing_ok=True)
        SGLANG.require(Engine, "run_scheduler_process_func", "collective_rpc")
        target = staticmethod(functools.partial(run_scheduler, replies))
        hooked = type("HookedEngine", (Engine,), {"run_scheduler_process_func": target})
        try:
            self._engine = hooked(**arguments, custom_sigquit_handler=_quit)
        except (Exception, _Quit) as error:
            signal.signal(signal.SIGQUIT, signal.SIG_IGN)
            raise _cannot_start(model, self._cause(error)) from error
        self.tokenizer = self._engine.tokenizer_manager.tokenizer
        self._engine.loop.run_until_complete(self._take_signals_back())
        self.ranks: list[RankFacts] = self.ask("describe")

    def ask(self, order: str, *arguments: object) -> list[Any]:
        """Each rank's reply, in the order of their ranks."""
        with self._alive():
            self._engine.collective_rpc(order, arguments=list(arguments))
        files = sorted(self._replies.glob("*.reply"), key=lambda path: int(path.stem))
        replies = [pickle.loads(path.read_bytes()) for path in files]
        for reply in replies:
            if isinstance(reply, HarnessError):
                raise reply
        return replies

    def generate(self, **arguments: Any) -> list[dict[str, Any]]:
        with self._alive():
            return list(self._engine.generate(**arguments))

    def stop(self) -> None:
        if signal.getsignal(signal.SIGQUIT) is _quit:  # else it has died
            with contextlib.suppress(HarnessError, psutil.Error):
                schedulers = [psutil.Process(rank.pid) for rank in self.ranks]
                self.ask("leave")
                signal.signal(signal.SIGQUIT, signal.SIG_IGN)
                psutil.wait_procs(schedulers, _LEAVE_S)
        self._engine.shutdown()

    async def _take_signals_back(self) -> None:
        """SGLang takes them as it begins to listen for answers."""
        self._engine.tokenizer_manager.auto_create_handle_loop()
        for number in (signal.SIGQUIT, signal.SIGTERM):
            self._engine.loop.remove_signal_handler(number)
        signal.signal(signal.SIGQUIT, _quit)

    @contextlib.contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except _Quit as error:
            said = self._cause(error)
            remedy = f"{WORKLOAD_LOG} has its output."
            raise SchedulerDied(f"SGLang's scheduler died: {said}.", remedy, quoted=said) from None

    def _cause(self, error: BaseException) -> str:
        fault = self._replies / FAULT
        if fault.exists():
            said = fault.read_text(encoding="utf-8")
        elif isinstance(error, _Quit):
            said = "one of its processes ended with no error, as when the system kills it"
        else:
            said = f"{type(error).__name__}: {error}"
        return " ".join(said.split())[:600].rstrip(".")


def _cannot_start(model: str, cause: str) -> HarnessError:
    remedies = (remedy for sign, remedy in _REMEDIES if re.search(sign, cause))
    return HarnessError(
        f"SGLang cannot load {model}: {cause}.",
        next(remedies, f"Check the profile's sglang settings; {WORKLOAD_LOG} has SGLang's output."),
    )
