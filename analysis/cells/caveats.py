"""What ran, in a few words, and the caveats that go wherever its figures do."""

from collections import Counter
from dataclasses import dataclass

from harness.analysis.schema.summary import Summary


@dataclass(frozen=True)
class Mark:
    """A caveat that goes on every report and saved plot."""

    name: str
    sentence: str


def marks(summary: Summary) -> list[Mark]:
    run = summary["run"]
    if not run:
        return []
    engine, found = run["engine"], []
    if engine and engine["model"]["random_weights"]:
        found.append(Mark("Random weights", "Random weights: a trained model draws different power."))
    if engine and engine["device"] == "cpu":
        found.append(Mark("CPU run", "CPU run: these figures say nothing about a GPU."))
    if run["status"] != "complete":
        cause = f" {run['error']}" if run["error"] else ""
        found.append(Mark("Incomplete run", f"Incomplete run: its status is {run['status']}.{cause}"))
    return found


def in_short(summary: Summary) -> list[str]:
    """The model, the engine and the hardware."""
    run = summary["run"]
    engine = run["engine"] if run else None
    facts: list[str | None] = []
    if engine:
        model = engine["model"]
        facts += [model["name"], model["quantization"] or model["dtype"], f"engine {engine['name']}"]
    names = [gpu["name"] for gpu in run["gpus"]] if run else []
    traced = {
        gpu["uuid"] or (at, gpu["id"]): gpu for at, trace in enumerate(summary["traces"]) for gpu in trace["gpus"]
    }
    names = names or [gpu["name"] for gpu in traced.values() if gpu["used"]]
    if not engine or engine["device"] not in ("cpu", "remote"):
        facts += [f"{count} × {name}" if count > 1 else name for name, count in Counter(filter(None, names)).items()]
    return list(filter(None, facts))
