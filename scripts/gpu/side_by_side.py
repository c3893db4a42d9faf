"""Starts several servers on one GPU at once, since a start takes minutes and a load seconds, and measures them in turn.

All stay up until the last is measured, so each one's idle power includes the others'.
"""

import contextlib
import fcntl
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.synchronize import Event
from pathlib import Path
from unittest import mock

from harness.load import run
from harness.load.observer import Observer
from harness.load.settings import LoadSettings


@dataclass(frozen=True)
class Turn:
    folder: Path
    settings: LoadSettings


@contextlib.contextmanager
def alone_on_gpu() -> Iterator[None]:
    """Waits until no other script of this folder is measuring. So several can start their servers at once."""
    with Path(tempfile.gettempdir(), "harness-gpu-turn.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def measure_in_turn(turns: Sequence[Turn]) -> None:
    context = multiprocessing.get_context("spawn")
    up, measured = ([context.Event() for _ in turns] for _ in range(2))
    processes = [context.Process(target=_take, args=(turn, at, up, measured)) for at, turn in enumerate(turns)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def _take(turn: Turn, at: int, up: Sequence[Event], measured: Sequence[Event]) -> None:
    os.environ["VLLM_CACHE_ROOT"] = f"{turn.folder}.cache"  # vLLM does not lock it
    ready, alone = Observer.ready, contextlib.ExitStack()

    def ready_in_turn(observer: Observer) -> list[str] | None:
        print(f"{turn.folder.name} is up", flush=True)
        up[at].set()
        for event in (*up, *measured[:at]):
            event.wait()
        alone.enter_context(alone_on_gpu())
        return ready(observer)

    def finish(*_: object) -> None:
        alone.close()
        measured[at].set()
        for event in measured:
            event.wait()

    try:
        with mock.patch.object(Observer, "ready", ready_in_turn):
            result = run.run_load(turn.settings, turn.folder, limits=run.Limits(afterwards=finish))
        print(f"{turn.folder.name}: {result.failure or 'measured'}", flush=True)
    except Exception:
        traceback.print_exc()
    finally:
        alone.close()
        up[at].set()
        measured[at].set()
