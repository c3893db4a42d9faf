"""The table of each engine's `levers`."""

from harness.analysis.diagnosis.advice.levers import Levers
from harness.analysis.diagnosis.advice.llamacpp import LlamaCppLevers
from harness.analysis.diagnosis.advice.sglang import SglangLevers
from harness.analysis.diagnosis.advice.vllm import VllmLevers
from harness.analysis.diagnosis.context import RunContext

_LEVERS: dict[str | None, type[Levers]] = {"vllm": VllmLevers, "sglang": SglangLevers, "llama.cpp": LlamaCppLevers}


def levers_of(context: RunContext) -> Levers:
    return _LEVERS.get(context.engine, Levers)(context)
