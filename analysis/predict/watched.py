"""A watched server's traffic, as a prediction takes it: a replay of the requests that it had at its busiest."""

import math
from dataclasses import replace

import numpy as np

from harness.analysis.predict.plan import TrafficPlan
from harness.analysis.predict.planned import planned_traffic
from harness.analysis.serving.results import LoadAnalysis
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.replay import Replay
from harness.analysis.traffic.settings import TrafficSettings
from harness.analysis.traffic.source import replayed

MOST_REQUESTS = 3_000  # enough for a queue to show, and for a share of 99%


def at_its_busiest(load: LoadAnalysis) -> LoadAnalysis:
    """With only so many requests in a row, where they asked for most tokens a second."""
    timed = load.requests
    if len(timed) <= MOST_REQUESTS:
        return load
    tokens = timed.numbers("prompt_tokens") - timed.numbers("cached_tokens"), timed.numbers("output_tokens")
    # Which of the two kinds binds is not known yet, so each counts by its share of its own total.
    work = np.cumsum(sum(own / max(own.sum(), 1) for own in tokens))
    planned_s, count = timed.seconds("planned"), MOST_REQUESTS
    pace = (work[count:] - work[:-count]) / np.maximum(planned_s[count:] - planned_s[:-count], 1e-9)
    first = int(np.argmax(pace))
    return replace(load, requests=timed.part(slice(first, first + count)))


def watched_plan(load: LoadAnalysis, settings: TrafficSettings, *, lasting: bool) -> TrafficPlan:
    """`settings` are those of a replay of it. For a search it is `lasting`: a short one is sent again and again."""
    sent = planned_traffic(load)
    shapes = [sent.shape(place).scaled(settings.scale_prompts, settings.scale_outputs) for place in sent.numbers]
    arrivals_s = np.asarray(sent.times_s) - sent.times_s[0]
    period_s = min(arrivals_s[-1] * len(shapes) / max(len(shapes) - 1, 1), load.requests.duration_s)
    period_s = period_s or load.requests.duration_s
    # Those that were under way at the watch's start stand in for those that were at its end.
    arrivals_s %= period_s
    order = np.argsort(arrivals_s, kind="stable")
    turns = math.ceil(MOST_REQUESTS / len(shapes)) if lasting else 1
    times_s = (period_s * np.arange(turns)[:, None] + arrivals_s[order]).ravel() / settings.speed
    count = min(
        int(np.searchsorted(times_s, settings.duration_s or math.inf, "right")), settings.requests or len(times_s)
    )
    again = [shapes[at] for at in order] * turns
    traffic = Traffic(range(count), again[:count], times_s[:count].tolist(), duration_s=float(times_s[count - 1]))
    return TrafficPlan.of(settings, replayed(Replay(traffic, None, ""), settings))
