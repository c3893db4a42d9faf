"""Opens a trace, and knows nothing of phases.

Read `source` (any form to a plain export, with `nsys` to convert a report), `export` (its tables), then `metadata`.
"""
