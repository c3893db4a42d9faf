"""How a load was shared among a server's replicas, in a sentence."""

from collections.abc import Sequence
from statistics import fmean

from harness.analysis.base import numbers
from harness.analysis.base.stats import total
from harness.analysis.base.text import listed
from harness.analysis.diagnosis.headlines.slo_answer import opening_at
from harness.analysis.schema.replicas import UNEVEN, Imbalance, ReplicaLoad
from harness.analysis.schema.serving import Load
from harness.analysis.serving.replica_figures import peers_of, tokens_of

_MOST_NAMED = 3


def replicas_headline(loads: Sequence[Load], load: Load) -> str:
    """Of the featured `load`. Empty for a lone replica."""
    rows, imbalance = load["replicas"] or [], load["imbalance"]
    if any(row["role"] for row in rows):
        uneven = _uneven("The", rows, imbalance) if imbalance and _is_uneven(load) else ""
        return " ".join(filter(None, [_by_role(load, rows), uneven, _unused(rows)]))
    if not imbalance:
        return ""
    if _is_uneven(load):
        return _uneven(f"{opening_at(load)}, the", rows, imbalance)
    line = (
        f"{opening_at(load)}, the {len(rows):,} replicas shared the work about evenly: the busiest one's tokens were "
        f"{imbalance['tokens']:.0%} above their mean."
    )
    others = [other["name"] for other in loads if _is_uneven(other)]
    return f"{line} They did not at {listed(others, _MOST_NAMED)}." if others else line


def _is_uneven(load: Load) -> bool:
    return load["imbalance"] is not None and load["imbalance"]["tokens"] >= UNEVEN


def _unused(rows: Sequence[ReplicaLoad]) -> str:
    """Such a replica has no role, so no imbalance shows it."""
    unused = [row["replica"] for row in rows if not row["requests"]]
    return f"Replica{'s' * (len(unused) > 1)} {listed(unused, _MOST_NAMED)} got no request." if unused else ""


def _uneven(opening: str, rows: Sequence[ReplicaLoad], imbalance: Imbalance) -> str:
    [busiest] = [row for row in rows if row["replica"] == imbalance["busiest"]]
    peers = peers_of(busiest, rows)
    idlest, kind = min(peers, key=tokens_of), f"{busiest['role']} replicas" if busiest["role"] else "replicas"
    requests = busiest["requests"] / (sum(row["requests"] for row in peers) or 1)
    tokens = tokens_of(busiest) / sum(map(tokens_of, peers))
    line = (
        f"{opening} {len(peers):,} {kind} were used unevenly: replica {busiest['replica']} got {requests:.0%} of the "
        f"requests and {tokens:.0%} of the tokens. It was busy {busiest['busy_share']:.0%} of the time, and replica "
        f"{idlest['replica']} {idlest['busy_share']:.0%}."
    )
    if busiest["median_ttft_ms"] is None or idlest["median_ttft_ms"] is None:
        return line
    ours, theirs = (numbers.milliseconds(row["median_ttft_ms"]).text for row in (busiest, idlest))
    return f"{line} Their median TTFTs were {ours} and {theirs}."


def _by_role(load: Load, rows: Sequence[ReplicaLoad]) -> str:
    prefill, decode = ([row for row in rows if row["role"] == role] for role in ("prefill", "decode"))
    if not (prefill and decode):
        return ""
    prefill_busy, decode_busy = (fmean(row["busy_share"] for row in own) for own in (prefill, decode))
    line = (
        f"{opening_at(load)}, the {_servers(prefill)} busy {prefill_busy:.0%} of the time, and the {_servers(decode)} "
        f"busy {decode_busy:.0%}."
    )
    prefill_j, all_j = (total(row["energy_j"] for row in own) for own in (prefill, rows))
    if prefill_j and all_j:
        about = "about " if any(row["energy_basis"] == "estimated" for row in rows) else ""
        line += f" Prefill took {about}{prefill_j / all_j:.0%} of the joules."
    if (split := load["e2e_split"]) and split["kv_transfer_ms"]:
        line += f" A request waited a mean of {numbers.milliseconds(split['kv_transfer_ms']).text} for its KV cache."
    return line


def _servers(rows: Sequence[ReplicaLoad]) -> str:
    role = rows[0]["role"]
    return f"{role} server was" if len(rows) == 1 else f"{len(rows):,} {role} servers were"
