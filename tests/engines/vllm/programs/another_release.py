"""Our plugin in a vLLM whose names and signatures have changed. It prints what each call of vLLM's own gave."""

import json
from types import SimpleNamespace

import vllm
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.request import Request
from vllm.v1.worker.worker_base import WorkerWrapperBase

from harness.engines.vllm.plugin import register

vllm.__version__ = "0.99.0"
WorkerWrapperBase.initialize_from_config = lambda wrapper, *, configs: "initialized"
WorkerWrapperBase.execute_model = lambda wrapper, *, plan: wrapper.worker.execute_model(plan=plan)
Request.from_engine_core_request = staticmethod(lambda *, message: "a request")
NewRequestData.from_request = staticmethod(lambda *, of: "its data")
register()

results = [Request.from_engine_core_request(message=None), NewRequestData.from_request(of=None)]
for methods in ({}, {"sample_tokens": None}):
    wrapper = object.__new__(WorkerWrapperBase)
    wrapper.worker = SimpleNamespace(execute_model=lambda *, plan: f"ran {plan}", **methods)
    results += [
        wrapper.initialize_from_config(configs=[]),
        wrapper.execute_model(plan=1),
        wrapper.execute_model(plan=2),
    ]
print("result:", json.dumps(results))
