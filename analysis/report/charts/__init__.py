"""What the charts show, apart from how they are drawn.

Read `model` first: it is what a chart is. `phases` has the charts of the phases, `sweeps` those across cells,
`operators` those of a step, and `loads` those of a server. `timeline` has time on its axis, and `tags` places the
texts beside points. `periods` follows a watched server over time.
"""
