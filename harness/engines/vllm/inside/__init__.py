"""What runs in vLLM's worker processes, between its steps, and so adds to their latency.

Read `hook` (one range for each step), then `schedule` (which of a step's tokens are prefill). They are all that a
traced script or server uses. Our engine adds `steplog` (the steps' times) and `extension` (the methods that it calls
in the workers).
"""
