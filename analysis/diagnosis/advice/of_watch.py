"""The setting to try for a server that was watched through its metrics alone."""

from harness.analysis.schema.watch import BindingLimit


def limit_words(limit: BindingLimit) -> str:
    how_long = f"for {limit['time_share']:.0%} of the time"
    if limit["kind"] == "kv_cache":
        return f"The KV cache is short: it was full {how_long}."
    if limit["kind"] == "token_budget":
        return f"Prompts seem to queue for room in a step: {how_long} some waited, with slots and cache to spare."
    if limit["inferred"]:
        return f"Requests seem to queue for a slot: {how_long} some waited while {limit['slots']:,} ran, never more."
    return f"Requests queue for a slot: all {limit['slots']:,} were taken, and more waited, {how_long}."
