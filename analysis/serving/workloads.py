"""A load's workload: the lengths that its requests ask for. Rates can be set against each other only within one."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Literal

from harness.analysis.runfolder.load import RecordedLoadSettings
from harness.analysis.schema.serving import Load
from harness.analysis.traffic.calibration import calibration_name
from harness.analysis.traffic.lengths import Lengths, Seconds, of_load


def workload_name(settings: RecordedLoadSettings, load_number: int) -> str:
    if settings["calibrate"]:
        return calibration_name(load_number)
    if settings["replay"]:
        scales = {"prompts": settings["scale_prompts"], "outputs": settings["scale_outputs"]}
        scaled = "".join(f", {side} × {factor:g}" for side, factor in scales.items() if factor != 1)
        return f"replay of {PurePath(settings['replay']).name}{scaled}" + "".join(
            f", {part}" for part in sharing(settings)
        )
    parts = []
    if settings["prompt_file"]:
        parts.append(f"{PurePath(settings['prompt_file']).name} in")
    elif prompts := asked_lengths(settings, "prompt_tokens", load_number):
        parts.append(f"{prompts} in")
    if outputs := asked_lengths(settings, "output_tokens", load_number):
        parts.append(f"{outputs} out")
    return ", ".join(parts + sharing(settings)) or "unknown lengths"


def sharing(settings: RecordedLoadSettings) -> list[str]:
    """What was asked of its conversations and system prompts."""
    parts = []
    if (turns := settings["turns"]) and turns[1] > 1:
        parts.append(f"{Lengths(*turns)} turns")
    if think_s := settings["think_s"]:
        parts.append(f"{Seconds(*think_s)} s apart")
    if tokens := round((settings["shared_prefix"] or 0) * settings["scale_prompts"]):
        parts.append(
            f"{prefixes} × {tokens} shared" if (prefixes := settings["prefixes"] or 1) > 1 else f"{tokens} shared"
        )
    return parts


def asked_lengths(
    settings: RecordedLoadSettings, side: Literal["prompt_tokens", "output_tokens"], load_number: int
) -> Lengths | None:
    """None where a file gives them."""
    factor = settings["scale_prompts"] if side == "prompt_tokens" else settings["scale_outputs"]
    return Lengths(*of_load(settings[side], load_number)).scaled(factor) if settings[side] else None


def arrival_name(loads: Iterable[Load]) -> str:
    """What their rates and concurrencies count."""
    return "conversation" if any(load["conversations"] for load in loads) else "request"


def by_workload(loads: Iterable[Load]) -> dict[str, list[Load]]:
    """In the order in which each first ran."""
    groups: dict[str, list[Load]] = {}
    for load in loads:
        groups.setdefault(load["workload"], []).append(load)
    return groups
