"""Judges the runs of `harness tune`, and starts none.

Read `goals` (what can be aimed at), `measure` (a run's figures), `choice` (the winner and the front), `confirmation`
(its gain in fresh runs), then `headlines`.
"""
