"""Numbers as any locale writes them: which mark is the decimal one, and what a cell is worth by it.

1,234 is a thousand to some and about one to others. What to do about such a cell is for each reader to decide.
"""

import math
import re
from collections.abc import Iterable

WrittenNumber = re.Match[str]  # its groups are `digits`, with their sign and marks, `exponent` and `unit`

_CELL = re.compile(r"(?P<digits>[-+]?[0-9.,]{1,40})(?P<exponent>[eE][-+]?[0-9]{1,3})?(?P<unit>[^\W\d_]*)")
_NOISE = str.maketrans({"−": "-"} | dict.fromkeys(" \t\u00a0\u2007\u2009\u200b\u202f'’\"="))
_AMBIGUOUS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(r"[-+]?[0-9]{1,3}(,[0-9]{2,3})*,[0-9]{3}|[-+]?[0-9]{1,3}(\.[0-9]{3})+")
_SCIENTIFIC = re.compile(r"(?<![\d.,])\d(?:[.,](\d{1,20}))?[eE]\+?(\d{1,2})\b")
_OTHER_MARK = {".": ",", ",": "."}


def written_number(cell: str) -> WrittenNumber | None:
    return _CELL.fullmatch(cell.translate(_NOISE))


def is_ambiguous(digits: str) -> bool:
    """Whether its one mark may as well be that of thousands as the decimal one."""
    return bool(_AMBIGUOUS.fullmatch(digits))


def own_mark(digits: str) -> str | None:
    """The decimal mark that this number shows, whatever the other cells look like."""
    marks = [character for character in digits if character in ".,"]
    if not marks or is_ambiguous(digits):
        return None
    last = marks[-1]
    if marks.count(last) == 1:
        return last
    return _OTHER_MARK[last] if _GROUPED.fullmatch(digits) else None


def evident_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark, if the cells that can be read only one way agree on it."""
    numbers = filter(None, map(written_number, set(cells)))
    marks = {own_mark(number["digits"]) for number in numbers} - {None}
    return marks.pop() if len(marks) == 1 else None


def value_of(number: WrittenNumber, mark: str) -> float:
    """Without its unit, or NaN if its marks make no sense. `mark` counts only where the number shows none itself."""
    digits, exponent, _ = number.groups()
    whole, _, decimals = digits.partition(own_mark(digits) or mark)
    if "." in whole or "," in whole:
        if not _GROUPED.fullmatch(whole):
            return math.nan
        whole = re.sub("[.,]", "", whole)
    try:
        return float(f"{whole}.{decimals}{exponent or ''}")
    except ValueError:
        return math.nan


def rounding_step(cells: Iterable[str]) -> float:
    """The step of numbers that a spreadsheet has shortened, as in 1.79819E+09; 0 if it has not."""
    text = "\n".join(cells)
    found = _SCIENTIFIC.findall(text)
    if len(found) * 2 <= text.count("\n"):
        return 0.0
    return min(10.0 ** (int(exponent) - len(decimals)) for decimals, exponent in found)
