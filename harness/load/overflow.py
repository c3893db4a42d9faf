"""Whether a run's requests, with their histories, fit the server's context. It is asked before any load."""

from collections.abc import Iterable
from itertools import accumulate

from harness.analysis.base.errors import Notice, UsageError
from harness.analysis.traffic.conversations import planned_turns
from harness.config.promptentry import Prompt
from harness.load.plan import Plan
from harness.load.prompts import Writer


def context_notices(plan: Plan, writer: Writer, context_tokens: int | None) -> list[Notice]:
    """Made-up traffic that does not fit is refused. Recorded traffic is sent as it is."""
    if not context_tokens:
        return []
    if plan.prompts:
        return _of_file(plan, writer, context_tokens)
    if not (longest := plan.traffic.longest()):
        return []
    totals = [turn.prompt_tokens + turn.output_tokens for turn in planned_turns(longest, 0)]
    if not (turn := _first_too_long(totals, context_tokens)):
        return []
    allowed = f"{max(totals):,} tokens, and the server allows {context_tokens:,}"
    cause, flags = f"A prompt and its answer take up to {allowed}.", "--prompt-tokens or --output-tokens"
    if longest.later:
        cause = f"A conversation's history outgrows the context at turn {turn:,}: it takes up to {allowed}."
        flags = f"--turns to {turn - 1:,}, or {flags}" if turn > 1 else flags
    if plan.settings.replay:
        return [Notice(code="over_context", message=f"{cause} Such requests of the replay will fail.")]
    raise UsageError(cause, f"Lower {'--shared-prefix, ' if plan.settings.shared_prefix else ''}{flags}.")


def _of_file(plan: Plan, writer: Writer, context_tokens: int) -> list[Notice]:
    """Only the server can count a file's tokens, so an estimate refuses nothing."""
    settings = plan.settings
    most_turns = settings.turns.most if settings.turns else None
    output_tokens = max(lengths.most for lengths in settings.output_tokens)

    def tokens(turn: Prompt) -> int:
        return writer.tokens_in(turn.as_chat()) + (turn.output_tokens or output_tokens)

    too_long = {}
    for entry, prompt in enumerate(plan.prompts[: settings.conversations], 1):
        turns = (prompt, *prompt.later)[:most_turns]
        room_tokens = context_tokens - (settings.shared_prefix or 0)
        if prompt.later and (turn := _first_too_long(accumulate(map(tokens, turns)), room_tokens)):
            too_long[entry] = turn
    if not too_long:
        return []
    entry, turn = next(iter(too_long.items()))
    message = (
        f"The history of about {len(too_long):,} of the file's conversations outgrows the server's context of "
        f"{context_tokens:,} tokens, first in conversation {entry:,} at turn {turn:,}. Such a turn will fail, and end "
        "its conversation. Lower --turns or --output-tokens."
    )
    return [Notice(code="over_context", message=message)]


def _first_too_long(totals: Iterable[int], context_tokens: int) -> int | None:
    return next((turn for turn, tokens in enumerate(totals, 1) if tokens > context_tokens), None)
