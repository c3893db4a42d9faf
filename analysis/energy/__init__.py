"""Gives each phase its joules, from a power log and the times at which the steps ran on the GPU.

Read `align` (the log's GPUs and clock), `cells` (a cell's timed repeats) and `traces` (a trace's phase rows), then
`sharing` (mixed steps and requests), `figures` and `notices`. `estimator/` does the fitting, and may be skipped.
A server's loads use `meter` and `costmodel`; `money` applies the user's prices.
"""
