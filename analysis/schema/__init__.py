"""The type of every result, and no computation. The keys of its TypedDicts are those of the JSON output.

Read `summary` first; `trace`, `energy`, `diagnosis`, `serving` and `studies` are its parts. Then `comparison`
for two or more runs, `timeline` for the page's time axis, and `options` for what the user gives.
"""
