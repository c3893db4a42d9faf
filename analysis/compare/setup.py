"""What differs in how two runs were set up, and what of that weakens a comparison."""

from collections.abc import Iterator
from typing import Any

from harness.analysis.base.errors import Notice
from harness.analysis.base.nested import flattened
from harness.analysis.base.text import listed
from harness.analysis.cells.views import rows_by_phase
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.manifest import run_kind
from harness.analysis.schema.comparison import Difference, LostCell
from harness.analysis.schema.summary import Summary

_GPU_KEYS = ("name", "uuid", "driver", "cuda_driver", "power_limit_w", "max_sm_clock_mhz", "max_mem_clock_mhz")
_Lengths = tuple[float | None, float | None]  # of the prompt and the output


def differences(a: Summary, b: Summary) -> list[Difference]:
    """Of a run and a bare trace, only what both know is compared."""
    facts_a, facts_b = ({key: value for key, value in flattened(_facts(s)) if value is not None} for s in (a, b))
    # Another engine brings dozens of keys of its own, which say no more than that the engine differs.
    implied: tuple[str, ...] = (
        ("versions.", "loaded.options.") if facts_a.get("engine") != facts_b.get("engine") else ()
    )
    if facts_a.get("scenario_names") != facts_b.get("scenario_names"):
        implied += ("scenarios.",)
    return [
        Difference(key=key, a=facts_a.get(key), b=facts_b.get(key))
        for key in {**facts_a, **facts_b}
        if facts_a.get(key) != facts_b.get(key)
        if (key in facts_a and key in facts_b) or (a["run"] and b["run"] and not key.startswith(implied))
    ]


def _facts(summary: Summary) -> dict[str, Any]:
    """Leaves out what differs between any two runs, such as dates, paths and the clocks of the moment."""
    traced = [gpu for trace in summary["traces"] for gpu in trace["gpus"] if gpu["used"]]
    facts: dict[str, Any] = {
        "gpu": {"name": _distinct(gpu["name"] for gpu in traced), "count": len(traced) or None},
        "versions": {"nsys": _distinct(trace["nsys_version"] for trace in summary["traces"])},
    }
    if not (run := summary["run"]):
        return facts
    if run["gpus"]:
        facts["gpu"] = {key: _distinct(gpu.get(key) for gpu in run["gpus"]) for key in _GPU_KEYS}
        facts["gpu"] |= {"count": len(run["gpus"]), "power_source": _distinct(g["power_source"] for g in run["gpus"])}
    settings = {key: value for key, value in (run["settings"] or {}).items() if key != "description"}
    settings["scenarios"] = {scenario["name"]: scenario for scenario in settings.get("scenarios", [])}
    settings["scenario_names"] = list(settings["scenarios"])
    facts["versions"] |= run["versions"]
    if engine := run["engine"]:
        facts["versions"] |= engine["versions"]
        facts["loaded"] = {"device": engine["device"], "options": engine["options"]}
        facts["loaded"] |= {key: value for key, value in engine["model"].items() if key not in ("config", "tensors")}
    if run_kind(run) == "load":
        server = {key: value for key, value in (run["load"]["server"] or {}).items() if key not in ("url", "ready_s")}
        facts |= {"load": {**run["load"]["settings"], "slo": summary["slo"]}, "server": server}
    if run_kind(run) == "command":
        facts["command_line"] = run["command_line"]
    return settings | facts | {"machine": run["machine"]}


def _distinct(values: Iterator[object]) -> object:
    found = list(dict.fromkeys(value for value in values if value is not None))
    return found[0] if len(found) == 1 else found or None


def lost_cells(a: Summary, b: Summary) -> list[LostCell]:
    if not a["run"] or not b["run"]:
        return []
    baseline = {CellId.of(cell): cell for cell in a["run"]["cells"]}
    lost = []
    for cell in b["run"]["cells"]:
        if before := baseline.get(CellId.of(cell)):
            passes = ((before["timed"], cell["timed"], ""), (before["traced"], cell["traced"], " in the traced pass"))
            if failed := [now + where for was, now, where in passes if was == "done" and now and now != "done"]:
                lost.append(LostCell(scenario=cell["scenario"], batch_size=cell["batch_size"], status=failed[0]))
    return lost


def mismatches(a: Summary, b: Summary, label: str) -> list[Notice]:
    work_a, work_b = _work(a), _work(b)
    opaque_a, opaque_b = ({CellId.of(row) for row in s["phases"] if row["opaque_ns"]} for s in (a, b))
    planned = {CellId.of(cell) for cell in b["cells"]}
    if run_kind(a["run"]) == "load":  # `loads` names those that are lacking
        planned |= work_a.keys()
    found = {
        "unmatched_cells": (
            [key for key in work_a if key not in work_b and key not in planned],
            f"{label} lacks these cells of the baseline, so they are not judged",
        ),
        "different_work": (
            [key for key in work_a if key in work_b and _differ(work_a[key], work_b[key])],
            f"{label} has other prompt or output lengths than the baseline, so its figures differ for that reason too",
        ),
        "different_graph_tracing": (
            sorted((opaque_a ^ opaque_b) & work_a.keys() & work_b.keys(), key=lambda cell: cell.label),
            f"One of {label} and the baseline traced CUDA graphs whole, which hides their kernels and counts their "
            "gaps as kernel time (trace both with --cuda-graph-trace=node)",
        ),
    }
    return [
        Notice(code=code, message=f"{text}: {listed([cell.label for cell in cells], 3)}.")
        for code, (cells, text) in found.items()
        if cells
    ]


def _work(summary: Summary) -> dict[CellId, _Lengths]:
    """The cells that have results, with their prompt and output lengths."""
    work: dict[CellId, _Lengths] = {cell: (None, None) for cell, phase in rows_by_phase(summary) if phase != "other"}
    cells = [cell for cell in summary["cells"] if cell["repeats"]]
    return work | {CellId.of(c): (c["prompt_tokens"], c["output_tokens"]) for c in cells}


def _differ(a: _Lengths, b: _Lengths) -> bool:
    return any(one and other and abs(one / other - 1) > 0.02 for one, other in zip(a, b, strict=True))
