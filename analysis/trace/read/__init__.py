"""Opens a trace, and knows nothing of phases.

Read `source` (any form to a plain export, with `nsys` to convert a report and `kept` to do so once), `export` (its
tables), then `metadata` and `metrics`.
A torch profiler trace becomes such an export too: `torch_json` decodes it, with `torch_mend` where it is invalid,
`torch_events` makes columns of its events, `torch_overruns` cuts kernels that were stamped too long, and
`torch_export` writes them.
"""
