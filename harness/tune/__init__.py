"""Runs many settings and confirms the best: `harness tune` as a library call.

Read `run`, then `search`, which picks the next run. `space` has the grid, and `subjects` turns a setting into a load
or a profile, with `commands` for a server's command. `trial` runs one in a process of its own (`worker`), here or on a
`cluster`, and `retries` again if the fault may pass. `outcome` reads how it went and `shortfall` why it did not finish,
and `journal` keeps that for --resume. `options` has the search's bounds, `timetable` shares out its time, and `preview`
has what --dry-run prints.

`ranking` tells the search which of a server's settings could win. It sorts them by their `flags`, as far as
`vllm_limits` allows, and fits a model to each `family`. Who won is for `analysis.tuning` to say.
"""
