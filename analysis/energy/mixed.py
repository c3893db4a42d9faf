"""Estimates how much of a mixed step's kernel time served each phase."""

from collections.abc import Mapping
from typing import NamedTuple

from harness.analysis.base.stats import ratio
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.summary import MixedSplit


class Work(NamedTuple):
    kernel_ns: float | None
    prefill_tokens: float | None
    decode_tokens: float | None


_UNKNOWN = Work(None, None, None)


def split_mixed(work: Mapping[Phase, Work], joules: tuple[float, float] | None) -> MixedSplit | None:
    """Weigh each kind of token by its cost in the cell's pure steps, or equally where a kind has no pure steps."""
    mixed, prefill, decode = work["mixed"], work.get("prefill", _UNKNOWN), work.get("decode", _UNKNOWN)
    prefill_cost = ratio(prefill.kernel_ns, prefill.prefill_tokens)
    decode_cost = ratio(decode.kernel_ns, decode.decode_tokens)
    if not (prefill_cost and decode_cost):
        prefill_cost = decode_cost = 1.0
    prefill_ns = decode_ns = None
    if mixed.kernel_ns and mixed.prefill_tokens and mixed.decode_tokens:
        weight = mixed.prefill_tokens * prefill_cost
        prefill_ns = mixed.kernel_ns * weight / (weight + mixed.decode_tokens * decode_cost)
        decode_ns = mixed.kernel_ns - prefill_ns
    if prefill_ns is None and joules is None:
        return None
    prefill_j, decode_j = joules or (None, None)
    return MixedSplit(prefill_ns=prefill_ns, decode_ns=decode_ns, prefill_j=prefill_j, decode_j=decode_j)
