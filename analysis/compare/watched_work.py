"""Whether two watched servers had traffic so alike that a change can be laid to the server."""

from harness.analysis.base.stats import ratio
from harness.analysis.compare import notes
from harness.analysis.compare.lengths import differs
from harness.analysis.schema.serving import Load

_ALIKE = 0.15


def other_watched_work(a: Load, b: Load) -> str | None:
    """A client's latencies also hold the network, so a load is never judged against a watch."""
    if "client" in (a["basis"], b["basis"]):
        return notes.OTHER_TRAFFIC
    for one, other in zip(_traffic(a), _traffic(b), strict=True):
        if (one == 0) != (other == 0) or differs(one, other, _ALIKE):
            return notes.OTHER_TRAFFIC
    return None if a["duration_s"] and b["duration_s"] else notes.OTHER_TRAFFIC


def _traffic(load: Load) -> tuple[float | None, ...]:
    lengths = (ratio(tokens, load["completed"]) for tokens in (load["prompt_tokens"], load["output_tokens"]))
    return load["requests_per_s"], load["tokens_per_s"], load["input_tokens_per_s"], *lengths
