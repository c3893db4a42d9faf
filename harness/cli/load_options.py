"""The flags that describe a load. Each is named as its field of LoadSettings, which holds the defaults and checks."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import click

from harness.analysis.base.errors import UsageError
from harness.cli.options import PATH, price_options


def _list_of(kind: Callable[[str], object], example: str) -> dict[str, Any]:
    def parse(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> tuple[object, ...] | None:
        text = ",".join(given)
        parts = re.findall(r"[^,\s]+", re.sub(r"\s*([-–])\s*", r"\1", text))
        if re.search(r"\d,0\d\d(?![\d.])", text):
            raise click.BadParameter(f"a comma in {text} parts two loads; write 1000 without one.")
        try:
            return tuple(map(kind, parts or [text])) if given else None
        except ValueError:
            raise click.BadParameter(f"{text!r} is not written as {example}.") from None

    return {"multiple": True, "callback": parse}


def _names(_: click.Context, __: click.Parameter, given: str | None) -> tuple[str, ...] | None:
    return tuple(filter(None, map(str.strip, (given or "").split(",")))) or None


def _lengths(text: str) -> object:
    from harness.analysis.traffic.lengths import Lengths

    return Lengths.read(text)


def _span_of(kind: str, example: str, metavar: str) -> dict[str, Any]:
    def parse(_: click.Context, __: click.Parameter, given: str | None) -> object:
        from harness.analysis.traffic import lengths

        try:
            return None if given is None else getattr(lengths, kind).read(given)
        except ValueError:
            raise click.BadParameter(f"{given!r} is not written as {example}.") from None

    return {"callback": parse, "metavar": metavar}


_TURNS, _THINK = _span_of("Lengths", "4 or 2-8", "N|MIN-MAX"), _span_of("Seconds", "2 or 0.5-10", "S|MIN-MAX")
_SECONDS, _COUNT = {"type": float, "metavar": "S"}, {"type": int, "metavar": "N"}
_LENGTHS, _FILE = {**_list_of(_lengths, "512 or 100-2000"), "metavar": "N|MIN-MAX"}, {"type": PATH, "metavar": "FILE"}
_COUNTS = {**_list_of(int, "1,8,32"), "metavar": "N,N"}
_NAMES = {"metavar": "A,B", "callback": _names}
_SWITCH, _FACTOR = {"is_flag": True}, {"type": float, "metavar": "X"}
# The flag, its field, its arguments for click, and its help.
FLAGS: tuple[tuple[str, str, dict[str, Any], str], ...] = (
    (
        "--rate",
        "rates",
        {**_list_of(float, "5,40,80"), "metavar": "R,R"},
        "Requests a second, arriving at random; a load each.",
    ),
    ("--concurrency", "concurrencies", _COUNTS, "Requests kept under way [default: 1,8]."),
    ("--burstiness", "burstiness", {"type": float}, "Below 1 is burstier than Poisson, above 1 steadier [default: 1]."),
    ("--duration", "duration_s", _SECONDS, "How long each load sends [default: 30]."),
    ("--requests", "requests", _COUNT, "How many each load sends."),
    ("--turns", "turns", _TURNS, "Requests in a conversation; --rate and --concurrency then count conversations."),
    ("--think-time", "think_s", _THINK, "The wait between an answer and the next turn [default: 0]."),
    ("--conversations", "conversations", _COUNT, "How many each load begins."),
    ("--shared-prefix", "shared_prefix", {"type": int, "metavar": "TOKENS"}, "A system prompt of this length."),
    ("--prefixes", "prefixes", _COUNT, "How many such system prompts there are [default: 1]."),
    ("--warmup", "warmup", _COUNT, "Uncounted requests before each load [default: 4]."),
    ("--seed", "seed", _COUNT, "Seeds arrivals and lengths; prompts are always new [default: 0]."),
    ("--prompt-tokens", "prompt_tokens", _LENGTHS, "Tokens in each prompt; or a list, one per load [default: 512]."),
    ("--output-tokens", "output_tokens", _LENGTHS, "Tokens in each answer; or a list, one per load [default: 128]."),
    ("--prompt-file", "prompt_file", _FILE, "Prompts from a text, JSON, JSONL, CSV or ShareGPT file."),
    ("--prompt-fields", "prompt_fields", _NAMES, "The fields of its entries that make a prompt, in order."),
    ("--replay", "replay", _FILE, "Times and lengths from Mooncake, Azure or BurstGPT, or from a load run."),
    ("--speed", "speed", _FACTOR, "Replay this many times faster."),
    ("--scale-prompts", "scale_prompts", _FACTOR, "Make every prompt this many times as long."),
    ("--scale-outputs", "scale_outputs", _FACTOR, "Make every answer this many times as long."),
    ("--time-unit", "time_unit", {"type": click.Choice(["s", "ms", "us", "ns"])}, "Of a replay that leaves it open."),
    ("--endpoint", "endpoint", {"type": click.Choice(["completions", "chat"])}, "[default: completions]"),
    ("--model", "model", {"metavar": "NAME"}, "[default: the server's first]"),
    ("--timeout", "timeout_s", _SECONDS, "A request that takes longer fails [default: 300]."),
    ("--slo", "slo", {"metavar": "LIMITS"}, "Limits in ms on each request, such as ttft=200,tpot=20,e2e=5000."),
    ("--slo-share", "slo_share", {"type": float}, "The share of requests that must meet them [default: 0.99]."),
    ("--find-capacity", "find_capacity", _SWITCH, "Search for the highest rate, or replay speed, within the SLO."),
    ("--calibrate", "calibrate", _SWITCH, "About a minute of traffic that shows harness predict every kind of step."),
    ("--nsys", "nsys", _SWITCH, "After the timed loads, trace a window at each. Needs a COMMAND."),
    ("--window", "window_s", _SECONDS, "The traced time per load [default: 2]."),
    ("--counters", "counters", _SWITCH, "Also sample the GPU's counters in those windows."),
    ("--processes", "processes", _COUNT, "That send requests [default: as many as it takes]."),
    ("--start-timeout", "start_timeout_s", _SECONDS, "How long COMMAND may take to answer [default: 1800]."),
)


# These mean something only to a live server.
_OF_A_SERVER = {
    *("--warmup", "--endpoint", "--model", "--timeout", "--calibrate"),
    *("--nsys", "--window", "--counters", "--processes", "--start-timeout"),
}


def traffic_options(command: Callable[..., None]) -> Callable[..., None]:
    """The traffic, the SLO and the prices."""
    return load_options(command, _OF_A_SERVER)


def load_options(command: Callable[..., None], without: Collection[str] = ()) -> Callable[..., None]:
    kept = [row for row in FLAGS if row[0] not in without]
    options = [click.option(flag, name, help=text, **arguments) for flag, name, arguments, text in kept]
    return functools.reduce(lambda inner, option: option(inner), reversed(options), price_options(command))


def fields_given(flags: dict[str, Any], url: str | None, workload: list[str] | None) -> dict[str, Any]:
    """Arguments for LoadSettings."""
    from harness.analysis.schema.serving import SLO_SHARE
    from harness.analysis.serving.slo import parse_slo

    values: dict[str, Any] = flags | {"url": url, "command": None if workload is None else tuple(workload)}
    given = {name: value for name, value in values.items() if value is not None and value is not False}
    if "slo" in given:
        given["slo"] = parse_slo(given["slo"], given.pop("slo_share", SLO_SHARE))
    elif "slo_share" in given:
        raise UsageError("--slo-share needs limits to meet.", "Add --slo ttft=200,tpot=20.")
    return given
