"""Gets the summary and a label of each thing to compare."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.secrets import mask_settings
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import Progress
from harness.analysis.pipeline import summarize
from harness.analysis.runfolder.files import MANIFEST
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.manifest import without_secrets
from harness.analysis.schema.summary import SCHEMA, Summary
from harness.analysis.trace.read.source import is_torch_trace

# What a comparison reads. A summary that an earlier release saved lacks the keys that came later.
_READ = {"label", "phases", "cells", "traces", "run", "warnings"}


@contextmanager
def damage_named(sources: list[Path]) -> Iterator[None]:
    """A saved summary may have been edited, which shows only when the edited part is read."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        if not (saved := [str(path) for path in map(_saved_path, sources) if path]):
            raise
        cause = f"{' or '.join(saved)} is damaged ({type(error).__name__}: {error})."
        raise HarnessError(cause, "Save it again with `harness analyze --format json`.") from error


def _saved_path(source: Path) -> Path | None:
    """A saved summary serves as a baseline that is small enough to keep with the code."""
    if source.is_dir() and not RunFolder(source).exists() and (source / "summary.json").is_file():
        return source / "summary.json"
    if source.suffix != ".json" or source.name == MANIFEST or ".trace.json" in source.name:
        return None
    return None if is_torch_trace(source) else source


def load(source: Path, options: Options, progress: Progress | None) -> Summary:
    if not (path := _saved_path(source)):
        return summarize([source], options, progress)
    remedy = "Give a run folder, a trace, or what `harness analyze --format json` printed."
    try:
        summary = json.loads(path.read_bytes())
    except OSError as error:
        raise HarnessError(f"Cannot read {path}: {error.strerror}.", remedy) from error
    except (ValueError, RecursionError) as error:
        raise HarnessError(f"{path} is not valid JSON: {error}.", remedy) from error
    if not isinstance(summary, dict) or summary.get("schema") != SCHEMA or _READ - summary.keys():
        raise HarnessError(f"{path} is not a summary of schema {SCHEMA}.", remedy)
    with damage_named([path]):  # an earlier release may have saved secrets
        summary["run"] = summary["run"] and without_secrets(summary["run"])
        summary["warnings"] = mask_settings(summary["warnings"])
    return cast(Summary, summary)


def unique_labels(labels: list[str], paths: list[Path]) -> list[str]:
    """Runs with one label are told apart by their names, else by their paths, else by their positions."""
    for others in ([path.name for path in paths], [str(path) for path in paths], labels):
        tried = [other if labels.count(label) > 1 else label for label, other in zip(labels, others, strict=True)]
        if len(set(tried)) == len(tried):
            return tried
    return [f"{label} ({number})" for number, label in enumerate(labels, 1)]
