"""Sets each run against the baseline."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from harness.analysis.base.errors import Notice, UsageError
from harness.analysis.cells.caveats import in_short, marks
from harness.analysis.cells.limits import throttling
from harness.analysis.compare import setup
from harness.analysis.compare.figures import DEFAULT, chosen
from harness.analysis.compare.gate import decide
from harness.analysis.compare.headlines import headlines
from harness.analysis.compare.loads import load_changes, load_mismatches, lost_loads, stray_failures
from harness.analysis.compare.sources import damage_named, load, unique_labels
from harness.analysis.compare.timed import timed_changes, trace_energy_changes
from harness.analysis.compare.traced import lost_phases, phase_changes
from harness.analysis.compare.verdicts import all_changes, judge, unjudged
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import Progress
from harness.analysis.runfolder.manifest import run_kind
from harness.analysis.schema.comparison import Comparison, Metric, Pair, Run
from harness.analysis.schema.summary import Summary

_SCHEMA = 1
_NOTABLE_PCT = 5.0  # with no gate, a figure is undecided if it measured worse by more than this, within its noise
_BESIDE_THE_POINT = ("random_weights", "traced_energy_unresolved")  # a caveat already; a figure that is not compared


def compare(
    *sources: str | PathLike[str],
    fail_over_pct: float | None = None,
    drift_pct: float | None = None,
    labels: Sequence[str] = (),
    options: Options | None = None,
    progress: Progress | None = None,
    figures: str | Sequence[str] = (),
    strict: bool = False,
) -> Comparison:
    """Set each later source against the first. A source is a run folder, a trace or a saved summary.json.

    `drift_pct` is how far two runs of one set-up may differ by chance, beyond what their repeats show. `figures` and
    `strict` are --gate and --strict.
    """
    _check(len(sources), labels, fail_over_pct=fail_over_pct, drift_pct=drift_pct)
    if fail_over_pct is None and (figures or strict):
        raise UsageError("--gate and --strict need a limit.", "Add --fail-over PERCENT, or fail_over_pct in Python.")
    chosen(figures)  # a wrong name is refused before any run is read
    limit = (_NOTABLE_PCT if fail_over_pct is None else fail_over_pct) / 100
    paths = [Path(source) for source in sources]
    summaries = [load(path, options or Options(), progress) for path in paths]
    with damage_named(paths):
        names = unique_labels(list(labels) or [summary["label"] for summary in summaries], paths)
        _check_kinds(names, summaries)
        asked = chosen(figures, loads=run_kind(summaries[0]["run"]) == "load")
        drift = None if drift_pct is None else drift_pct / 100
        others = list(zip(names[1:], summaries[1:], strict=True))
        pairs = [_pair(summaries[0], other, name, drift, asked, limit) for name, other in others]
        warnings = [notice for name, other in others for notice in setup.mismatches(summaries[0], other, name)]
        warnings += [notice for name, other in others for notice in load_mismatches(summaries[0], other, name)]
        return Comparison(
            schema=_SCHEMA,
            runs=list(map(_run, names, paths, summaries)),
            pairs=pairs,
            gate=None if fail_over_pct is None else decide(pairs, fail_over_pct, _metrics(asked), strict=strict),
            warnings=warnings + _own_warnings(names, summaries),
        )


def _check(sources: int, labels: Sequence[str], **percents: float | None) -> None:
    if sources < 2:
        raise UsageError("A comparison needs at least two runs or traces.", "Give the baseline first.")
    if labels and len(labels) != sources:
        raise UsageError(f"There are {sources} runs, but labels for {len(labels)}.", "Give one label per run, or none.")
    for name, value in percents.items():
        if value is not None and not 0 <= value < math.inf:
            raise UsageError(f"{name} cannot be {value}.", "Give a percentage of 0 or more, as in 5.")


def _check_kinds(names: list[str], summaries: list[Summary]) -> None:
    served = [name for name, summary in zip(names, summaries, strict=True) if run_kind(summary["run"]) == "load"]
    batched = [name for name, summary in zip(names, summaries, strict=True) if summary["cells"]]
    if served and batched:
        raise UsageError(
            f"{served[0]} loaded a server and {batched[0]} ran fixed batches, so no figure means the same.",
            "Compare two runs of `harness load`, or two of `harness profile`.",
        )


def _run(label: str, path: Path, summary: Summary) -> Run:
    caveats = [mark.sentence for mark in marks(summary)]
    if throttled := throttling(summary["cells"] or summary["phases"]):
        caveats.append(f"Throttling: in some cells the GPU was {throttled}.")
    return Run(label=label, source=str(path), facts=in_short(summary), caveats=caveats)


def _metrics(asked: Mapping[str, Sequence[Metric]]) -> list[Metric]:
    return list(dict.fromkeys(metric for metrics in asked.values() for metric in metrics))


def _pair(
    a: Summary, b: Summary, label: str, drift: float | None, asked: Mapping[str, Sequence[Metric]], limit: float
) -> Pair:
    named = _metrics({name: metrics for name, metrics in asked.items() if name != DEFAULT})
    pair = Pair(
        label=label,
        headlines=[],
        setup=setup.differences(a, b),
        changes=timed_changes(a, b, drift, _metrics(asked))
        + (
            load_changes(a, b, drift, _metrics(asked), named)
            if run_kind(a["run"]) == "load"
            else trace_energy_changes(a, b)
        ),
        phases=phase_changes(a, b, drift),
        lost_cells=setup.lost_cells(a, b) + lost_loads(a, b),
        unjudged=[],
    )
    judge(all_changes(pair), _metrics(asked), limit)
    pair["unjudged"] = unjudged(all_changes(pair) + lost_phases(a, pair["phases"]), asked) + stray_failures(a, b)
    pair["headlines"] = headlines(pair)
    return pair


def _own_warnings(names: list[str], summaries: list[Summary]) -> list[Notice]:
    """Every warning that a run has by itself. Runs share one only if it is the same, word for word."""
    runs: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, summary in zip(names, summaries, strict=True):
        for notice in summary["warnings"]:
            if notice["code"] not in _BESIDE_THE_POINT:
                runs[notice["code"], notice["message"]].append(name)
    return [Notice(code=code, message=f"{' and '.join(own)}: {message}") for (code, message), own in runs.items()]
