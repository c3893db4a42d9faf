"""What the charts show, apart from how they are drawn.

Read `model` first: it is what a chart is. `phases` has the charts of the phases, `sweeps` those across a run's cells,
and `studies` those of each study.
"""
