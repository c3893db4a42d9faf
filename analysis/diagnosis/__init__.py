"""What limits each phase, the evidence for it, and what to try next.

`findings` shows the order. `context` is what holds for the whole run, and `observed` is one phase's mean step.
`verdict` judges that step, `step_advice` finds the settings that could shorten it, and `advice` words the next step.
`waiting` says what the host is doing meanwhile, `operators` what each operator could gain, and `study_headlines`
what a study found.
`run_advice` ranks the settings of a whole run, `sweeps` picks batch sizes, and `headlines` says what comes first.
For a load run, `load_advice` and `load_headlines` do the same from its loads. `settings` names a setting for both.
"""

from harness.analysis.diagnosis.findings import diagnose
from harness.analysis.schema.options import DiagnosisOptions

__all__ = ["DiagnosisOptions", "diagnose"]
