"""The headline on whether a server's speculation pays."""

from collections.abc import Sequence
from typing import Literal

from harness.analysis.base.text import listed
from harness.analysis.diagnosis.headlines.slo_answer import at_load
from harness.analysis.schema.payoff import BreakEven, Payoff, PayoffChange, PayoffVerdict
from harness.analysis.schema.serving import Load, Speculation

_Figure = Literal["time", "energy"]

_MOST_LOADS = 3
_FIGURES: tuple[_Figure, ...] = ("time", "energy")
_VERDICTS: dict[PayoffVerdict, str] = {
    "pays": "pays in {}",
    "costs": "does not pay in {}",
    "too_close": "is too close to call in {}",
}


def speculation_headline(loads: Sequence[Load], featured: Load) -> str:
    speculation = featured["speculation"]
    if not (speculation and (payoff := speculation["payoff"])):
        return ""
    if payoff["time"] == "unknown":
        return " ".join([_unweighed(featured, speculation, payoff), *_elsewhere(loads, payoff)])
    changes = {"TPOT": payoff["tpot"], "end-to-end time": payoff["e2e"], "joules a token": payoff["j_per_token"]}
    figures = ", ".join(f"{name} {change_words(change)}" for name, change in changes.items() if change)
    sentences = [
        f"Speculation {_verdict(payoff)} {at_load(featured)}{_yield(speculation)}.",
        f"Predicted against the same server without it: {figures}.",
        _break_even(payoff),
        *_elsewhere(loads, payoff),
    ]
    return " ".join(filter(None, sentences))


def change_words(change: PayoffChange) -> str:
    middle, low, high = (f"{round(100 * change[key]):+}" for key in ("change", "low", "high"))
    return f"{middle}% ({low} to {high})"


def tokens_words(point: BreakEven) -> str:
    """With its interval, whose upper end may be out of reach."""
    tokens, low, high = point["tokens_per_step"], point["tokens_per_step_low"], point["tokens_per_step_high"]
    if tokens is None or low is None:
        return "never" if low is None else f"probably never ({low:.2f} at best)"
    return f"{tokens:.2f} ({low:.2f} to {high:.2f})" if high else f"{tokens:.2f} ({low:.2f} to never)"


def _unweighed(load: Load, speculation: Speculation, payoff: Payoff) -> str:
    """What was measured comes first. It needs no prediction to tell that drafts which never hold gain nothing."""
    drafted = speculation["drafted_tokens"]
    if drafted == 0:
        return f"Speculation gains nothing {at_load(load)}: the server drafted no token."
    if drafted and speculation["accepted_tokens"] == 0:
        return f"Speculation gains nothing {at_load(load)}: of {drafted:,} drafted tokens, none was accepted."
    measured = f"The server speculates {at_load(load)}{_yield(speculation)}."
    return f"{measured} Whether that pays is unknown. {payoff['why_unknown']}"


def _verdict(payoff: Payoff) -> str:
    time, energy = _VERDICTS[payoff["time"]], _VERDICTS.get(payoff["energy"])
    if time == energy:
        return time.format(_both(payoff["time"]))
    return f"{time.format('time')}, but {energy.format('joules')}," if energy else time.format("time")


def _yield(speculation: Speculation) -> str:
    tokens, share = speculation["tokens_per_step"], speculation["acceptance"]
    parts = [f"{tokens:.2f} tokens a step"] if tokens else []
    if not tokens and speculation["tokens_per_draft"]:
        parts.append(f"{speculation['tokens_per_draft']:.2f} tokens a step that has a draft")
    if share is not None:
        parts.append(f"{share:.0%} of drafted tokens accepted")
    return f", with {' and '.join(parts)}" if parts else ""


def _break_even(payoff: Payoff) -> str:
    time, energy = payoff["time_break_even"], payoff["energy_break_even"]
    if not time:
        return ""
    if time["accepted_share"] is None:
        would = "would" if time["tokens_per_step_low"] is None else "would probably"
        return f"Even with every drafted token accepted, it {would} save no time."
    line = f"In time it breaks even at {tokens_words(time)} tokens a step, or {time['accepted_share']:.0%} accepted"
    if not energy:
        return f"{line}."
    if energy["tokens_per_step"] is None:
        return f"{line}; in joules, {tokens_words(energy)}."
    return f"{line}; in joules, at {tokens_words(energy)}."


def _elsewhere(loads: Sequence[Load], featured: Payoff) -> list[str]:
    """The loads at which a verdict is another."""
    sentences = []
    for verdict, words in _VERDICTS.items():
        time, energy = (
            [load["name"] for load in loads if _verdict_on(figure, load) == verdict != featured[figure]]
            for figure in _FIGURES
        )
        where = {_both(verdict): time} if time == energy else {"time": time, "joules": energy}
        sentences += [f"It {words.format(noun)} at {listed(at, _MOST_LOADS)}." for noun, at in where.items() if at]
    return sentences


def _both(verdict: PayoffVerdict) -> str:
    return "time or in joules" if verdict == "costs" else "time and in joules"


def _verdict_on(figure: _Figure, load: Load) -> PayoffVerdict | None:
    payoff = load["speculation"] and load["speculation"]["payoff"]
    return payoff[figure] if payoff else None
