"""Fits joules to phases that are shorter than the sensor's readings. A reader may skip this package.

`measure()` is the door: steps' times and the GPUs' readings go in, and joules with 95% intervals come out.
To change it, read docs/energy.md, then `readings`, `sensors`, `schedule`, `fit`, `estimate` and `measure`.
"""
