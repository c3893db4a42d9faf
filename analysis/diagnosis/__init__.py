"""What limits each phase, the evidence for it, and what to try next."""

from harness.analysis.diagnosis.findings import diagnose
from harness.analysis.schema.options import DiagnosisOptions

__all__ = ["DiagnosisOptions", "diagnose"]
