"""The names of our own NVTX ranges, written and read. A traced process imports this, so it stays light."""

import re
from typing import NamedTuple

COUNT = r"\d{1,12}"
STEP_PATTERN = rf"(?P<phase>prefill|decode|mixed) p=(?P<p>{COUNT}) d=(?P<d>{COUNT})"
_SCENARIO = re.compile(rf"(generate|RUN|WARMUP) \[(.*)\] bs=({COUNT})", re.ASCII | re.DOTALL)


class ScenarioName(NamedTuple):
    """What the range around one generation says."""

    name: str
    batch_size: int
    warmup: bool


def step_name(phase: str, prefill_tokens: int, decode_tokens: int) -> str:
    return f"{phase} p={prefill_tokens} d={decode_tokens}"


def scenario_name(name: str, batch_size: int, *, warmup: bool) -> str:
    return f"{'WARMUP' if warmup else 'generate'} [{name}] bs={batch_size}"


def parse_scenario(name: str) -> ScenarioName | None:
    match = _SCENARIO.fullmatch(name)
    return ScenarioName(match[2], int(match[3]), match[1] == "WARMUP") if match else None
