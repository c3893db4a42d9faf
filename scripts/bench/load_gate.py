"""How often `harness compare --fail-over 5` trips on a simulated queue, for equal servers and for one 30% slower."""

import importlib
import itertools
import sys
import tempfile
from pathlib import Path

SEEDS = 20
CAPACITY_PER_S = 40


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[2]))
    queue = importlib.import_module("tests.analysis.compare.test_loads")
    gate, kept, served = queue.gate, queue.kept, queue.served
    for rate in (5, 20, 32, 38, 42, 60):
        with tempfile.TemporaryDirectory() as scratch:
            runs = [kept(served(Path(scratch, str(seed)), seed, [rate])) for seed in range(SEEDS)]
            slower = [kept(served(Path(scratch, f"slow{seed}"), SEEDS + seed, [rate], 1.3)) for seed in range(5)]
            shares = []
            for pairs in (itertools.permutations(runs, 2), itertools.product(runs, slower)):
                tripped = [gate(a, b)["status"] == "tripped" for a, b in pairs]
                shares.append(f"{sum(tripped)} of {len(tripped)}")
        print(f"At {rate / CAPACITY_PER_S:.0%} of capacity: equal {shares[0]}, 30% slower {shares[1]}", flush=True)


if __name__ == "__main__":
    main()
