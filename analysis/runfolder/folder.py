"""Reads and writes a run folder. Capture writes through this module, so the format has one owner."""

import contextlib
import csv
import io
import json
import typing
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import TypeVar

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.files import append_whole, write_atomically
from harness.analysis.base.text import guard_cell
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.columns import columns_of, find_columns
from harness.analysis.runfolder.files import (
    IO_LOG_SUFFIX,
    MANIFEST,
    POWER_LOG_SUFFIX,
    REPEATS,
    REQUESTS,
    STEPS,
    remove_run,
)
from harness.analysis.runfolder.files import WORKLOAD_LOG as WORKLOAD_LOG
from harness.analysis.runfolder.manifest import LOAD_FORMAT_VERSION, Manifest, add_later_settings, without_secrets
from harness.analysis.runfolder.records import Generation, Key, Repeat, Request, Step
from harness.analysis.runfolder.rows import Rows

# The record in each file, and the column that numbers its rows within a generation.
_FILES: dict[type, tuple[str, str | None]] = {
    Step: (STEPS, "step"),
    Request: (REQUESTS, "request"),
    Repeat: (REPEATS, None),
}
_LONGEST_TEXT = 2**31 - 1  # the csv module's default limit is shorter than a long prompt

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def exists(self) -> bool:
        return (self.path / MANIFEST).is_file()

    def power_log(self, manifest: Manifest) -> Path:
        return self.path / f"{manifest['name']}{POWER_LOG_SUFFIX}"

    def io_log(self, manifest: Manifest) -> Path:
        return self.path / f"{manifest['name']}{IO_LOG_SUFFIX}"

    def read_manifest(self) -> Manifest:
        return read_manifest(self.path / MANIFEST)

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.path / MANIFEST, json.dumps(without_secrets(manifest), indent=2, default=str) + "\n")

    def clear(self, next_name: str) -> None:
        """Make way for a run of this name: remove the earlier run and its analysis, and leave the user's own files."""
        names = {next_name}
        with contextlib.suppress(HarnessError):
            names.add(str(self.read_manifest()["name"]))
        remove_run(self.path, names)

    def append(self, generations: Mapping[Key, Generation]) -> None:
        """Add a cell's measurements. They count once the manifest says that the cell has ended.

        Files that another release may have written need a `rewrite` first.
        """
        for kind, (name, _) in _FILES.items():
            path = self.path / name
            append_whole(path, _as_csv(kind, generations, header=not path.exists() or not path.stat().st_size))

    def rewrite(self, generations: Mapping[Key, Generation]) -> None:
        """Keep only these measurements, in this release's columns. That drops the rows of a cell that was cut off."""
        for kind, (name, _) in _FILES.items():
            write_atomically(self.path / name, _as_csv(kind, generations, header=True))

    def read(self, manifest: Manifest) -> dict[Key, Generation]:
        """The measurements of every finished cell, and a failed cell's finished repeats, in the order they ran."""
        return self.read_rows(manifest).generations()

    def read_rows(self, manifest: Manifest) -> Rows:
        done = {
            (CellId.of(cell), run_pass)
            for cell in manifest["cells"]
            for run_pass, status in (("timed", cell["timed"]), ("traced", cell["traced"]))
            if status in ("done", "failed")
        }
        if not done:
            return Rows({}, {}, {}, set())
        holed: set[Key] = set()
        return Rows(self._read(Repeat, done), self._read(Request, done), self._read(Step, done, holed), holed)

    def _read(
        self, kind: type[_Record], done: set[tuple[CellId, str]], holed: set[Key] | None = None
    ) -> dict[Key, list[_Record]]:
        """Adds to `holed` each generation whose rows are numbered higher than there are rows."""
        counter, last = _FILES[kind][1], dict[Key, int]()
        path = self.path / _FILES[kind][0]
        found: dict[Key, list[_Record]] = defaultdict(list)
        csv.field_size_limit(_LONGEST_TEXT)
        try:
            with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
                rows = csv.reader(file)
                header = next(rows, [])
                parse_key, parse = _parser(Key, header), _parser(kind, header)
                at = header.index(counter) if counter and counter in header else None
                for row in rows:
                    if len(row) < len(header):  # a blank line, or the last one of a run that was killed
                        continue
                    key = parse_key(row)
                    if (key.cell, key.run_pass) in done:
                        found[key].append(parse(row))
                        if at is not None:
                            last[key] = max(last.get(key, 0), int(row[at]))
        except (OSError, ValueError, csv.Error) as error:
            raise HarnessError(
                f"Cannot read the measurements in {path}: {error}.", "Restore the file from a copy of the run folder."
            ) from error
        if holed is not None:
            holed.update(key for key, number in last.items() if number >= len(found[key]))
        return dict(found)


def read_manifest(path: Path) -> Manifest:
    remedy = "Give a folder that `harness profile` wrote, or the path of a trace."
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise HarnessError(f"Cannot read {path}: {error.strerror}.", remedy) from error
    except (ValueError, RecursionError) as error:
        raise HarnessError(f"{path} is not valid JSON: {error}.", "Restore it from a copy of the folder.") from error
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if not isinstance(version, int):
        raise HarnessError(f"{path} is not a run's manifest: it has no format_version.", remedy)
    if version > LOAD_FORMAT_VERSION:
        raise HarnessError(
            f"{path} has format version {version}, and this release reads up to {LOAD_FORMAT_VERSION}.",
            "Upgrade harness.",
        )
    if missing := sorted(Manifest.__required_keys__ - manifest.keys()):
        raise HarnessError(f"{path} lacks {', '.join(missing)}.", "Restore it from a copy of the folder.")
    add_later_settings(manifest)
    return typing.cast(Manifest, manifest)


def _as_csv(kind: type, generations: Mapping[Key, Generation], *, header: bool) -> str:
    counter = _FILES[kind][1]
    text = io.StringIO()
    writer = csv.writer(text)
    if header:
        writer.writerow([*_names(Key), *([counter] if counter else []), *_names(kind)])
    names = _names(kind)
    for key, generation in generations.items():
        prefix = astuple(key)
        for number, record in enumerate(_records(kind, generation)):
            values = [*prefix, *([number] if counter else []), *(getattr(record, name) for name in names)]
            writer.writerow(map(_cell, values))
    return text.getvalue()


def _records(kind: type, generation: Generation) -> Sequence[object]:
    if kind is Step:
        return generation.steps
    if kind is Request:
        return generation.requests
    return [generation.repeat]


def _names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def _cell(value: object) -> object:
    if isinstance(value, str):
        return guard_cell(value) or "'"  # a lone apostrophe keeps empty text apart from unknown
    return int(value) if isinstance(value, bool) else value


def _parser(kind: type[_Record], header: list[str]) -> Callable[[list[str]], _Record]:
    places = find_columns(columns_of(kind), header)
    cells = [(column.name, at, column.cell_parser()) for column, at in places.items()]
    return lambda row: kind(**{name: parse(row[at]) for name, at, parse in cells})
