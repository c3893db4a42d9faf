"""Gets the summary and a label of each thing to compare."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.secrets import mask_settings
from harness.analysis.compare.older import fill_later_keys, restate_capacity, restate_positions
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import Progress
from harness.analysis.pipeline import summarize
from harness.analysis.runfolder.files import MANIFEST
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.manifest import without_secrets
from harness.analysis.schema.summary import SCHEMA, Summary
from harness.analysis.trace.read.source import is_torch_trace

_COMPARED_KEYS = {"label", "phases", "cells", "traces", "run", "warnings"}


@contextmanager
def damage_named(sources: list[Path]) -> Iterator[None]:
    """A saved summary may have been edited, which shows only when the edited part is read."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError) as error:
        saved = [str(path) for path in map(_saved_path, sources) if path]
        if not saved:
            raise
        cause = f"{' or '.join(saved)} is damaged ({type(error).__name__}: {error})."
        raise HarnessError(cause, "Save it again with `harness analyze --format json`.") from error


def _saved_path(source: Path) -> Path | None:
    """A saved summary serves as a baseline that is small enough to keep with the code."""
    summary = source / "summary.json"
    is_analysis_folder = source.is_dir() and not RunFolder(source).exists()
    if is_analysis_folder and summary.is_file():
        return summary
    if source.suffix != ".json" or source.name == MANIFEST:
        return None
    if ".trace.json" in source.name or is_torch_trace(source):
        return None
    return source


def load(source: Path, options: Options, progress: Progress | None) -> Summary:
    path = _saved_path(source)
    if not path:
        return summarize([source], options, progress)
    summary = _read_saved(path)
    with damage_named([path]):
        fill_later_keys(summary)
        restate_positions(summary)
        restate_capacity(summary)
        # An earlier release may have saved secrets.
        if summary["run"]:
            summary["run"] = without_secrets(summary["run"])
        summary["warnings"] = mask_settings(summary["warnings"])
    return summary


def _read_saved(path: Path) -> Summary:
    remedy = "Give a run folder, a trace, or what `harness analyze --format json` printed."
    try:
        saved = json.loads(path.read_bytes())
    except OSError as error:
        raise HarnessError(f"Cannot read {path}: {error.strerror}.", remedy) from error
    except (ValueError, RecursionError) as error:
        raise HarnessError(f"{path} is not valid JSON: {error}.", remedy) from error
    if not _is_summary(saved):
        raise HarnessError(f"{path} is not a summary of schema {SCHEMA}.", remedy)
    return cast(Summary, saved)


def _is_summary(saved: object) -> bool:
    if not isinstance(saved, dict):
        return False
    return saved.get("schema") == SCHEMA and _COMPARED_KEYS.issubset(saved)


def unique_labels(labels: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Runs with one label are told apart by their names, else by their paths, else by their positions."""
    names = [path.name for path in paths]
    full_paths = [str(path) for path in paths]
    for stand_ins in (names, full_paths):
        tried = _replace_repeated(labels, stand_ins)
        if len(set(tried)) == len(tried):
            return tried
    return [f"{label} ({number})" for number, label in enumerate(labels, 1)]


def _replace_repeated(labels: Sequence[str], stand_ins: Sequence[str]) -> list[str]:
    return [stand_in if labels.count(label) > 1 else label for label, stand_in in zip(labels, stand_ins, strict=True)]
