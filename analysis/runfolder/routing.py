"""Which experts the traced steps' tokens went to, as our hook writes it down. The engine imports this."""

import csv
from pathlib import Path
from typing import NamedTuple

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.columns import columns_of, find_columns
from harness.analysis.runfolder.files import ROUTING


class RoutingRow(NamedTuple):
    """One step. The last four are sums over its layers."""

    began_ns: int  # on the host
    tokens: int  # drafted ones included
    layers: int  # whose routing was seen
    touched: int  # experts that ran. The rows that pad a step to its CUDA graph's size may be routed too
    chosen: int  # experts that got any of the step's own tokens
    choices: int  # pairs of such a token and an expert
    busiest: int  # the most tokens that one expert got


def read_routing(folder: Path) -> list[RoutingRow]:
    """In order of time. A run has none unless it traced an expert model in vLLM."""
    path = folder / ROUTING
    try:
        whole_lines = path.read_text(encoding="utf-8-sig").split("\n")[:-1]  # a kill may have cut the last
        if not whole_lines:
            return []
        header, *rows = csv.reader(whole_lines)
        places = find_columns(columns_of(RoutingRow), header)
        steps = [RoutingRow(**{column.name: int(row[at]) for column, at in places.items()}) for row in rows if row]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, IndexError, csv.Error) as error:
        raise HarnessError(f"Cannot read {path}: {error}.", "Restore it from a copy of the run folder.") from error
    return sorted(step for step in steps if 0 <= min(step) <= max(step) < 2**63)
