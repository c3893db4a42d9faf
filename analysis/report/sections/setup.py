"""On what a result was measured, how, and what a reader must know before quoting it."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from harness.analysis.base import numbers
from harness.analysis.base.nested import flattened
from harness.analysis.base.text import shortened
from harness.analysis.cells import views
from harness.analysis.cells.caveats import in_short
from harness.analysis.report import common
from harness.analysis.report.sections import predicted
from harness.analysis.report.table import Table
from harness.analysis.runfolder.manifest import GpuInfo, Manifest, is_predicted, profile_of, run_kind
from harness.analysis.schema.summary import Summary

_Facts = Iterator[tuple[str, object]]

_HELD = (
    "Each batch was queued whole before the clock and the scheduler started, so its steps repeat exactly. "
    "Its TTFT can be shorter than under LLM.generate, which --no-hold-batch measures."
)
_LOADS = (
    "A load's latencies are the client's, taken while no trace was recorded. TTFT runs from the time at which a "
    "request was planned to its first token; TPOT from its first to its last token, over output tokens − 1."
)
_WATCHED = (
    "The server was watched, and sent no work. Latencies are its own, without the network. A figure from its metrics "
    "is the rise of a counter during the watch, and a percentile from them is known only to its histogram's bucket."
)
_ALLOCATED = (
    "A request's joules are an allocation of the metered joules above idle: by the fitted cost of its tokens, and an "
    "equal share of each of its steps' fixed cost."
)
_NOT_HELD = (
    "vLLM started on each batch's requests as they arrived, as under LLM.generate, so steps differ between "
    "repeats and between the passes. Times run from the start of the batch's submission."
)


def details(summary: Summary) -> list[Table]:
    run = summary["run"]
    facts = [*(_run_facts(run) if run else ()), *_source_facts(summary)]
    settings = _as_json(run["settings"] or {}) if run else iter(())
    return common.present(
        Table("Set-up", ["Item", "Value"], [[name, shortened(str(value), 2000)] for name, value in facts if value]),
        Table("Resolved settings", ["Key", "Value"], [[key, shortened(str(value), 300)] for key, value in settings]),
    )


def method(summary: Summary) -> list[str]:
    """How the figures of this report were obtained."""
    sentences = []
    if cells := views.done_cells(summary):
        profile = profile_of(summary["run"])
        how = "with nsys attached but not collecting" if profile and profile.trace.single_load else "without a profiler"
        sentences.append(
            f"Latency, throughput, memory and energy come from a timed pass {how}. TTFT runs from a "
            "request's submission to its first token; TPOT from its first to its last token, over output tokens − 1."
        )
        holds_batch = profile.engine_settings.get("hold_batch") if profile else None
        if any(cell["batch_size"] > 1 for cell in cells) and holds_batch is not None:
            sentences.append(_HELD if holds_batch else _NOT_HELD)
    if summary["total"]:
        sentences.append(
            "A kernel belongs to the phase whose range was open when it was launched, whenever it ran, and is counted "
            "once. A mixed step serves both phases. Other is what lies outside every phase."
        )
    if any(row["estimated"] for cell in summary["cells"] for row in cell["phases"]):
        sentences.append(
            "The traced pass holds each cell's prefill and a few decode steps at the start, middle and end. Figures "
            "marked ~ scale these up to the whole generation."
        )
    is_load_run = run_kind(summary["run"]) == "load"
    if "prediction" in summary:
        sentences += predicted.method(summary)
    elif summary["watch"]:
        sentences.append(_WATCHED)
    elif is_load_run:
        sentences.append(_LOADS)
    if summary["cost_model"]:
        sentences.append(_ALLOCATED)
    if summary["power"] and (summary["total"] or not is_load_run):
        sentences.append(summary["power"]["method"])
    return sentences + summary["findings"]["assumptions"]


def _run_facts(run: Manifest) -> _Facts:
    yield "Profile", run["name"]
    yield "Measured run started" if is_predicted(run) else "Started", run["started"]
    yield "Status", run["status"]
    yield "Command", shlex.join(run["command_line"])
    if engine := run["engine"]:
        model = engine["model"]
        yield "Engine", f"{engine['name']} on {engine['device']}"
        yield "Engine options", ", ".join(f"{key} = {value}" for key, value in _as_json(engine["options"]))
        yield "Model", model["name"] + (" (random weights)" if model["random_weights"] else "")
        yield "Revision", model["revision"]
        yield "Precision", ", ".join(filter(None, [model["dtype"], model["quantization"]]))
        yield "Parameters", model["parameters"] and numbers.count(model["parameters"]).text
    for gpu in run["gpus"]:
        yield f"GPU {gpu['index']}", _gpu_text(gpu)
    machine = run["machine"]
    yield "CPU", machine["cpu"] and f"{machine['cpu']}, {numbers.count(machine['cpu_count']).text} cores"
    yield "RAM", numbers.size(machine["memory_total_bytes"]).text
    yield "System", machine["os"]
    yield "CUDA_VISIBLE_DEVICES", machine["cuda_visible_devices"]
    versions = run["versions"] | (engine["versions"] if engine else {})
    yield "Versions", ", ".join(f"{name} {version}" for name, version in versions.items())
    yield "nsys command", shlex.join(run["nsys_command"] or [])


def _gpu_text(gpu: GpuInfo) -> str:
    parts = {
        "{}": gpu["name"],
        "{} of memory": gpu["memory_total_bytes"] and numbers.size(gpu["memory_total_bytes"]).text,
        "limit {:.0f} W": gpu["power_limit_w"],
        "clock up to {} MHz": gpu["max_sm_clock_mhz"],
        "memory clock up to {} MHz": gpu["max_mem_clock_mhz"],
        "driver {}": gpu["driver"],
        "CUDA {}": gpu["cuda_driver"],
    }
    return ", ".join(pattern.format(value) for pattern, value in parts.items() if value)


def _source_facts(summary: Summary) -> _Facts:
    for trace in summary["traces"]:
        yield "Trace", trace["path"] + (f" (nsys {trace['nsys_version']})" if trace["nsys_version"] else "")
    if not summary["run"]:
        yield "GPU", ", ".join(in_short(summary))
    if power := summary["power"]:
        counter = ", with the energy counter" if power["has_counter"] else ""
        yield "Power log", f"{power['path']}: {power['source']} power every {power['period_ms']:.0f} ms{counter}"
        yield "Idle power", numbers.plain(power["idle_w"], "W").text
    if peaks := summary["findings"]["peaks"]:
        rates = numbers.prefixed(peaks["flops_per_s"], "FLOP/s"), numbers.prefixed(peaks["bytes_per_s"], "B/s")
        yield "GPU peaks", f"compute {rates[0].text}, bandwidth {rates[1].text} ({peaks['source']})"


def _as_json(settings: Mapping[Any, object], prefix: str = "") -> _Facts:
    for key, value in flattened(settings, prefix):
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            yield from _as_json(dict(enumerate(value)), f"{key}.")
        elif value is not None:
            yield key, json.dumps(value, ensure_ascii=False, default=str)
