"""The tokens that a speculating generation's steps produced, where a worker saw only the positions they were given.

The answers' lengths give the total exactly. It is spread over the steps by their drafts.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from harness.analysis.runfolder.records import Generation, Step


def with_produced_tokens(generation: Generation, *, overlaps: bool) -> Generation:
    """Unchanged if it drafted nothing, or if this was done before.

    A scheduler that `overlaps` its steps also took the drafts of the step before for accepted, in a step's lengths.
    """
    steps, outputs = generation.steps, [request.output_tokens for request in generation.requests]
    if not outputs or None in outputs or any(step.inferred or step.decode_positions is not None for step in steps):
        return generation
    drafted = _drafted(steps)
    if not any(drafted):
        return generation
    from_prompts = len(outputs) + (generation.repeat.preemptions or 0)
    tokens = max(sum(filter(None, outputs)) - from_prompts, 0)
    decoding = [step.decode_tokens - drafts for step, drafts in zip(steps, drafted, strict=True)]
    sure = _shares(min(tokens, sum(decoding)), decoding)
    accepted = _shares(min(tokens - sum(sure), sum(drafted)), drafted)

    settled, rejected_before = [], 0
    for step, drafts, own, held in zip(steps, drafted, sure, accepted, strict=True):
        rejected = drafts - held
        context_tokens = max(step.context_tokens - rejected - (rejected_before if overlaps else 0), 0)
        given = replace(step, decode_positions=step.decode_tokens, drafted_tokens=drafts)
        settled.append(replace(given, decode_tokens=own + held, context_tokens=context_tokens))
        rejected_before = rejected
    return replace(generation, steps=tuple(settled))


def _drafted(steps: Sequence[Step]) -> list[int]:
    """A stored run may lack them. They then show as decode tokens beyond the requests, and mixed steps draft alike."""
    if any(step.drafted_tokens for step in steps):
        return [step.drafted_tokens for step in steps]
    beyond = [max(step.decode_tokens - step.requests, 0) if step.phase == "decode" else 0 for step in steps]
    share = sum(beyond) / max(sum(step.decode_tokens for step in steps if step.phase == "decode"), 1)
    return [
        round(share * step.decode_tokens) if step.phase == "mixed" else drafts
        for step, drafts in zip(steps, beyond, strict=True)
    ]


def _shares(whole: int, weights: Sequence[int]) -> list[int]:
    """Whole numbers that add up to it."""
    total = max(sum(weights), 1)
    ends = [whole * until // total for until in accumulate(weights, initial=0)]
    return [end - start for start, end in pairwise(ends)]
