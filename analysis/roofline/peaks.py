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
    table = f"the data sheet, dense {'16-bit' if arithmetic == 'half' else arithmetic}"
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


def _card(gpu_names: list[str]) -> dict[str, Any]:
    """Empty unless the GPUs are of one known kind."""
    if len(set(gpu_names)) != 1:
        return {}
    plain = " ".join(_BRANDS.sub("", gpu_names[0]).replace("-", " ").split())
    return next((card for card in _cards() if re.fullmatch(card["name"], plain, re.IGNORECASE)), {})


@functools.cache
def _cards() -> list[dict[str, Any]]:
    return list(tomllib.loads(Path(__file__).with_name("peaks.toml").read_text(encoding="utf-8"))["gpus"])
