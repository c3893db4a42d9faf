"""What changed between runs or traces, with a confidence interval for each change.

`pairs` shows the order. `sources` gets each summary, and `setup` finds what differs in how they ran. `figures` is the
table of what is compared, and `samples` reads each with its noise. `timed` and `traced` pair them, each as a `change`,
and `verdicts` says which stand out from the noise. `operators` explains a change in kernel time.
`gate` decides --fail-over, and `headlines` says what comes first.
For load runs, `load_samples` and `loads` take the place of `samples` and `timed`.
"""

from harness.analysis.compare.pairs import compare

__all__ = ["compare"]
