"""How many experts a step touches, by the best evidence that there is, and the work that follows from that."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from harness.analysis.operators.routed import Routed
from harness.analysis.roofline.layout import Layout, Matrix
from harness.analysis.roofline.work import MeanStep, StepWork, matrix_work, operator_work, step_work
from harness.analysis.schema.experts import ExpertUse

_FEWEST_READ = 0.8  # of one token's experts. Counters that show less do not fit the model
_MOST_READ = 1.25  # of all experts. Nor do those that show more
_COUNTERS_ERROR = 0.02  # of a step's reads. Beside recorded routing they were off by up to 0.8%


@dataclass(frozen=True)
class StepExperts:
    """The experts of one mean step, on one rank."""

    matrix: Matrix  # any of theirs
    each_bytes: float  # of one expert in every layer
    if_even: StepWork
    whole_step: StepWork  # also with even routing

    @classmethod
    def find(cls, model: Layout, step: MeanStep, ranks: int = 1) -> Self | None:
        """None for a dense model."""
        matrices = [matrix for matrix in model.matrices if matrix.operator == "experts" and matrix.copies > 1]
        if not matrices:
            return None
        each_bytes = sum(matrix.shard(ranks)[0] * matrix.shard(ranks)[1] * matrix.bits / 8 for matrix in matrices)
        own, whole = operator_work(model, step, ranks)["experts"], step_work(model, step, ranks)
        return cls(matrices[0], each_bytes, own, whole)

    @property
    def of(self) -> int:
        return self.matrix.copies

    @property
    def per_token(self) -> int:
        return self.matrix.active

    @property
    def even(self) -> float:
        return self.per_token + self.if_even.fewer_bytes / self.each_bytes

    @property
    def other_bytes(self) -> float:
        """Of the step's other operators."""
        return self.whole_step.total_bytes - self.if_even.total_bytes

    def by_routing(self, routed: Routed) -> ExpertUse:
        touched = min(routed.touched, self.of)  # copies of an expert that balance the load have ids of their own
        use = self._between(touched, touched)
        return {**use, "basis": "routing", "for_padding": routed.for_padding, "imbalance": routed.imbalance}

    def by_counters(self, read_bytes: float, movable_bytes: float | None) -> ExpertUse | None:
        """What the step read, less its other weights and its cache. None if that is too little or much for the model.

        Activations are read from memory or from the GPU's cache, so they leave a range. About half are writes.
        """
        whole = self.whole_step
        others_bytes = whole.weight_bytes - self.even * self.each_bytes + whole.cache_bytes
        most = (read_bytes - others_bytes) / self.each_bytes
        least = most - whole.activation_bytes / self.each_bytes
        if most < _FEWEST_READ * self.per_token or least > _MOST_READ * self.of:
            return None
        error = _COUNTERS_ERROR * read_bytes / self.each_bytes
        ceiling = min(self.of, self._most_in_time(movable_bytes))
        counts = (least - error, (least + most) / 2, most + error)
        low, touched, high = (self._within(count, ceiling) for count in counts)
        return {**self._between(low, high), "basis": "counters", "touched": touched, "counted": touched}

    def by_time(self, movable_bytes: float | None, step_tokens: Sequence[float], *, padded: bool) -> ExpertUse:
        """`movable_bytes` is what the peak bandwidth moves in the experts' time. Even routing is taken if it fits.

        Each step goes by its own tokens, since a few large ones touch fewer experts than many of the mean size.
        """
        shares = {tokens: count / len(step_tokens) for tokens, count in Counter(step_tokens).items()}
        even = sum(share * self._if_even(tokens) for tokens, share in shares.items())
        reachable = sum(share * self._most_reached(tokens, padded) for tokens, share in shares.items())
        in_time = self._most_in_time(movable_bytes)
        use = self._between(self.per_token, self._within(reachable, in_time))
        if reachable <= self.per_token:
            return use
        if even <= in_time:
            return {**use, "touched": None, "counted": even, "assumes": "even"}
        return {**use, "touched": None, "assumes": "fewest"}

    def work(self, use: ExpertUse) -> StepWork:
        return self._with(self.if_even, use)

    def step_work(self, use: ExpertUse) -> StepWork:
        return self._with(self.whole_step, use)

    def _with(self, work: StepWork, use: ExpertUse) -> StepWork:
        return replace(
            work,
            weight_bytes=work.weight_bytes + (use["counted"] - self.even) * self.each_bytes,
            fewer_bytes=(use["counted"] - use["low"]) * self.each_bytes,
            more_bytes=(use["high"] - use["counted"]) * self.each_bytes,
        )

    def _if_even(self, tokens: float) -> float:
        even, single = (matrix_work(self.matrix, count, 1, self.matrix.bits) for count in (tokens, 1))
        return self.per_token * even.weight_bytes / single.weight_bytes

    def _most_reached(self, tokens: float, padded: bool) -> float:
        """The rows that pad a step to its graph's size are routed too. Engines have a graph for each power of two."""
        rows = max(tokens, 1)
        if padded:
            rows = 2 ** math.ceil(math.log2(rows))
        return min(self.of, self.per_token * rows)

    def _most_in_time(self, movable_bytes: float | None) -> float:
        if movable_bytes is None:
            return self.of
        return self.even + (movable_bytes - self.if_even.total_bytes) / self.each_bytes

    def _within(self, count: float, ceiling: float) -> float:
        return max(self.per_token, min(count, ceiling))

    def _between(self, low: float, high: float) -> ExpertUse:
        return ExpertUse(
            of=self.of,
            per_token=self.per_token,
            basis="time",
            touched=low,
            low=low,
            high=high,
            counted=low,
            assumes=None,
            for_padding=None,
            imbalance=None,
        )
