from harness.analysis.report.formats.page import build
from harness.analysis.report.sections import Chapter as Section

__all__ = ["Section", "build"]
