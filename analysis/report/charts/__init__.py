"""What the charts show, apart from how they are drawn.

Read `model` first: it is what a chart is. `phases` has the charts of the phases, and `sweeps` those across cells.
"""
