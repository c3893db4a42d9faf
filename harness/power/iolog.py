"""`NAME_io_log.csv`: what went in, what came out, and the joules that it took."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.analysis.base.files import append_whole
from harness.analysis.base.text import guard_cell

_COLUMNS = ("input_text", "output_text", "total_output_tokens", "total_energy_j", "energy_per_token_j")


@dataclass(frozen=True)
class IoRow:
    """None is unknown, and an empty cell in the file."""

    input_text: str | None
    output_text: str | None
    total_output_tokens: int | None
    total_energy_j: float | None


def append_io_rows(path: Path, rows: Sequence[IoRow]) -> None:
    if not rows:
        return
    text = io.StringIO()
    writer = csv.writer(text)
    if not path.exists() or not path.stat().st_size:
        writer.writerow(_COLUMNS)
    elif not _ends_a_line(path):  # an editor may have saved it so
        text.write("\r\n")
    for row in rows:
        tokens, energy_j = row.total_output_tokens, row.total_energy_j
        per_token_j = energy_j / tokens if energy_j is not None and tokens else None
        texts = [guard_cell(cell or "") for cell in (row.input_text, row.output_text)]
        writer.writerow([*texts, tokens, energy_j, per_token_j])
    append_whole(path, text.getvalue())


def _ends_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, io.SEEK_END)
        return file.read() == b"\n"
