"""Shows a sweep as it runs: a bar with live watts and memory on a terminal, a line per cell elsewhere."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from harness.analysis.base.text import printable
from harness.power.sampler import Sampler


class SweepProgress:
    def __init__(self, total: int) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[live]}", markup=False),
            console=self._console,
            auto_refresh=False,  # drawn by `tick`, from the thread that is waiting anyway
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=total, live="")

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with self._bar if self._console.is_terminal else contextlib.nullcontext():
            yield

    def doing(self, text: str) -> None:
        self._bar.update(self._task, description=printable(text), refresh=True)
        if not self._console.is_terminal:
            self.say(text)

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def advance(self) -> None:
        self._bar.advance(self._task)

    def tick(self, sampler: Sampler | None) -> None:
        if not self._console.is_terminal:
            return
        watts, memory = (sampler.latest_w(), sampler.memory()) if sampler else (None, None)
        live = [] if watts is None else [f"{watts:.0f} W"]
        if memory:
            live.append(f"{memory.used_bytes / 2**30:.1f}/{memory.total_bytes / 2**30:.0f} GiB")
        self._bar.update(self._task, live="  ".join(live), refresh=True)
