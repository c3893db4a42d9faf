"""What a load run is asked to do."""

import math
from dataclasses import asdict, dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self, cast

from harness.analysis.base.errors import UsageError
from harness.analysis.base.secrets import mask_command
from harness.analysis.runfolder.load import Endpoint, RecordedLoadSettings
from harness.analysis.schema.serving import Slo
from harness.load.address import without_login
from harness.load.traffic import EVEN, MOST_REQUESTS, MOST_TOKENS, Lengths

DURATION_S, CONCURRENCIES = 30.0, (1, 8)
PROMPT_TOKENS, OUTPUT_TOKENS = (Lengths(512, 512),), (Lengths(128, 128),)
_MOST_STREAMS, _MOST_PROCESSES, _LONGEST_S = 100_000, 256, 1e6


@dataclass(frozen=True)
class LoadSettings:
    """The options of `harness load`. Wrong ones raise UsageError. With `command`, the server is started for the run."""

    url: str | None = None
    command: tuple[str, ...] | None = None
    endpoint: Endpoint | None = None  # None: what the URL or the prompts call for, else completions
    model: str | None = None
    rates: tuple[float, ...] = ()
    concurrencies: tuple[int, ...] = ()
    burstiness: float = 1.0
    duration_s: float | None = None
    requests: int | None = None
    warmup: int = 4
    seed: int = 0
    prompt_tokens: tuple[Lengths, ...] = ()  # one for all loads, or one for each
    output_tokens: tuple[Lengths, ...] = ()
    prompt_file: Path | None = None
    replay: Path | None = None
    speed: float = 1.0
    timeout_s: float = 300.0
    slo: Slo | None = None
    find_capacity: bool = False
    gpu_hour_price: float | None = None
    kwh_price: float | None = None
    nsys: bool = False
    counters: bool = False
    window_s: float = 2.0
    processes: int | None = None  # that send; None: as many as it takes
    start_timeout_s: float = 1800.0

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_combination()

    def with_defaults(self) -> Self:
        """Fill in the defaults that depend on the other settings."""
        if self.replay:
            return self
        return replace(
            self,
            concurrencies=self.concurrencies or (() if self.rates or self.find_capacity else CONCURRENCIES),
            duration_s=self.duration_s or (None if self.requests else DURATION_S),
            prompt_tokens=self.prompt_tokens or (() if self.prompt_file else PROMPT_TOKENS),
            output_tokens=self.output_tokens or OUTPUT_TOKENS,
        )

    def recorded(self) -> RecordedLoadSettings:
        values = asdict(self) | {
            "url": self.url and without_login(self.url),
            "command": self.command and mask_command(self.command),
            "burstiness": min(self.burstiness, EVEN),  # JSON has no infinity
            "prompt_tokens": list(map(list, self.prompt_tokens)),
            "output_tokens": list(map(list, self.output_tokens)),
            "prompt_file": self.prompt_file and str(self.prompt_file.absolute()),
            "replay": self.replay and str(self.replay.absolute()),
        }
        as_json = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
        return cast(RecordedLoadSettings, {name: as_json[name] for name in RecordedLoadSettings.__annotations__})

    @classmethod
    def from_recorded(cls, recorded: RecordedLoadSettings) -> Self:
        readers: dict[str, Any] = (
            dict.fromkeys(("command", "rates", "concurrencies"), tuple)
            | dict.fromkeys(("prompt_tokens", "output_tokens"), lambda each: tuple(map(Lengths._make, each)))
            | dict.fromkeys(("prompt_file", "replay"), Path)
            | {"slo": lambda limits: Slo(**limits)}
        )
        known = {field.name for field in fields(cls)}
        values: dict[str, Any] = {name: value for name, value in recorded.items() if name in known}
        return cls(**values | {name: read(values[name]) for name, read in readers.items() if values[name] is not None})

    def _check_numbers(self) -> None:
        limits: list[tuple[str, float | None, float, float]] = [
            *(("--rate", rate, 1e-3, 1e6) for rate in self.rates),
            *(("--concurrency", streams, 1, _MOST_STREAMS) for streams in self.concurrencies),
            *(("--prompt-tokens", tokens, 1, MOST_TOKENS) for tokens in chain(*self.prompt_tokens)),
            *(("--output-tokens", tokens, 1, MOST_TOKENS) for tokens in chain(*self.output_tokens)),
            ("--burstiness", self.burstiness, 0.01, math.inf),
            ("--duration", self.duration_s, 1e-3, _LONGEST_S),
            ("--requests", self.requests, 1, MOST_REQUESTS),
            ("--warmup", self.warmup, 0, MOST_REQUESTS),
            ("--seed", self.seed, 0, 2**63 - 1),
            ("--speed", self.speed, 1e-3, 1e9),
            ("--timeout", self.timeout_s, 1e-3, _LONGEST_S),
            ("--start-timeout", self.start_timeout_s, 1e-3, _LONGEST_S),
            ("--window", self.window_s, 1e-3, 600),
            ("--processes", self.processes, 1, _MOST_PROCESSES),
            ("--gpu-hour-price", self.gpu_hour_price, 0, 1e12),
            ("--kwh-price", self.kwh_price, 0, 1e12),
        ]
        for flag, value, least, most in limits:
            if value is not None and not least <= value <= most:  # NaN fails this too
                upper = "up" if most == math.inf else f"to {most:,.0f}"
                raise UsageError(f"{flag} cannot be {value}.", f"Give a number from {least:g} {upper}.")
        loads = 1 if self.find_capacity else len(self.rates or self.concurrencies)
        for flag, each in (("--prompt-tokens", self.prompt_tokens), ("--output-tokens", self.output_tokens)):
            if backwards := [lengths for lengths in each if lengths.least > lengths.most]:
                raise UsageError(f"{flag} cannot be {backwards[0]}.", "Write the smaller number first.")
            if 1 < len(each) != loads:
                raise UsageError(
                    f"{flag} lists {len(each)} lengths.", "Give one for all loads, or one for each rate or concurrency."
                )
        if not self.requests and max(self.rates, default=0) * (self.duration_s or DURATION_S) > MOST_REQUESTS:
            raise UsageError(f"A load would have over {MOST_REQUESTS:,} requests.", "Lower --rate or --duration.")

    def _check_combination(self) -> None:
        if self.command is not None and not self.command:
            raise UsageError("There is no command after `--`.", "Write `harness load -- vllm serve MODEL`.")
        if not self.url and not self.command:
            raise UsageError(
                "There is no server to load.",
                "Write `harness load http://localhost:8000`, or `harness load -- vllm serve MODEL`.",
            )
        made = self.prompt_tokens or self.output_tokens or self.prompt_file
        faults = [
            (self.rates and self.concurrencies, "--rate and --concurrency are two kinds of load.", "Give one of them."),
            (
                self.replay and (self.rates or self.concurrencies or self.find_capacity or self.burstiness != 1),
                "--replay gives the arrival times.",
                "Leave out --rate, --concurrency, --burstiness and --find-capacity; --speed changes its pace.",
            ),
            (
                self.replay and made,
                "--replay gives the lengths.",
                "Leave out --prompt-tokens, --output-tokens and --prompt-file.",
            ),
            (self.speed != 1 and not self.replay, "--speed is the pace of a replay.", "Add --replay FILE."),
            (self.prompt_file and self.prompt_tokens, "A file's prompts are sent whole.", "Leave out --prompt-tokens."),
            (self.find_capacity and not self.slo, "--find-capacity needs an SLO.", "Add --slo ttft=200,tpot=20."),
            (self.find_capacity and self.concurrencies, "--find-capacity varies the rate.", "Leave out --concurrency."),
            (
                (self.nsys or self.counters) and not self.command,
                "Only a server that harness starts can be traced.",
                "Write `harness load --nsys -- vllm serve MODEL`.",
            ),
            (self.counters and not self.nsys, "--counters are part of a trace.", "Add --nsys."),
        ]
        for wrong, cause, remedy in faults:
            if wrong:
                raise UsageError(cause, remedy)
