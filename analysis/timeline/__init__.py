"""Lays steps, kernels and sensor readings on one time axis.

Read `passes` first, which gives them all, as the Perfetto export needs. `thinning` cuts them to what a page can draw.
`loads` gives a load run's requests and steps, and `requests` the little of them that a page can hold.
"""
