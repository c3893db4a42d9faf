"""The options that say what traffic is wanted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Self

from harness.analysis.base.errors import UsageError
from harness.analysis.traffic.arrivals import MOST_REQUESTS
from harness.analysis.traffic.lengths import LONGEST_S, MOST_TOKENS, MOST_TURNS, Lengths, Seconds
from harness.analysis.traffic.replay_unit import TimeUnit

USUAL_DURATION_S = 30.0
_CONCURRENCIES = (1, 8)
_PROMPT_TOKENS, _OUTPUT_TOKENS = (Lengths(512, 512),), (Lengths(128, 128),)
_MOST_STREAMS = 100_000


@dataclass(frozen=True, kw_only=True)
class TrafficSettings:
    """Wrong ones raise UsageError, which names their flags."""

    rates: tuple[float, ...] = ()
    concurrencies: tuple[int, ...] = ()
    find_capacity: bool = False  # a search adds rates, or speeds of the replay
    calibrate: bool = False  # the loads are those of `calibration`
    burstiness: float = 1.0
    duration_s: float | None = None
    requests: int | None = None
    conversations: int | None = None
    turns: Lengths | None = None  # None: one, or as many as a file has
    think_s: Seconds | None = None  # None: none, or as a file has it
    shared_prefix: int | None = None  # tokens
    prefixes: int | None = None
    warmup: int = 4
    seed: int = 0
    prompt_tokens: tuple[Lengths, ...] = ()  # one for all loads, or one for each
    output_tokens: tuple[Lengths, ...] = ()
    prompt_file: Path | None = None
    replay: Path | None = None
    speed: float = 1.0
    scale_prompts: float = 1.0
    scale_outputs: float = 1.0
    time_unit: TimeUnit | None = None  # of the replay; None: as the file shows

    def __post_init__(self) -> None:
        self._check_ranges()
        self._check_lengths("--prompt-tokens", self.prompt_tokens)
        self._check_lengths("--output-tokens", self.output_tokens)
        self._check_conversations()
        self._check_prefixes()
        self._check_size()
        self._check_calibration()
        self._check_arrivals_have_one_source()
        self._check_lengths_have_one_source()

    @property
    def has_length(self) -> bool:
        return bool(self.duration_s or self.requests or self.conversations)

    @property
    def asks_for_conversations(self) -> bool:
        return bool(self.turns or self.think_s or self.conversations)

    @property
    def is_scaled(self) -> bool:
        return self.scale_prompts != 1 or self.scale_outputs != 1

    def with_defaults(self) -> Self:
        """Fill in the defaults that depend on the other settings."""
        if self.replay or self.calibrate:
            return self
        filled = self
        if not (self.rates or self.concurrencies or self.find_capacity):
            filled = replace(filled, concurrencies=_CONCURRENCIES)
        if not (self.has_length or self.find_capacity):  # a search chooses how long each of its loads lasts
            filled = replace(filled, duration_s=USUAL_DURATION_S)
        if not (self.prompt_tokens or self.prompt_file):
            filled = replace(filled, prompt_tokens=_PROMPT_TOKENS)
        if not self.output_tokens:
            filled = replace(filled, output_tokens=_OUTPUT_TOKENS)
        return filled

    def _check_ranges(self) -> None:
        check_range("--rate", self.rates, 1e-3, 1e6)
        check_range("--concurrency", self.concurrencies, 1, _MOST_STREAMS)
        check_range("--prompt-tokens", chain(*self.prompt_tokens), 1, MOST_TOKENS)
        check_range("--output-tokens", chain(*self.output_tokens), 1, MOST_TOKENS)
        check_range("--burstiness", [self.burstiness], 0.01, math.inf)
        check_range("--duration", [self.duration_s], 1e-3, LONGEST_S)
        check_range("--requests", [self.requests], 1, MOST_REQUESTS)
        check_range("--warmup", [self.warmup], 0, MOST_REQUESTS)
        check_range("--seed", [self.seed], 0, 2**63 - 1)
        check_range("--speed", [self.speed], 1e-3, 1e9)
        check_range("--scale-prompts", [self.scale_prompts], 1e-3, 1e3)
        check_range("--scale-outputs", [self.scale_outputs], 1e-3, 1e3)

    def _check_lengths(self, flag: str, listed: tuple[Lengths, ...]) -> None:
        for lengths in listed:
            if lengths.least > lengths.most:
                raise UsageError(f"{flag} cannot be {lengths}.", "Write the smaller number first.")
        loads = len(self.rates or self.concurrencies)
        is_one_for_each = len(listed) == loads and not self.find_capacity
        if len(listed) > 1 and not is_one_for_each:
            raise UsageError(
                f"{flag} lists {len(listed)} lengths.", "Give one for all loads, or one for each rate or concurrency."
            )

    def _check_conversations(self) -> None:
        check_range("--conversations", [self.conversations], 1, MOST_REQUESTS)
        check_range("--turns", self.turns or (), 1, MOST_TURNS)
        check_range("--think-time", self.think_s or (), 0, LONGEST_S)
        for flag, span in (("--turns", self.turns), ("--think-time", self.think_s)):
            if span and span.least > span.most:
                raise UsageError(f"{flag} cannot be {span}.", "Write the smaller number first.")
        if self.think_s and not (self.turns or self.prompt_file or self.replay):
            raise UsageError("--think-time is the wait between two turns of a conversation.", "Add --turns N.")

    def _check_prefixes(self) -> None:
        check_range("--shared-prefix", [self.shared_prefix], 0, MOST_TOKENS)
        check_range("--prefixes", [self.prefixes], 1, MOST_REQUESTS)
        if self.prefixes and not self.shared_prefix:
            raise UsageError("--prefixes is a number of system prompts.", "Add their length: --shared-prefix TOKENS.")
        if self.shared_prefix and self.replay:
            raise UsageError("--replay says which prompts begin alike.", "Leave out --shared-prefix.")

    def _check_size(self) -> None:
        if self.requests or self.replay:
            return
        begun: float = self.conversations or 0
        if self.rates and not begun:
            begun = max(self.rates) * (self.duration_s or USUAL_DURATION_S)
        if begun * (self.turns.most if self.turns else 1) > MOST_REQUESTS:
            flags = "--conversations or --turns" if self.conversations else "--rate or --duration"
            raise UsageError(f"A load would have over {MOST_REQUESTS:,} requests.", f"Lower {flags}.")

    def _check_calibration(self) -> None:
        sets_arrivals = self.rates or self.concurrencies or self.find_capacity or self.replay or self.burstiness != 1
        sets_lengths = self.prompt_tokens or self.output_tokens or self.prompt_file or self.is_scaled
        if self.calibrate and (sets_arrivals or sets_lengths or self.asks_for_conversations or self.shared_prefix):
            raise UsageError(
                "--calibrate chooses its own arrivals and lengths.",
                "Leave those out, and give them to harness predict.",
            )

    def _check_arrivals_have_one_source(self) -> None:
        if self.rates and self.concurrencies:
            raise UsageError("--rate and --concurrency are two kinds of load.", "Give one of them.")
        makes_arrivals = self.rates or self.concurrencies or self.burstiness != 1
        if self.replay and makes_arrivals:
            raise UsageError(
                "--replay gives the arrival times.",
                "Leave out --rate, --concurrency and --burstiness; --speed changes its pace.",
            )
        if self.speed != 1 and not self.replay:
            raise UsageError("--speed is the pace of a replay.", "Add --replay FILE.")
        if self.time_unit and not self.replay:
            raise UsageError("--time-unit is that of a replay's times.", "Add --replay FILE.")
        if self.find_capacity and self.concurrencies:
            raise UsageError("--find-capacity varies the rate.", "Leave out --concurrency.")

    def _check_lengths_have_one_source(self) -> None:
        if self.replay and (self.prompt_tokens or self.output_tokens or self.prompt_file):
            raise UsageError(
                "--replay gives the lengths.", "Leave out --prompt-tokens, --output-tokens and --prompt-file."
            )
        if self.prompt_file and self.is_scaled:
            raise UsageError("A file's prompts are sent as they are.", "Leave out --scale-prompts and --scale-outputs.")
        if self.prompt_file and self.prompt_tokens:
            raise UsageError("A file's prompts are sent whole.", "Leave out --prompt-tokens.")


def check_range(flag: str, values: Iterable[float | None], least: float, most: float) -> None:
    """None is a value that was not given."""
    for value in values:
        if value is not None and not least <= value <= most:  # NaN fails this too
            upper = "up" if most == math.inf else f"to {most:,.0f}"
            raise UsageError(f"{flag} cannot be {value}.", f"Give a number from {least:g} {upper}.")
