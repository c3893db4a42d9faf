"""Gives every kernel of an nsys trace to a scenario and a phase. docs/traces.md states the rules.

The modules, in the order in which the data passes through them:

    _source, _export, _metadata    the user's file, as chunks of arrays
    _ranges, dialects, _steps      ranges, what their names mean, and which are steps
    _rules, _traces                the phase and scenario of any moment on any thread
    _launches, _work               launch calls placed by the rules; kernels and copies joined to them
    _tally                         one trace's sums, with _occupancy and _range_times
    _ranks, _breakdown, _phase_rows, _notices    all traces combined into the types in `rows`
"""

from harness.analysis.trace.attribution.run import attribute, iter_kernels
from harness.analysis.trace.dialects import parse_phase_option

__all__ = ["attribute", "iter_kernels", "parse_phase_option"]
