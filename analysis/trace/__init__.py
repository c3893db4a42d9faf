"""Gives every kernel of an nsys trace to a scenario and a phase. docs/traces.md states the rules.

Read `results` (what comes out), `dialects`, `plain_names` and `classes` (what the names of ranges and kernels mean),
then `read` and `attribution`. `arrays` has the grouping that they share. `counters` shares GPU metrics among kernels,
and `scrub` clears an export of secrets.
"""

from harness.analysis.trace.attribution.run import attribute, iter_kernels, why_no_kernels
from harness.analysis.trace.dialects import parse_phase_option

__all__ = ["attribute", "iter_kernels", "parse_phase_option", "why_no_kernels"]
