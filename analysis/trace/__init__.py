"""Gives every kernel of an nsys trace to a scenario and a phase. docs/traces.md states the rules.

Read `results` (what comes out), `dialects`, `plain_names` and `classes` (what the names of ranges and kernels mean),
then `read` and `attribution`. `classes` applies the table `classes.toml`, which `kernel_rules` reads, and answers with
`kernel_traits`. `arrays` has the grouping that all share. `counters` shares GPU metrics among kernels, and `scrub`
clears an export of secrets.
"""
