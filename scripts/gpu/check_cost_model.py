"""Checks a load run's cost model: fitted without each load in turn, it must predict that load's joules within 5%.

    python scripts/gpu/check_cost_model.py RUN [OTHER_RUN...]

RUN needs two loads or more. Its model must also predict the loads of each OTHER_RUN, which may have other mixes of
lengths on the same server and GPU.
"""

import sys

import harness
from harness.analysis.schema.serving import HELD_OUT_TOLERANCE


def main(run: str, *others: str) -> int:
    summary = harness.analyze(run).summary
    if not (model := summary["cost_model"]):
        sys.exit(f"{run} has no cost model: it needs a power log and a few seconds of load.")
    print(", ".join(f"{name} {fit['value']:.4g}" for name, fit in model.items() if isinstance(fit, dict)))
    rows = [(f"{load['name']}, held out", load["held_out_j"], load["energy_j"]) for load in summary["loads"]]
    for other in others:
        for load in harness.analyze(other).summary["loads"]:
            steps = load["steps"]
            predicted_j = steps and (
                model["idle_w"]["value"] * (load["duration_s"] or 0)
                + model["j_per_step"]["value"] * steps["steps"]
                + model["j_per_prefill_token"]["value"] * steps["prefill_tokens"]
                + model["j_per_decode_token"]["value"] * steps["decode_tokens"]
                + model["j_per_context_token"]["value"]
                * (steps["context_tokens"] - model["context_tokens"] * steps["decode_tokens"])
            )
            rows.append((f"{load['name']} of {other}", predicted_j, load["energy_j"]))
    errors = [predicted_j / metered_j - 1 if predicted_j and metered_j else None for _, predicted_j, metered_j in rows]
    for (name, predicted_j, metered_j), error in zip(rows, errors, strict=True):
        found = "unknown" if error is None else f"{predicted_j:,.0f} J against {metered_j:,.0f} J metered, {error:+.1%}"
        print(f"{name}: {found}")
    return int(not all(error is not None and abs(error) <= HELD_OUT_TOLERANCE for error in errors))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
