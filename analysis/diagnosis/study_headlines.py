"""The answer to the question that a study asks, as the run's first finding."""

from collections.abc import Iterator
from typing import Any

from harness.analysis.base import numbers
from harness.analysis.base.stats import mean_of
from harness.analysis.base.text import abridged
from harness.analysis.schema.studies import KvStudy, LengthScan, TextCase, TextCases
from harness.analysis.schema.summary import Summary

_LONGEST_NAME = 60
_MOST_EXPERIMENTS = 3
_LENGTHS = {"prompt_words": "words of prompt", "prompt_tokens": "prompt tokens", "output_tokens": "output tokens"}


def study_headlines(summary: Summary) -> list[str]:
    """A study that has nothing to set against each other has no answer. The scan's cases are text cases too."""
    kv, text, scan = (summary["studies"].get(name) for name in ("kv_cache", "text_cases", "length_scan"))
    found = [*(_kv_cache(kv) if kv else ()), *(_length_scan(scan) if scan else ())]
    return found or (list(_text_cases(text)) if text else [])


def _ms(time_ms: float | None) -> str:
    return numbers.milliseconds(time_ms).text


def _kv_cache(study: KvStudy) -> Iterator[str]:
    if not (pairs := [pair for pair in study["comparisons"] if pair["speedup"]]):
        return
    pair = max(pairs, key=lambda pair: pair["speedup"] or 0)
    times = {run["scenario"]: run["generation_ms"] for run in study["runs"] if run["batch_size"] == pair["batch_size"]}
    speedup = pair["speedup"] or 0
    effect = f"{numbers.ratio(speedup).text} as fast" if speedup >= 1 else f"slower ({numbers.ratio(speedup).text})"
    line = (
        f"The KV cache makes a generation {effect} at batch size {pair['batch_size']}: "
        f"{_ms(times.get(pair['cache_on']))} with it, {_ms(times.get(pair['cache_off']))} without"
    )
    line += {True: ", and the same tokens.", False: ", though the tokens differ.", None: "."}[pair["tokens_agree"]]
    if size := study["cache"]["measured_bytes_per_token"]:
        line += f" Allow {numbers.size(size).text} of memory for each token that it holds."
    yield line


def _length_scan(scan: LengthScan) -> Iterator[str]:
    """Each experiment from its shortest to its longest, at its smallest batch."""
    sentences = []
    for experiment, key in scan["targets"].items():
        own = [row for row in scan["medians"] if row["experiment"] == experiment and row["target"]]
        own = [row for row in own if row["batch_size"] == min(other["batch_size"] for other in own)]
        if len({row["target"] for row in own}) > 1:
            sentences.append(_growth(key, *(pick(own, key=lambda row: row["target"]) for pick in (min, max))))
    if sentences:
        yield " ".join(sentences[:_MOST_EXPERIMENTS])


def _growth(key: str, short: dict[str, Any], long: dict[str, Any]) -> str:
    """An engine may stop before its output limit, so outputs are given as they were produced."""
    names = {"ttft_ms": "the time to the first token", "tpot_ms": "that of each later one"}
    low, high = short["target"], long["target"]
    if key == "output_tokens":
        names = {"total_ms": "a request's time", "tpot_ms": "that of each token"}
        low, high = short["output_tokens"] or low, long["output_tokens"] or high
    moves = [
        f"{name}{'' if at else ' goes'} from {_ms(short[column])} to {_ms(long[column])}"
        for at, (column, name) in enumerate(names.items())
    ]
    return f"From {numbers.count(low).text} to {numbers.count(high).text} {_LENGTHS[key]}, {', and '.join(moves)}."


def _text_cases(study: TextCases) -> Iterator[str]:
    cases = [case for case in study["cases"] if case["time_ms"]]
    cases = [case for case in cases if case["batch_size"] == min(other["batch_size"] for other in cases)]
    if cases[1:]:
        fastest, slowest = (pick(cases, key=lambda case: mean_of(case["time_ms"]) or 0) for pick in (min, max))
        yield f"Of {len(cases):,} text cases, the slowest is {_case(slowest)}. The fastest is {_case(fastest)}."


def _case(case: TextCase) -> str:
    tokens_in, tokens_out = (
        numbers.count(mean_of(stats)).text for stats in (case["input_tokens"], case["output_tokens"])
    )
    name = abridged(case["name"], _LONGEST_NAME)
    return f"{name}: {_ms(mean_of(case['time_ms']))} for {tokens_in} tokens in and {tokens_out} out"
