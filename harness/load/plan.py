"""The loads that a run's settings call for, and the traffic of each stage of one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from harness.analysis.runfolder.load import LoadEntry
from harness.config.promptfile import Prompt, read_prompts
from harness.load.replay import read_replay
from harness.load.settings import LoadSettings
from harness.load.traffic import Mix, Traffic, closed_loop, open_loop

_WARMUP_STREAMS = 4


@dataclass(frozen=True)
class Plan:
    settings: LoadSettings
    prompts: Sequence[Prompt]
    replayed: Traffic | None

    @classmethod
    def of(cls, settings: LoadSettings) -> Self:
        """Reads the user's files, so that a bad one is refused before a server is started."""
        settings = settings.with_defaults()
        prompts = read_prompts(settings.prompt_file) if settings.prompt_file else ()
        replayed = None
        if settings.replay:
            replayed = read_replay(settings.replay, settings.speed, settings.duration_s, settings.requests)
        return cls(settings, prompts, replayed)

    def first_loads(self) -> list[LoadEntry]:
        loads: list[LoadEntry] = []
        for rate in self.settings.rates:
            self.add_load(loads, rate=rate)
        for concurrency in self.settings.concurrencies:
            self.add_load(loads, concurrency=concurrency)
        if self.replayed:
            self.add_load(loads)
        return loads

    def add_load(
        self, loads: list[LoadEntry], rate: float | None = None, concurrency: int | None = None, probe: bool = False
    ) -> LoadEntry:
        stem = f"rate {rate:g}" if rate else f"concurrency {concurrency}" if concurrency else "replay"
        names = (f"{stem} #{turn}" if turn > 1 else stem for turn in range(1, len(loads) + 2))
        taken = {load["name"] for load in loads}
        entry = LoadEntry(
            load=len(loads),
            name=next(name for name in names if name not in taken),
            rate=rate,
            concurrency=concurrency,
            speed=self.settings.speed if self.replayed else None,
            probe=probe,
            status="pending",
            traced="pending" if self.settings.nsys and not probe else None,
            error=None,
            start_ns=None,
            arrivals_end_ns=None,
            end_ns=None,
            metrics=None,
            client=None,
        )
        loads.append(entry)
        return entry

    def timed(self, load: LoadEntry) -> Traffic:
        return self._traffic(load, self.settings.duration_s, self.settings.requests)

    def warmup(self, load: LoadEntry) -> Traffic:
        count, streams = self.settings.warmup, load["concurrency"] or _WARMUP_STREAMS
        if not self.replayed:
            return closed_loop(self._mix(load), min(streams, count), None, count)
        shapes = [self.replayed.shape(place % len(self.replayed.numbers)) for place in range(count)]
        return Traffic(range(count), shapes, concurrency=min(streams, count))

    def traced(self, load: LoadEntry, duration_s: float) -> Traffic:
        """At least this long. A replay that is shorter starts again, with prompts that share nothing."""
        if not (once := self.replayed):
            return self._traffic(load, duration_s, None)
        period_s = max(once.duration_s * (1 + 1 / len(once.numbers)), 1.0)
        turns = range(math.ceil(duration_s / period_s))
        shapes = [once.shape(place) for place in once.numbers]
        shapes += [shape._replace(blocks=()) for _ in turns[1:] for shape in shapes]
        times_s = [turn * period_s + time_s for turn in turns for time_s in once.times_s]
        return replace(once, numbers=range(len(shapes)), shapes=shapes, times_s=times_s)

    def longest_request_tokens(self) -> int | None:
        """Prompt and answer together. A file's prompts are not counted here."""
        if once := self.replayed:
            return max((shape.prompt_tokens or 0) + shape.output_tokens for shape in map(once.shape, once.numbers))
        totals = [mix.prompt_tokens.most + mix.output_tokens.most for mix in self._mixes() if mix.prompt_tokens]
        return max(totals, default=None)

    def _mix(self, load: LoadEntry) -> Mix:
        mixes = self._mixes()
        return mixes[load["load"] % len(mixes)]

    def _mixes(self) -> list[Mix]:
        prompts, outputs = self.settings.prompt_tokens or (None,), self.settings.output_tokens
        turns = range(max(len(prompts), len(outputs)))
        return [Mix(prompts[n % len(prompts)], outputs[n % len(outputs)], self.settings.seed) for n in turns]

    def _traffic(self, load: LoadEntry, duration_s: float | None, requests: int | None) -> Traffic:
        if load["rate"]:
            return open_loop(self._mix(load), load["rate"], self.settings.burstiness, duration_s, requests)
        return self.replayed or closed_loop(self._mix(load), load["concurrency"] or 1, duration_s, requests)
