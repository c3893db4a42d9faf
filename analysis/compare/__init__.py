"""What changed between runs or traces, with a confidence interval for each change.

`pairs` shows the order. `sources` gets each summary, and `older` fills in what an earlier release did not save.
`setup` finds what differs in how two runs ran, flag by flag in their `commands`. `mismatches` warns where that weakens
the comparison, and `losses`, with `load_losses`, finds the cells and loads that went well only in the baseline.
`lengths` says when their work is of one size, and `load_work` when two loads did the same.

`figures` is the table of what is compared, and `samples` reads each with its noise, to which `drift` adds. `timed` and
`traced` pair them, each as a `change`, with one of the `notes` if it cannot be judged. For load runs, `load_samples`,
`load_pairs`, `loads` and `capacities` take the place of `samples` and `timed`. `kernels` and `operators` split a change
in kernel time into its parts. `watched` has the changes between watched servers, if `watched_work` finds them alike.
`cache` has two loads' prefix caches and conversations, and `replicas` their engines.

`significance` says which changes stand out from the noise, `unjudged` which of the gated ones it could not tell, and
`sensitivity` which are too noisy to pass. `gate` decides --fail-over. `headlines` says what comes first, with
`explanations` of the kernel time, in `wording` that the report shares.
"""

from harness.analysis.compare.pairs import compare

__all__ = ["compare"]
