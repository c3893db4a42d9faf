"""What runs in vLLM's worker processes, between its steps, and so adds to their latency.

Read `hook` (one range for each step), then `schedule` (which of a step's tokens are prefill). Our engine adds `steplog`
(the steps' times) and `extension` (the methods that it calls in the workers). `harness load` adds `serverlog`, which
writes down `batches` (whom each step served), `arrivals` and the times from `eventclock`.
"""
