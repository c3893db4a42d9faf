"""A regular expression from a checkpoint's config, which may be invalid or take for ever."""

import contextlib
import re
import signal
import threading
from collections.abc import Iterator, Sequence

from harness.analysis.roofline.layout import UnknownArchitecture

_LIMIT_S = 2.0  # of CPU time, for all of a model's modules
_CHARACTERS_PER_S = 5000  # a config that lists every module gets longer
_SHOWN_CHARACTERS = 80
_EXCEPTION = re.compile(r"(?<!\\)\(\?<?!")  # opens a negative lookahead or lookbehind


class NamePattern:
    def __init__(self, pattern: str, written: str) -> None:
        """`written` is how the config has it."""
        self._shown = f"the pattern {written[:_SHOWN_CHARACTERS]!r} in its quantization config"
        try:
            self._whole = re.compile(pattern)
            self._without_exceptions = re.compile(_EXCEPTION.sub("(?:|", pattern))
        except (re.error, OverflowError, RecursionError) as error:
            raise UnknownArchitecture(f"{self._shown} does not compile ({error})") from error

    def has(self, names: Sequence[str]) -> bool:
        """`names` are the spellings that one module may have. A pattern that excepts one of them means to spare it."""
        try:
            meant = list(filter(self._without_exceptions.match, names))
            return bool(meant) and all(map(self._whole.match, meant))
        except TimeoutError as error:
            raise UnknownArchitecture(f"{self._shown} takes too long to match") from error


@contextlib.contextmanager
def matching_limit(config_characters: int) -> Iterator[None]:
    """Only a signal stops `re`, and so there is no limit outside the main thread, or on Windows."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGVTALRM, _time_out)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, _LIMIT_S + config_characters / _CHARACTERS_PER_S)
    try:
        yield
    except TimeoutError as error:
        raise UnknownArchitecture("the lists in its quantization config take too long to match") from error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        signal.signal(signal.SIGVTALRM, handler)


def _time_out(*_: object) -> None:
    raise TimeoutError
