"""Whether a load's prefix cache is worth a word."""

from harness.analysis.schema.serving import Load

_NOTABLE_SHARE = 0.05  # of the prompt tokens. Less comes from a chat template, or a common first word


def shares_text(load: Load) -> bool:
    reusable_share = load["cache"]["reusable_share"] if load["cache"] else None
    return max(reusable_share or 0, load["cached_share"] or 0) >= _NOTABLE_SHARE


def is_notable(tokens: int | None, load: Load) -> bool:
    return bool(tokens and tokens >= _NOTABLE_SHARE * (load["prompt_tokens"] or 0))
