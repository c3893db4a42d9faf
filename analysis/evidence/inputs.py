"""Works out which files an analysis reads, without reading the large ones."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.evidence.options import Options
from harness.analysis.runfolder.files import MANIFEST, RAW_FILES, TRACE_SUFFIXES, trace_files, without_trace_suffix
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.manifest import Manifest


@dataclass(frozen=True)
class Inputs:
    label: str
    traces: tuple[Path, ...]
    power: Path | None
    options: Options
    folder: Path | None = None  # these two are None for bare traces
    manifest: Manifest | None = None

    def files(self) -> list[Path]:
        """Every file that is read, and so must never be written over. Some may not exist."""
        own = [self.folder / name for name in (MANIFEST, *RAW_FILES)] if self.folder else []
        model = Path(self.options.diagnosis.model).expanduser() if self.options.diagnosis.model else None
        named = [self.power, self.options.kernel_classes, model, model and model / "config.json"]
        return [*own, *self.traces, *filter(None, named)]

    def portable(self, path: str) -> str:
        """A file inside the run folder goes by its name there, so that the result still holds after a move."""
        if self.folder and Path(path).resolve().is_relative_to(self.folder.resolve()):
            return Path(path).resolve().relative_to(self.folder.resolve()).as_posix()
        return path


def find_inputs(sources: Sequence[Path], options: Options) -> Inputs:
    """The sources are one run folder, or the traces of one run."""
    if not sources:
        raise UsageError("There is nothing to analyze.", "Give a run folder or a trace.")
    for source in sources:
        if not os.path.exists(source):  # noqa: PTH110 - Path.exists raises on a name that is too long
            raise HarnessError(f"{source} does not exist.", "Give a run folder or a trace.")
    paths = [source.parent if source.name == MANIFEST else source for source in sources]
    if not any(path.is_dir() for path in paths):
        return _traces(paths, options)
    if len(paths) > 1:
        raise UsageError(
            "A run folder cannot be analyzed together with another source.",
            "Give one folder, or the traces of one run's ranks; `harness compare` takes several runs.",
        )
    return _run_folder(paths[0], options)


def _traces(paths: Sequence[Path], options: Options) -> Inputs:
    for number, path in enumerate(paths):
        if any(path.samefile(earlier) for earlier in paths[:number]):
            raise UsageError(f"{path} is given twice, which would count its kernels twice.", "Name each trace once.")
    label = without_trace_suffix(paths[0].name) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    return Inputs(options.label or label, tuple(paths), options.power, options)


def _run_folder(path: Path, options: Options) -> Inputs:
    from harness.analysis.runfolder.validation import checked_manifest  # a bare trace does not pay for pydantic

    folder = RunFolder(path)
    if not folder.exists():
        found = sorted(file.name for file in path.iterdir() if file.name.endswith(TRACE_SUFFIXES))
        raise HarnessError(
            f"{path} is not a run folder: it has no {MANIFEST}.",
            f"Name the trace itself, such as {path / found[0]}."
            if found
            else "Give a folder that `harness profile` wrote, or the path of a trace.",
        )
    manifest = checked_manifest(folder.read_manifest(), path / MANIFEST)
    # A run that ended before its export lists no traces, though nsys may have left its reports.
    unlisted = sorted(f"{without_trace_suffix(file.name)}.sqlite" for file in trace_files(path))
    traces = [_best_form(path / name) for name in dict.fromkeys(manifest["traces"] or unlisted)]
    label = options.label or manifest["label"] or path.resolve().name
    return Inputs(label, tuple(traces), options.power or folder.power_log(manifest), options, path, manifest)


def _best_form(export: Path) -> Path:
    forms = [export, *(export.with_name(without_trace_suffix(export.name) + suffix) for suffix in TRACE_SUFFIXES)]
    return next(filter(os.path.isfile, forms), export)
