"""The payoff of a measured load's speculation, or why it is unknown."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from harness.analysis.base.errors import HarnessError
from harness.analysis.diagnosis.advice.effect import MeasuredBaselines, check_limits
from harness.analysis.predict.payoff import RUN_BOTH, requests_to_weigh, unknown_payoff, weigh
from harness.analysis.predict.planned import traffic_with_its_hits
from harness.analysis.schema.payoff import Payoff

_NEEDS_STEPS = f"A prediction needs this load's steps, which `harness load -- vllm serve ...` records. {RUN_BOTH}"


def guarded(find: Callable[[str], Payoff], load_name: str) -> Payoff:
    """It never raises."""
    try:
        with np.errstate(all="ignore"):
            return find(load_name)
    except HarnessError as error:
        return unknown_payoff(f"{error.cause} {RUN_BOTH}")
    except Exception as error:  # the measured analysis is worth more than any prediction
        return unknown_payoff(f"The simulation failed with {error!r}. {RUN_BOTH}")


def measured_payoff(baselines: MeasuredBaselines, load_name: str) -> Payoff:
    [load] = [load for load in baselines.serving.loads if load.row["name"] == load_name]
    if not (load.steps and load.row["completed"]):
        return unknown_payoff(_NEEDS_STEPS)
    server, timed = baselines.server, load.requests
    check_limits(load, server)
    count = requests_to_weigh(timed.latencies, timed.duration_s, load.row["output_tokens"] / load.row["completed"])
    start = replace(load, requests=timed.part(slice(count))) if count < len(timed) else load
    model = server.model.for_load(timed.entry["start_ns"])
    return weigh(model, model.settings, traffic_with_its_hits(start), start.requests.latencies)
