"""What limits each phase, the evidence for it, and what to try next.

`run` has the order. Each stage reads only those before it:

    context      what holds for the whole run
    observed     one phase's mean step
    operators    each operator's time beside its floor
    phases       a diagnosis of each phase: its `verdict`, the `explanation` of that, and the `next_step`
    gains        what is left to gain from each operator, given the verdict
    findings     the run's `advice/`, its `sweeps` and its `headlines/`

`waiting` says what the host is doing while the GPU waits.
"""

from harness.analysis.schema.options import DiagnosisOptions

__all__ = ["DiagnosisOptions"]
