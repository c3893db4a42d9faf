"""Turns a run's measurements into one result per cell: latency, memory, joules, and kernel time per generation.

Read `runs` (a cell's measurements) and `build` (its result), then `notices` (its warnings) and `caveats` (the run's).
`passes` has their steps, `scaling` carries kernel time from the traced to the timed ones, and `idle` the idle causes.
`limits` has throttling, `phases` joins a trace's rows with their joules, and
`views` is how later layers read the results.
`produced` gives a speculating run's rows their tokens. `prompt_digests` lets a comparison tell two prompt files apart.
"""
