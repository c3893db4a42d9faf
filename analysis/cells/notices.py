"""Keeps a sweep's many similar warnings readable."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from harness.analysis.base.errors import Notice
from harness.analysis.base.text import listed
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.summary import Cell

_SHOWN = 3
_UNRESOLVED = ("power_averaged", "energy_short_phase", "energy_pauses", "energy_few_repeats")
_TRACED_ENERGY = Notice(
    code="traced_energy_unresolved",
    message="The traced pass is too short to resolve some of its own joules (`phases`). Use the cells' figures.",
)


def distinct(notices: Iterable[Notice]) -> list[Notice]:
    """Each warning once. That a run was on the CPU already says why its trace has no kernels."""
    found = {(notice["code"], notice["message"]): notice for notice in notices}
    on_cpu = any(code == "cpu_run" for code, _ in found)
    return [notice for notice in found.values() if not (on_cpu and notice["code"] == "no_kernels")]


def across_cells(cells: Sequence[Cell]) -> list[Notice]:
    """One warning for all cells whose warnings differ only in their numbers. Each cell keeps its own in full."""
    alike: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for cell in cells:
        for notice in cell["warnings"]:
            kind = notice["code"], re.sub(r"\d[\d.,]*", "", notice["message"])
            alike[kind].setdefault(CellId.of(cell).label, notice["message"])
    return [Notice(code=code, message=_merged(messages)) for (code, _), messages in alike.items()]


def beside_cells(notices: Iterable[Notice]) -> list[Notice]:
    """A trace's energy warnings, in a run. More repeats would not lengthen the traced pass, so that advice goes."""
    return [
        _TRACED_ENERGY if notice["code"] in _UNRESOLVED else {**notice, "message": f"Traced pass: {notice['message']}"}
        for notice in notices
    ]


def abridged(notices: Sequence[Notice]) -> list[Notice]:
    """For the terminal: a few warnings of each code, and a count of the rest."""
    totals = Counter(notice["code"] for notice in notices)
    seen: Counter[str] = Counter()
    shown = []
    for notice in notices:
        code = notice["code"]
        seen[code] += 1
        if seen[code] < _SHOWN or totals[code] == _SHOWN:
            shown.append(notice)
        elif seen[code] == _SHOWN:
            rest = totals[code] - _SHOWN + 1
            shown.append(Notice(code=code, message=f"{rest} more of this kind ({code}); --format json lists them."))
    return shown


def _merged(messages: dict[str, str]) -> str:
    first, *others = messages
    if len(set(messages.values())) == 1:
        return f"{_listed([first, *others])}: {messages[first]}"
    return f"{first}: {messages[first]} Likewise in {_listed(others)}."


def _listed(names: Sequence[str]) -> str:
    return listed(names, _SHOWN if len(names) > _SHOWN + 1 else len(names), "more cells")
