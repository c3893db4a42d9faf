"""The studies that a run's scenarios allow, whatever its profile is called: the KV cache, text cases, a length scan.

Read `case` (what a study is given) and `run` (the table of studies). `kv`, `text` and `scan` are one study each.
"""
