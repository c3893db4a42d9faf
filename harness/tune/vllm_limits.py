"""How vLLM's slots and token budget bound each other. Another engine's flags pass these checks."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from harness.analysis.predict.changes import GivenValue, with_changes
from harness.analysis.predict.settings import MEASURE_IT, CannotSimulate, EngineSettings

_Flags = Mapping[str, GivenValue]
_SLOTS, _BUDGET, _LONGEST = "max-num-seqs", "max-num-batched-tokens", "max-model-len"


def check_together(flags: _Flags, resolved: EngineSettings) -> None:
    """Raises RefusedSettings if vLLM would refuse its own slots and budget, whatever else it is given."""
    if _SLOTS in flags and _BUDGET in flags:
        chunked = replace(resolved, enable_chunked_prefill=True)
        with_changes(chunked, {name: flags[name] for name in (_SLOTS, _BUDGET)})


def check_defaults_hold(flags: _Flags, changes: Collection[str], resolved: EngineSettings) -> None:
    """vLLM cuts its default slots down to the budget, and its default budget to what the slots can hold."""
    slots, budget = resolved.max_num_seqs, resolved.max_num_batched_tokens
    if _BUDGET in changes and _SLOTS not in flags:
        new_budget = with_changes(replace(resolved, max_num_seqs=1), {_BUDGET: flags[_BUDGET]})
        if slots == budget or slots > new_budget.max_num_batched_tokens:
            raise CannotSimulate(f"vLLM derives {_SLOTS} from this budget.", MEASURE_IT)
    is_budget_cut = _BUDGET not in flags and budget == slots * resolved.max_model_len
    if is_budget_cut and (_SLOTS in changes or _LONGEST in changes):
        raise CannotSimulate(f"vLLM derives {_BUDGET} from these settings.", MEASURE_IT)
