"""Whether a load's prefix cache is worth a word."""

from harness.analysis.schema.serving import Load

NOTABLE_HITS = 0.05  # of the prompt tokens. Less comes from a chat template, or a common first word


def shares_text(load: Load) -> bool:
    reusable_share = load["cache"]["reusable_share"] if load["cache"] else None
    return max(reusable_share or 0, load["cached_share"] or 0) >= NOTABLE_HITS


def is_notable(tokens: int | None, load: Load) -> bool:
    return bool(tokens and tokens >= NOTABLE_HITS * (load["prompt_tokens"] or 0))
