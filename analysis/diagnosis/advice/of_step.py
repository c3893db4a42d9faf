"""Which settings could shorten a phase's mean step, and by how much at most.

A bound takes away all the time that the setting can touch, and adds none. No rule advises what is already on.
"""

from collections.abc import Iterator

from harness.analysis.diagnosis.advice import hf
from harness.analysis.diagnosis.advice.merge.own_form import in_own_form
from harness.analysis.diagnosis.advice.setting import WORTH_TRYING
from harness.analysis.diagnosis.advice.step_facts import StepFacts
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.estimate import StepEstimate
from harness.analysis.diagnosis.observed import HOST_IDLE, ObservedStep
from harness.analysis.schema.diagnosis import Advice


def advise_step(step: ObservedStep, context: RunContext, estimate: StepEstimate) -> list[Advice]:
    """The gains are shares of this phase's step time."""
    if context.off_gpu or not step.step_ns:
        return []
    facts = StepFacts(step, context, estimate.work, estimate.rates, estimate.slow_kernel)
    found = [advice for rule in _RULES for advice in rule(facts)]
    worth_it = [advice for advice in found if advice["max_gain"] is None or advice["max_gain"] >= WORTH_TRYING]
    return [in_own_form(advice, context) for advice in worth_it]


def best_first(advice: list[Advice]) -> list[Advice]:
    """What keeps the outputs comes first, then what matters end to end, then what keeps the engine and the batch."""

    def rank(each: Advice) -> tuple[bool, bool, bool, float]:
        gain = each["max_end_to_end_gain"]
        is_slight = gain is not None and gain < WORTH_TRYING
        return each["alters_outputs"], is_slight, each["code"] in ("engine", "batch"), -(gain or 0)

    return sorted(advice, key=rank)


def _graphs(facts: StepFacts) -> Iterator[Advice]:
    levers, with_prompt = facts.levers, not facts.is_decode
    if (lift := levers.graphs_on(with_prompt=with_prompt)) and not lift.note:
        reason = f"{levers.TITLE} runs without CUDA graphs or compiled kernels."
        yield facts.advise_for_wait(lift.setting, reason, facts.waiting_or_unfused)
    elif lift:
        in_pieces = facts.context.limits.graphs(with_prompt=with_prompt).form == "pieces"
        reason = f"Steps run {'partly outside' if in_pieces else 'outside'} CUDA graphs{lift.note}."
        yield facts.advise_for_wait(lift.setting, reason, facts.waiting_for_launches)
    elif _looks_eager(facts) and (setting := levers.graphs_on_unseen()):
        gain = facts.waiting_or_unfused if levers.COMPILES else facts.waiting_for_launches
        yield facts.advise_for_wait(setting, f"{levers.TITLE} runs without CUDA graphs.", gain)
    elif _outgrows_graphs(facts):
        yield from _graph_size(facts)


def _looks_eager(facts: StepFacts) -> bool:
    """Without its settings, an engine shows as eager by small decode steps, and not one graph in the whole trace."""
    if facts.context.engine_options or facts.context.has_graphs:
        return False
    return facts.is_decode and 0 < facts.graph_size <= (facts.largest_graph or 0)


def _outgrows_graphs(facts: StepFacts) -> bool:
    context = facts.context
    if not facts.largest_graph or context.limits.graphs(with_prompt=not facts.is_decode).form == "none":
        return False
    may_have_graphs = bool(context.engine_options) or context.has_graphs or facts.levers.GRAPHS_FOLLOW_MEMORY
    mostly_outside = (facts.step.graph_share or 0) < 0.5
    return may_have_graphs and mostly_outside and facts.graph_size > facts.largest_graph


def _graph_size(facts: StepFacts) -> Iterator[Advice]:
    """A window holds few of a load's steps, so the size is chosen for all of them."""
    context, levers, row, with_prompt = facts.context, facts.levers, facts.step.row, not facts.is_decode
    in_requests = levers.counts_requests(with_prompt=with_prompt)
    of_load = context.load_steps.get(row["scenario"]) if row and not in_requests else None
    usual_tokens = of_load["outside_graphs_tokens"] if of_load else None
    size = levers.graph_size(usual_tokens or facts.graph_size, with_prompt=with_prompt)
    if size >= facts.graph_size and (setting := levers.larger_graphs(size, with_prompt=with_prompt)):
        limit = f", whose largest holds {facts.largest_graph:,}" if context.engine_options else ""
        reason = (
            f"Steps of {facts.graph_size:,} {'requests' if in_requests else 'tokens'} run outside CUDA graphs{limit}."
        )
        yield facts.advise_for_wait(setting, reason, facts.waiting_for_launches)


def _scheduling(facts: StepFacts) -> Iterator[Advice]:
    if facts.is_decode and facts.context.limits.overlaps is False and (setting := facts.levers.overlap()):
        reason = f"{facts.levers.TITLE} schedules a step only once the one before has ended."
        yield facts.advise_for_wait(setting, reason, facts.waiting)


def _backend(facts: StepFacts) -> Iterator[Advice]:
    slow, step = facts.slow_kernel, facts.step
    if not (slow and step.step_ns) or 1 - facts.busy_share >= HOST_IDLE:
        return
    if setting := facts.levers.other_backend(slow["backend"] or ""):
        reason = f"In {step.phase} steps {slow['backend']} reaches at most {slow['high_share']:.0%} of its roofline."
        yield facts.advise(setting, reason, min(slow["step_headroom_ns"] / step.step_ns, facts.busy_share))


def _precision(facts: StepFacts) -> Iterator[Advice]:
    """Only where the GPU is the limit, and the run is known to use wide values."""
    work, rates = facts.work, facts.rates
    if not (work and rates and facts.peak_share) or facts.slow_kernel or 1 - facts.busy_share >= HOST_IDLE:
        return
    if (rates["compute_share"] or 0) > (rates["bandwidth_share"] or 0):
        if facts.context.has_fp8:
            yield from _weights(facts, "FLOPs are the limit, and this GPU multiplies twice as fast in FP8.")
    elif work.cache_bytes <= work.weight_bytes:
        share = work.weight_bytes / work.total_bytes
        yield from _weights(facts, f"The weights are {share:.0%} of the bytes that a step moves.")
    elif setting := facts.levers.narrow_cache():
        reason = f"The KV cache is {work.cache_bytes / work.total_bytes:.0%} of the bytes that a step moves."
        yield facts.advise(setting, reason, facts.at_half_the_bytes("attention"))


def _weights(facts: StepFacts, reason: str) -> Iterator[Advice]:
    if not facts.context.narrow_weights and (setting := facts.levers.narrow_weights()):
        yield facts.advise(setting, reason, facts.at_half_the_bytes("gemm", "moe"))


_RULES = (_graphs, _scheduling, _backend, _precision, hf.advise)
