"""Figures as people read them: three significant digits and a unit. None is shown as unknown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Number:
    """A figure as it is shown, with the value that it sorts by."""

    text: str
    value: float | None


UNKNOWN = Number("unknown", None)
_TIME_UNITS = ((1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1, "ns"))
_BYTE_UNITS = ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B"))
_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""))


def digits(value: float, like: float | None = None) -> str:
    """Three significant digits, or all before the point. With `like`, as many decimals as that value gets."""
    size = abs(float(f"{like or value:.3g}"))
    if not value or not math.isfinite(size):
        return f"{value:g}"
    if size < 1e-5:
        return f"{value:.2e}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(size)))}f}"


def plain(value: float | None, unit: str = "") -> Number:
    if value is None or not math.isfinite(value):
        return UNKNOWN
    return Number(f"{digits(value)} {unit}".rstrip(), value)


def count(value: float | None) -> Number:
    """A whole number in full; a mean of counts keeps a decimal."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    return Number(f"{value:,.0f}" if value == round(value) else f"{value:,.1f}", value)


def share(fraction: float | None) -> Number:
    """A percentage that never rounds a part to nothing or to the whole."""
    if fraction is None or not math.isfinite(fraction):
        return UNKNOWN
    if 0 < fraction < 0.0005:
        return Number("<0.1%", fraction)
    if 0.9995 <= fraction < 1:
        return Number(">99.9%", fraction)
    return Number("100%" if fraction == 1 else f"{fraction:.1%}", fraction)


def share_against(fraction: float | None, limit: float | None) -> Number:
    """With as many decimals as show on which side of the limit it is."""
    if fraction is None or limit is None or not 0 < fraction < 1:
        return share(fraction)
    for decimals in range(1, 13):
        percent = round(100 * fraction, decimals)
        hides_side = percent == 100 and limit > 0.999  # as ">99.9%" would
        if reaches(percent, limit) == (fraction >= limit) and not hides_side:
            break
    return share(fraction) if decimals == 1 else Number(f"{percent:.{decimals}f}%", fraction)


def reaches(percent: float, limit: float) -> bool:
    return percent >= round(100 * limit, 12)


def share_interval(fraction: float | None, low: float | None, high: float | None, limit: float | None = None) -> Number:
    """As in 97.5% (94–100)."""
    figure = share_against(fraction, limit)
    if figure.value is None or low is None or high is None:
        return figure
    return Number(f"{figure.text} ({math.floor(100 * low)}–{math.ceil(100 * high)})", fraction)


def change(fraction: float | None) -> Number:
    """A relative difference, with its sign."""
    return UNKNOWN if fraction is None or not math.isfinite(fraction) else Number(f"{fraction:+,.1%}", fraction)


def ratio(value: float | None) -> Number:
    return UNKNOWN if value is None or not math.isfinite(value) else Number(f"{digits(value)}×", value)


def nanoseconds(value_ns: float | None) -> Number:
    """A duration, in the unit that suits it."""
    return _scaled(value_ns, _TIME_UNITS)


def milliseconds(value_ms: float | None) -> Number:
    """A duration, in the unit that suits it."""
    return nanoseconds(None if value_ms is None else value_ms * 1e6)


def size(value_bytes: float | None) -> Number:
    return _scaled(value_bytes, _BYTE_UNITS)


def prefixed(value: float | None, unit: str) -> Number:
    """With an SI prefix, as in 312 TFLOP/s."""
    return _scaled(value, [(factor, prefix + unit) for factor, prefix in _PREFIXES])


def interval(value: float | None, low: float | None, high: float | None, unit: str = "") -> Number:
    """As in 16.7 J (15.4–18.5)."""
    figure = plain(value, unit)
    if figure.value is None or low is None or high is None:
        return figure
    between = "–" if low >= 0 else " to "
    return Number(f"{figure.text} ({digits(low, value)}{between}{digits(high, value)})", value)


def with_spread(value: float | None, spread: float | None) -> Number:
    """As in 12.3 ±0.4."""
    figure = plain(value)
    if figure.value is None or spread is None:
        return figure
    return Number(f"{figure.text} ±{spread_digits(spread, figure.value)}", value)


def spread_digits(spread: float, value: float) -> str:
    """With the value's decimals, or with more if it would otherwise read as zero."""
    text = digits(spread, value)
    return text if not spread or text.strip("0.") else f"{float(f'{spread:.1g}'):g}"


def marked(figure: Number, before: str = "", after: str = "") -> Number:
    """The figure with a sign that a note explains, such as ~ for an estimate."""
    return figure if figure.value is None else Number(before + figure.text + after, figure.value)


def _scaled(value: float | None, units: Sequence[tuple[float, str]]) -> Number:
    if value is None or not math.isfinite(value):
        return UNKNOWN
    if not value:
        return Number("0", 0)
    factor, unit = next((entry for entry in units if abs(value) >= entry[0] * 0.9995), units[-1])
    text = f"{value:.0f}" if factor == 1 and value == round(value) else digits(value / factor)
    return Number(f"{text} {unit}", value)
