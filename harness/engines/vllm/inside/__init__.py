"""What runs in vLLM's worker processes, between its steps, and so adds to their latency.

Read `hook` (one range for each step), then `schedule` (which of a step's tokens are prefill). Our engine adds
`generation` (the steps' times) and `extension` (the methods that it calls in the workers). `harness load` adds
`adapter`, which tells `harness.steplog` of each step, and what it tells besides: `arrivals` (when requests came),
`admission` (why some were left waiting), `outcomes` (what a speculating step produced), `drafter` (when it began to
draft) and `jit` (kernels that were compiled). The first three run in the scheduler, which `schedulers` reaches.
Under nsys, `routers` tells it what an expert model's routers choose.
"""
