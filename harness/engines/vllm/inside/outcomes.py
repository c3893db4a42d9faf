"""Notes what each step of a speculating scheduler produced, and carries that to the worker with a later decision.

Only the scheduler knows which tokens count: it drops those of a request that had ended, and cuts an answer at its
limit. Some decision always follows, since even a request's end has to be told to the worker.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from harness.engines.vllm.inside.schedulers import on_each_scheduler
from harness.engines.vllm.layout import first_argument
from harness.steplog.faults import complain
from harness.steplog.step import StepOutcome

_ATTRIBUTE = "_harness_outcomes"  # plain tuples, since a worker on another machine may have no harness
_NOT_RECORDED = "Accepted tokens are not recorded, and will be estimated"


class Carried(NamedTuple):
    decision: int  # the number of the `SchedulerOutput` that has this
    outcomes: Sequence[StepOutcome]  # of earlier ones, each told once


def carried_by(schedule: Any) -> Carried | None:
    """None unless the scheduler speculates and is watched."""
    if not (found := getattr(schedule, _ATTRIBUTE, None)):
        return None
    return Carried(found[0], list(map(StepOutcome._make, found[1])))


def watch_outcomes() -> None:
    on_each_scheduler(_watch_one_that_speculates, _NOT_RECORDED)


def _watch_one_that_speculates(scheduler: Any) -> None:
    if scheduler.vllm_config.speculative_config:
        _OutcomeWatch(scheduler)


class _OutcomeWatch:
    """A fault of its own ends the record, and the scheduler runs on."""

    def __init__(self, scheduler: Any) -> None:
        self._schedule, self._update = scheduler.schedule, scheduler.update_from_output
        self._count = scheduler.make_spec_decoding_stats  # it is called for each draft, even with statistics off
        self._decisions = 0
        self._untold: list[tuple[Any, ...]] = []
        self._drafts: list[dict[str, Any]] = []  # the arguments of those calls, in the step at hand
        self._stopped = False
        scheduler.schedule, scheduler.update_from_output = self._scheduled, self._updated
        scheduler.make_spec_decoding_stats = self._counted

    def _scheduled(self, *args: Any, **kwargs: Any) -> Any:
        output = self._schedule(*args, **kwargs)
        if not self._stopped:
            try:
                setattr(output, _ATTRIBUTE, (self._decisions, self._untold))
            except Exception as error:
                self._stop(error)
            self._decisions, self._untold = self._decisions + 1, []
        return output

    def _counted(self, *args: Any, **kwargs: Any) -> Any:
        self._drafts.append(kwargs)
        return self._count(*args, **kwargs)

    def _updated(self, *args: Any, **kwargs: Any) -> Any:
        self._drafts = []
        by_client = self._update(*args, **kwargs)
        try:
            scheduler_output = first_argument(args, kwargs)
            if not self._stopped and scheduler_output.num_scheduled_tokens:
                self._untold.append(tuple(self._outcome(scheduler_output, by_client)))
        except Exception as error:
            self._stop(error)
        return by_client

    def _outcome(self, schedule: Any, by_client: Any) -> StepOutcome:
        outputs = [output for client in by_client.values() for output in client.outputs]
        return StepOutcome(
            decision=getattr(schedule, _ATTRIBUTE)[0],
            produced={output.request_id: len(output.new_token_ids) for output in outputs if output.new_token_ids},
            drafts=len(self._drafts),
            drafted_tokens=sum(map(_valid_tokens, self._drafts)),
            accepted_tokens=sum(draft["num_accepted_tokens"] for draft in self._drafts),
        )

    def _stop(self, error: Exception) -> None:
        self._stopped = True
        complain(f"{_NOT_RECORDED}: {error!r}.")


def _valid_tokens(draft: dict[str, Any]) -> int:
    """vLLM does not count those that a grammar ruled out. Later releases leave them out before this call."""
    invalid = draft.get("num_invalid_spec_tokens")
    return int(draft["num_draft_tokens"] - (invalid.get(draft["request_id"], 0) if invalid else 0))
