"""Two runs' replicas side by side. They explain a change in latency or joules, which is what the gate judges."""

from collections.abc import Sequence

from harness.analysis.compare.load_pairs import paired_loads
from harness.analysis.schema.replicas import UNEVEN, Imbalance, ReplicaLoad, ReplicaPair
from harness.analysis.schema.summary import Summary


def replica_pairs(a: Summary, b: Summary) -> list[ReplicaPair]:
    return [
        ReplicaPair(
            load=pair.name,
            a=pair.a["replicas"],
            b=pair.b["replicas"],
            imbalance_a=pair.a["imbalance"],
            imbalance_b=pair.b["imbalance"],
        )
        for pair in paired_loads(a, b)
        if pair.b and any(len(load["replicas"] or ()) > 1 for load in (pair.a, pair.b))
    ]


def replica_sentences(pairs: Sequence[ReplicaPair]) -> list[str]:
    """What the server is made of, if that differs. Then the load whose imbalance changed most, if that is notable."""
    made_of = [(_made_of(pair["a"]), _made_of(pair["b"])) for pair in pairs if pair["a"] and pair["b"]]
    sentences = [f"The server went from {a} to {b}." for a, b in made_of[-1:] if a != b]
    if (most := max(pairs, key=_moved, default=None)) and _moved(most) >= UNEVEN:
        change = f"from {_excess(most['imbalance_a']):.0%} to {_excess(most['imbalance_b']):.0%}"
        sentences.append(f"At {most['load']}, the busiest replica's tokens went {change} above the replicas' mean.")
    return sentences


def _made_of(replicas: Sequence[ReplicaLoad]) -> str:
    roles = [row["role"] for row in replicas]
    if any(roles):
        return f"{roles.count('prefill')} prefill and {roles.count('decode')} decode replicas"
    return "1 replica" if len(roles) == 1 else f"{len(roles)} replicas"


def _excess(imbalance: Imbalance | None) -> float:
    return imbalance["tokens"] if imbalance else 0


def _moved(pair: ReplicaPair) -> float:
    if not (pair["imbalance_a"] and pair["imbalance_b"]):
        return 0
    return abs(_excess(pair["imbalance_b"]) - _excess(pair["imbalance_a"]))
