"""Gives each kernel of a step to one of the model's operators. docs/operators.md states the rules.

`kinds` reduces a kernel's name to a letter. `layers` reads one layer's letters, and `passes` a whole forward pass's.
`fit` holds a pass against the model and against what the trace recorded. `times` sums a row's kernels by operator,
and `floors` sets each sum beside the least that the operator's work can take.
"""
