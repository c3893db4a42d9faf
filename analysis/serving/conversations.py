"""A load's conversations: how many ended, how long a whole one took, and what each turn was like."""

import numpy as np

from harness.analysis.base.stats import ratio
from harness.analysis.schema.serving import Conversations, TurnRow
from harness.analysis.serving.cache.requests import PrefixUse, prompt_lengths
from harness.analysis.serving.percentiles import over_arrivals
from harness.analysis.trace.arrays import factorize, max_by, min_by, slices

_MOST_TURNS = 50  # the last row has all later ones too


def load_conversations(use: PrefixUse) -> Conversations | None:
    timed = use.timed
    numbers = timed.numbers("conversation")
    if not len(at := np.flatnonzero(np.isfinite(numbers))):
        return None
    names, conversation = factorize(numbers[at].astype(np.int64))
    count, sent = len(names), np.bincount(conversation)
    planned = np.maximum(max_by(conversation, np.nan_to_num(timed.numbers("turns")[at]), count), sent)
    is_whole = np.bincount(conversation, timed.completed[at]) == planned

    first = min_by(conversation, at, count)
    whole = np.flatnonzero(is_whole)[np.argsort(first[is_whole])]
    duration_s = timed.seconds("end")[max_by(conversation, at, count)] - timed.seconds("planned")[first]
    answering_ms = np.bincount(conversation, timed.latencies.e2e_ms[at]).astype(float)
    return Conversations(
        started=count,
        completed=len(whole),
        not_sent=int((planned - sent).sum()),
        duration_ms=over_arrivals(1e3 * duration_s[whole]),
        answering_ms=over_arrivals(answering_ms[whole]),
        turns=_turns(use),
    )


def _turns(use: PrefixUse) -> list[TurnRow]:
    timed = use.timed
    turn = np.nan_to_num(timed.numbers("turn")).astype(np.int64)
    row = np.minimum(turn, _MOST_TURNS)
    order = np.flatnonzero(turn)[np.argsort(row[turn > 0], kind="stable")]
    prompts, hits, reusable = prompt_lengths(timed), use.hits, use.sharing.reusable_tokens
    if hits is not None:
        reusable = np.maximum(reusable, hits)
    rows = []
    for number, places in slices(row[order]).items():
        sent = order[places]
        done = sent[timed.completed[sent]]
        prompt_tokens = int(prompts[done].sum())
        rows.append(
            TurnRow(
                turn=number,
                last_turn=int(turn[sent].max()),
                sent=len(sent),
                completed=len(done),
                prompt_tokens=ratio(prompt_tokens, len(done)),
                ttft_ms=over_arrivals(timed.latencies.ttft_ms[done]),
                cached_share=None if hits is None else ratio(int(hits[done].sum()), prompt_tokens),
                reusable_share=ratio(int(reusable[done].sum()), prompt_tokens),
            )
        )
    return rows
