"""Raising inside an engine would take the user's server down. So a fault of ours is told, and the engine runs on."""

import contextlib
import sys
from collections.abc import Iterator

COMPLAINT = "harness hook: error: "  # the launcher finds such lines in the engine's output, and warns of them


def complain(message: str) -> None:
    with contextlib.suppress(OSError):  # the server's output may be on the disk that is full
        print(f"{COMPLAINT}{message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def or_go_on(loss: str) -> Iterator[None]:
    """`loss` says what the user does without if the block fails."""
    try:
        yield
    except Exception as error:
        complain(f"{loss}: {error!r}.")
