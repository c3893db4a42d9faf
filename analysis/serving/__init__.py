"""Analyzes the loads of a live server: latency, the SLO, the cause of each request's time, and its joules.

`run` shows the order. From the client alone: `requests` (a load's columns), `slo`, `percentiles` and `client`. With the
server's steps: `steps` (the join), `causes` (each request's time), `slowest` and `holdups` (the engine's limits).
Then `work` and `joules`, `scatter` (how another run would differ) and `notices`.
"""
