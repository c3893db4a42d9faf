"""What limits each phase, the evidence for it, and what to try next."""

from typing import TYPE_CHECKING

from harness.analysis.diagnosis.options import DiagnosisOptions

if TYPE_CHECKING:  # summary.py imports this package's rows
    from harness.analysis.summary import Summary

__all__ = ["DiagnosisOptions", "diagnose"]


def diagnose(summary: "Summary", options: DiagnosisOptions) -> None:
    """Fill in `bound` and `diagnosis` of the phases and the cells' phases, and `findings`. Adds to `warnings`."""
    from harness.analysis.diagnosis.findings import fill_findings

    fill_findings(summary, options)
