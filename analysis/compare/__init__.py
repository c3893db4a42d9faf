"""What changed between runs or traces, with a confidence interval for each change.

`pairs` shows the order. `sources` gets each summary, and `setup` finds what differs in how they ran. `timed` and
`traced` give the figures, each as a `change` with its interval. `gate` decides --fail-over, and `headlines`
says what comes first.
"""

from harness.analysis.compare.pairs import compare
from harness.analysis.schema.comparison import Comparison

__all__ = ["Comparison", "compare"]
