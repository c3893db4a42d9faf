"""How many of a layer's experts a step touches, as it appears in the JSON output, where unknown is None."""

from typing import Literal, TypedDict


class ExpertUse(TypedDict):
    """Experts of one layer in one step, as a mean over the layers and the steps."""

    of: int
    per_token: int
    basis: Literal["routing", "counters", "time"]  # the first two measure them; the kernels' time only bounds them
    touched: float | None
    low: float
    high: float
    counted: float  # whose weights are in the bytes, the floor and the roofline
    assumes: Literal["even", "fewest"] | None  # the routing behind `counted`, where `touched` is unknown
    for_padding: float | None  # of `touched`, those that only the rows which fill a CUDA graph's size went to
    imbalance: float | None  # the busiest expert's tokens over the mean of those that got any; 1 is even
