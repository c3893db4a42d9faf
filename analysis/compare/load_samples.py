"""A figure of one load, with its noise. Stretches of the load take the place of repeats."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, cast

from harness.analysis.base.stats import ratio, student_95
from harness.analysis.compare.samples import Noise, Sampled, of_half_width
from harness.analysis.schema.serving import STRETCHES, Load

DEGREES = STRETCHES - 1
Latency = Literal["ttft_ms", "tpot_ms", "itl_ms", "e2e_ms"]


def percentile(latency: Latency, name: str, load: Load) -> Sampled | None:
    """Its interval is lopsided, so each side has its own noise. A side that lies beyond the values has none."""
    found = cast(Mapping[str, float] | None, load[latency])
    if not found or found[name] <= 0:
        return None
    below, above = (
        Noise(abs(math.log(end / found[name])) / student_95(DEGREES), DEGREES) if end else None
        for end in (found[f"{name}_low"], found[f"{name}_high"])
    )
    # ITL's own interval takes requests as independent. It wanders with the queue as TPOT does.
    if latency == "itl_ms" and (tpot := percentile("tpot_ms", name, load)):
        below, above = _wider(below, tpot.noise), _wider(above, tpot.noise_above)
    return Sampled(found[name], load["completed"], below, "stretches", noise_above=above)


def _wider(one: Noise | None, other: Noise | None) -> Noise | None:
    return max(one, other, key=lambda noise: noise.standard_error) if one and other else None


def _sampled(value: float | None, load: Load, *errors: float | None) -> Sampled | None:
    """`errors` are relative, and independent."""
    if value is None:
        return None
    noise = None if None in errors else Noise(math.hypot(*filter(None, errors)), DEGREES)
    return Sampled(value, load["sent"], noise, "stretches", noise_above=noise)


def _pace_error(load: Load) -> float | None:
    return ratio(load.get("tokens_per_s_error"), load["tokens_per_s"])


def _slo_error(load: Load) -> float | None:
    return ratio(load.get("slo_share_error"), load["slo_share"])


def throughput(load: Load) -> Sampled | None:
    return _sampled(load["tokens_per_s"], load, _pace_error(load))


def goodput(load: Load) -> Sampled | None:
    return _sampled(load["goodput_per_s"], load, _pace_error(load), _slo_error(load))


def slo_share(load: Load) -> Sampled | None:
    return _sampled(load["slo_share"], load, _slo_error(load))


def completed_share(load: Load) -> Sampled | None:
    share = load["completed"] / load["sent"] if load["sent"] else None
    return _sampled(share, load, ratio(load.get("completed_share_error"), share))


def _sensor_error(load: Load) -> float:
    joules, high = load["energy_j"], load["energy_high_j"]
    return of_half_width(high / joules - 1).standard_error if joules and high else 0


def energy(load: Load) -> Sampled | None:
    """Idle watts are spread over the tokens, so the throughput's noise is in it too."""
    found = _sampled(load["j_per_output_token"] or None, load, _pace_error(load), _sensor_error(load))
    return found and replace(found, resolved=bool(load["energy_low_j"]))


def cost(load: Load) -> Sampled | None:
    whole, of_energy = load["cost_per_million_tokens"], load["energy_cost_per_million_tokens"] or 0
    return _sampled(whole, load, _pace_error(load), _sensor_error(load) * of_energy / whole) if whole else None
