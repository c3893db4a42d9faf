"""The rows that a writer has ready, and their text."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.analysis.base.files import append_whole
from harness.analysis.runfolder.files import StepLogFiles
from harness.analysis.runfolder.steplog import ChangeRow, RequestRow, StepRow


class NewRows(NamedTuple):
    """Steps and requests are numbered from the server's start. The changes may be ahead of the steps."""

    requests: list[RequestRow]
    changes: list[ChangeRow]
    steps: list[StepRow]
    unfinished: list[int]  # the requests that might still be scheduled, just before these rows were taken


class LogText(NamedTuple):
    steps: str
    requests: str
    changes: str

    def append_to(self, folder: Path, names: StepLogFiles) -> None:
        """Steps go last, so that a kill leaves none without its requests."""
        for name, text in ((names.requests, self.requests), (names.batches, self.changes), (names.steps, self.steps)):
            if text:
                append_whole(folder / name, text)


def as_text(*files: Sequence[tuple[object, ...]]) -> LogText:
    """From the rows of steps, of requests and of changes."""
    return LogText(*map(_lines, files))


def _lines(rows: Sequence[tuple[object, ...]]) -> str:
    if not rows:
        return ""
    line = ",".join(["%s"] * len(rows[0])) + "\n"
    return "".join([line % row for row in rows])


HEADERS = as_text([StepRow._fields], [RequestRow._fields], [ChangeRow._fields])
