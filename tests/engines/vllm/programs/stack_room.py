"""Prints the room left in the chunk of Python's stack: for a script's call, and for calls through harness."""

import bisect
import json
import resource
from types import FunctionType, SimpleNamespace

from harness.engines.vllm.inside import hook
from harness.engines.vllm.stack import call_as_script

CALLS = 20


def crosses(slots):
    """A frame that does not fit touches a new page at every call."""
    function = FunctionType((lambda: None).__code__.replace(co_stacksize=slots), {})
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(CALLS):
        function()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before >= CALLS


def room(_=None):
    return bisect.bisect(range(8192), False, lo=1, key=crosses)


def below(depth, function, *arguments):
    return below(depth - 1, function, *arguments) if depth else function(*arguments)


def through_harness():
    worker = SimpleNamespace(execute_model=room, sample_tokens=print)
    cached = SimpleNamespace(req_ids=[], num_computed_tokens=[])
    empty = SimpleNamespace(num_scheduled_tokens={}, scheduled_cached_reqs=cached, scheduled_new_reqs=[])
    plain = worker.execute_model(empty)
    hook.attach(worker)
    return {
        "plain": plain,
        "hooked": worker.execute_model(empty),
        "as_script": [below(depth, call_as_script, room, {}) for depth in (0, 1, 7, 150)],
    }


if __name__ == "__main__":
    found = through_harness()
    found["script"] = room()
    print("result:", json.dumps(found))
