"""Turns a request to stop into an exception, so that clean-up code runs."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or a closed terminal."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)
        super().__init__(self.signal.name)


@contextlib.contextmanager
def signals_interrupt(*, ctrl_c: bool = True) -> Iterator[None]:
    """Within the block, every signal that asks us to stop raises `Interrupted`.

    Without `ctrl_c`, SIGINT is left to Python, which raises a plain KeyboardInterrupt.
    """

    def interrupt(number: int, _: object) -> None:
        raise Interrupted(number)

    numbers = [signal.SIGINT, signal.SIGTERM] if ctrl_c else [signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    on_main_thread = threading.current_thread() is threading.main_thread()  # no other may set a handler
    before = {number: signal.signal(number, interrupt) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
