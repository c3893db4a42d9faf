"""The peak FLOP/s and bytes/s of the GPU that ran, from `peaks.toml` or from the options."""

import functools
import re
import tomllib
from pathlib import Path
from typing import Any

from harness.analysis.schema.diagnosis import Peaks
from harness.analysis.schema.options import DiagnosisOptions

_BRANDS = re.compile(r"\b(NVIDIA|GeForce|Tesla|AMD|Instinct)\b", re.IGNORECASE)


def find_peaks(gpu_names: list[str], arithmetic: str, options: DiagnosisOptions) -> Peaks | None:
    """`arithmetic` is a column of the table. GPUs of different kinds have no common peak."""
    names, card = sorted(set(gpu_names)), _card(gpu_names)
    if arithmetic not in card and arithmetic != "float32":
        arithmetic = "half"  # a card without the narrow type widens the weights as it reads them
    tflops = options.peak_tflops or card.get(arithmetic)
    gb_per_s = options.peak_gb_per_s or card.get("gb_per_s")
    if not tflops and not gb_per_s:
        return None
    origin = "its SM count and boost clock" if "sms" in card else "the data sheet"
    if "variant" in card:
        origin += f" (as the card with {card['variant']})"
    table = f"{origin}, dense {'16-bit' if arithmetic == 'half' else arithmetic}"
    sources = {
        "--peak-tflops": options.peak_tflops,
        "--peak-gb-per-s": options.peak_gb_per_s,
        table: card and not (options.peak_tflops and options.peak_gb_per_s),
    }
    return Peaks(
        gpu=", ".join(names) or "unknown GPU",
        flops_per_s=tflops * 1e12 if tflops else None,
        bytes_per_s=gb_per_s * 1e9 if gb_per_s else None,
        source=" and ".join(source for source, used in sources.items() if used),
    )


def multiplies_in(gpu_names: list[str], arithmetic: str) -> bool:
    return arithmetic in _card(gpu_names)


def with_memory(name: str, memory_bytes: int | None) -> str:
    """The name, followed by its memory's size where that tells it from another card of the same name."""
    sized = f"{name} {round((memory_bytes or 0) / 2**30)}GB"
    return sized if "variant" in _card([name]) and _card([sized]) else name


def _card(gpu_names: list[str]) -> dict[str, Any]:
    """Empty unless the GPUs are of one known kind."""
    if len(set(gpu_names)) != 1:
        return {}
    plain = " ".join(_BRANDS.sub("", gpu_names[0]).replace("-", " ").split())
    return next((card for card in _cards() if re.fullmatch(card["name"], plain, re.IGNORECASE)), {})


@functools.cache
def _cards() -> list[dict[str, Any]]:
    known = tomllib.loads(Path(__file__).with_name("peaks.toml").read_text(encoding="utf-8"))
    return [_derived(card, known["per_sm_and_clock"]) | card for card in known["gpus"]]


def _derived(card: dict[str, Any], per_sm_and_clock: dict[str, dict[str, int]]) -> dict[str, float]:
    """The TFLOP/s of a card that is given by its SMs."""
    if "sms" not in card:
        return {}
    rates = per_sm_and_clock[card["kind"]]
    return {arithmetic: round(flops * card["sms"] * card["mhz"] / 1e6, 1) for arithmetic, flops in rates.items()}
