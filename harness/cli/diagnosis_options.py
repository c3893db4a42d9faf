"""The flags that feed the diagnosis."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from harness.analysis.schema.options import DiagnosisOptions

_NUMBERS = (
    ("--weight-bits", "weight_bits", "BITS", "Bits per weight, where the config does not tell."),
    ("--peak-tflops", "peak_tflops", "TFLOPS", "One GPU's dense peak in TFLOP/s, instead of the table's."),
    ("--peak-gb-per-s", "peak_gb_per_s", "GB/S", "One GPU's memory bandwidth, instead of the table's."),
    ("--max-ttft", "max_ttft_ms", "MS", "Advise only batch sizes whose mean TTFT is within this."),
    ("--max-tpot", "max_tpot_ms", "MS", "Advise only batch sizes whose mean TPOT is within this."),
)
_MODEL_HELP = "The traced model, for FLOP/s and bytes/s: a built-in shape, a config.json, a folder or a hub name."


def diagnosis_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a click command, which gets them as one argument, `diagnosis_options`."""

    @functools.wraps(command)
    def gathered(*arguments: Any, **values: Any) -> None:
        options = DiagnosisOptions(**{field.name: values.pop(field.name) for field in fields(DiagnosisOptions)})
        command(*arguments, diagnosis_options=options, **values)

    for flag, name, metavar, text in reversed(_NUMBERS):
        click.option(flag, name, type=click.FloatRange(0, min_open=True), metavar=metavar, help=text)(gathered)
    click.option("--model", metavar="MODEL", help=_MODEL_HELP)(gathered)
    return gathered
