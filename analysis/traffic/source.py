"""The traffic of each load of a run: made up from the settings, replayed from a file, or a calibration's."""

import math
import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from harness.analysis.base.errors import UsageError
from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.traffic.arrivals import Traffic, closed_loop, open_loop, with_requests
from harness.analysis.traffic.calibration import CalibrationLimits, CalibrationLoad, calibration_loads
from harness.analysis.traffic.conversations import context_tokens
from harness.analysis.traffic.lengths import MOST_TURNS, ONE_TURN, Lengths, Mix, Shape, of_load
from harness.analysis.traffic.replay import Replay, read_replay
from harness.analysis.traffic.settings import USUAL_DURATION_S, TrafficSettings

_WARMUP_STREAMS = 4
_SHORTEST_PERIOD_S = 1.0  # of a replay that starts again


class TrafficSource(Protocol):
    @property
    def replay(self) -> Replay | None:
        """What was read, if the traffic comes from a file."""

    @property
    def replay_rate(self) -> float | None:
        """A replay's requests a second at a speed of 1, where a search varies its speed."""

    def timed(self, load: LoadEntry) -> Traffic:
        """The requests that count."""

    def warmup(self, load: LoadEntry) -> Traffic:
        """Those that come before them, a few at a time."""

    def lasting(self, load: LoadEntry, duration_s: float) -> Traffic:
        """Traffic like the timed one, for at least this long."""

    def longest(self) -> Shape | None:
        """The one that takes the most context. None for a file's prompts, which only the server can count."""


def traffic_source(
    settings: TrafficSettings, run: Manifest | None = None, given_delays_s: Sequence[Sequence[float]] = ()
) -> TrafficSource:
    """A calibration is fitted to the engine of `run`. The delays are those of a prompt file's conversations."""
    settings = settings.with_defaults()
    if settings.calibrate:
        return Calibrating(settings, calibration_loads(CalibrationLimits.of_run(run), settings.seed))
    if settings.replay:
        read = read_replay(settings.replay, settings.speed, settings.duration_s, settings.requests, settings.time_unit)
        if settings.asks_for_conversations:
            read = replace(read, traffic=as_asked(read.traffic, settings))
        if settings.is_scaled:
            shapes = map(read.traffic.shape, read.traffic.numbers)
            scaled = [shape.scaled(settings.scale_prompts, settings.scale_outputs) for shape in shapes]
            read = replace(read, traffic=replace(read.traffic, shapes=scaled))
        return replayed(read, settings)
    return _MadeUp(settings, given_delays_s)


def as_asked(traffic: Traffic, settings: TrafficSettings) -> Traffic:
    """A replay's first conversations, with at most so many turns, and think times in place of the file's."""
    draw, shapes = random.Random(settings.seed), []
    if (settings.think_s or settings.turns not in (None, ONE_TURN)) and traffic.requests == len(traffic.numbers):
        raise UsageError(
            f"{settings.replay or settings.prompt_file} has no conversation with a second turn.",
            "Leave out --turns and --think-time.",
        )
    for shape in map(traffic.shape, traffic.numbers[: settings.conversations]):
        later = shape.later[: draw.randint(*settings.turns) - 1] if settings.turns else shape.later
        if think_s := settings.think_s:
            later = tuple(turn._replace(think_s=draw.uniform(*think_s), due_s=0.0) for turn in later)
        shapes.append(shape._replace(later=later))
    times_s = traffic.times_s[: len(shapes)]
    return Traffic(range(len(shapes)), shapes, times_s, duration_s=times_s[-1])


def replayed(read: Replay, settings: TrafficSettings) -> TrafficSource:
    """Its traffic already has the settings' speed and scales."""
    once, rate = read.traffic, None
    if settings.find_capacity:
        if not once.duration_s:
            raise UsageError("The replay's requests all come at once, so it has no speed to search.", "Give --rate.")
        rate = (len(once.numbers) - 1) / once.duration_s / settings.speed
    return _Replayed(once, settings.speed, settings.warmup, read, rate)


@dataclass(frozen=True)
class _MadeUp:
    settings: TrafficSettings
    given_delays_s: Sequence[Sequence[float]]
    replay = replay_rate = None

    def timed(self, load: LoadEntry) -> Traffic:
        settings = self.settings
        if settings.has_length and not load["duration_s"]:
            return self._traffic(load, settings.duration_s, settings.requests, settings.conversations)
        return self._traffic(load, load["duration_s"] or USUAL_DURATION_S)

    def warmup(self, load: LoadEntry) -> Traffic:
        count, openings = self.settings.warmup, replace(self._mix(load["load"]), turns=ONE_TURN)
        return closed_loop(openings, _warmup_streams(load, count), None, count)

    def lasting(self, load: LoadEntry, duration_s: float) -> Traffic:
        return self._traffic(load, duration_s)

    def longest(self) -> Shape | None:
        listed = max(len(self.settings.prompt_tokens), len(self.settings.output_tokens))
        mixes = map(self._mix, range(listed))
        return max(filter(None, (mix.longest() for mix in mixes)), key=context_tokens, default=None)

    def _traffic(
        self, load: LoadEntry, duration_s: float | None, requests: int | None = None, conversations: int | None = None
    ) -> Traffic:
        mix = self._mix(load["load"])
        if load["seed"] is not None:
            mix = replace(mix, seed=load["seed"])
        if requests and mix.most_turns > 1:
            mix, requests = with_requests(mix, requests)
        count = min(filter(None, (requests, conversations)), default=None)
        if load["rate"]:
            return open_loop(mix, load["rate"], self.settings.burstiness, duration_s, count)
        return closed_loop(mix, load["concurrency"] or 1, duration_s, count)

    def _mix(self, load_number: int) -> Mix:
        settings, prompts = self.settings, self.settings.prompt_tokens
        return Mix(
            prompt_tokens=of_load(prompts, load_number).scaled(settings.scale_prompts) if prompts else None,
            output_tokens=of_load(settings.output_tokens, load_number).scaled(settings.scale_outputs),
            seed=settings.seed,
            turns=settings.turns or (Lengths(MOST_TURNS, MOST_TURNS) if self.given_delays_s else ONE_TURN),
            think_s=settings.think_s,
            prefix_tokens=round((settings.shared_prefix or 0) * settings.scale_prompts),
            prefixes=settings.prefixes or 1,
            given_delays_s=self.given_delays_s,
        )


@dataclass(frozen=True)
class _Replayed:
    once: Traffic
    speed: float  # of `once`
    warmup_requests: int
    replay: Replay
    replay_rate: float | None

    def timed(self, load: LoadEntry) -> Traffic:
        slower = self.speed / (load["speed"] or self.speed)
        if slower == 1:
            return self.once
        times_s = array("d", (time_s * slower for time_s in self.once.times_s))
        shapes = [self.once.shape(place).slowed(slower) for place in self.once.numbers]
        return replace(self.once, shapes=shapes, times_s=times_s, duration_s=times_s[-1])

    def warmup(self, load: LoadEntry) -> Traffic:
        return _first_of(self.once, self.warmup_requests, load)

    def lasting(self, load: LoadEntry, duration_s: float) -> Traffic:
        """A replay that is shorter starts again, one mean gap after its end, with prompts that share nothing."""
        once = self.timed(load)
        period_s = max(once.duration_s * (1 + 1 / len(once.numbers)), _SHORTEST_PERIOD_S)
        turns = math.ceil(duration_s / period_s)
        first = [once.shape(place) for place in once.numbers]
        again = [_unshared(shape) for _ in range(turns - 1) for shape in first]
        times_s = [turn * period_s + time_s for turn in range(turns) for time_s in once.times_s]
        return replace(once, numbers=range(len(times_s)), shapes=first + again, times_s=times_s)

    def longest(self) -> Shape | None:
        return max(map(self.once.shape, self.once.numbers), key=context_tokens)


def _unshared(shape: Shape) -> Shape:
    later = tuple(turn._replace(shape=_unshared(turn.shape)) for turn in shape.later)
    return Shape(shape.prompt_tokens, shape.output_tokens, later=later)


@dataclass(frozen=True)
class Calibrating:
    settings: TrafficSettings
    loads: Sequence[CalibrationLoad]
    replay = replay_rate = None

    def timed(self, load: LoadEntry) -> Traffic:
        """--duration and --requests are each load's."""
        traffic = self.loads[load["load"]].traffic
        duration_s = self.settings.duration_s or (math.inf if self.settings.requests else traffic.duration_s)
        return replace(traffic, numbers=traffic.numbers[: self.settings.requests], duration_s=duration_s)

    def warmup(self, load: LoadEntry) -> Traffic:
        return _first_of(self.timed(load), self.settings.warmup, load)

    def lasting(self, load: LoadEntry, duration_s: float) -> Traffic:
        return replace(self.loads[load["load"]].traffic, duration_s=duration_s)

    def longest(self) -> Shape | None:
        return None  # they are made to fit


def _first_of(traffic: Traffic, count: int, load: LoadEntry) -> Traffic:
    shapes = [traffic.shape(place % len(traffic.numbers))._replace(later=()) for place in range(count)]
    return Traffic(range(count), shapes, concurrency=_warmup_streams(load, count))


def _warmup_streams(load: LoadEntry, requests: int) -> int:
    return min(load["concurrency"] or _WARMUP_STREAMS, requests)
