"""What the parent and a sending process tell each other: an Order, its Start, then Reports, and perhaps a Stop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from harness.analysis.runfolder.load import ClientHealth, LoadRequest, LoadStage
from harness.analysis.traffic.arrivals import Traffic
from harness.load.prompts import Writer

Stop = Literal["drain", "cancel"]  # send no more; or also end those under way


@dataclass(frozen=True)
class Order:
    """One stage of one load, or a process's part of it."""

    load: int
    stage: LoadStage
    traffic: Traffic
    writer: Writer
    url: str
    headers: dict[str, str] = field(repr=False)
    timeout_s: float
    salt: str  # new for each order: it begins the requests' ids, and makes their prompts fresh
    first_requests: Sequence[int] = ()  # of the whole order, as `Traffic.first_requests` gives them

    def __post_init__(self) -> None:
        if not self.first_requests:
            object.__setattr__(self, "first_requests", self.traffic.first_requests())

    @property
    def has_conversations(self) -> bool:
        return self.first_requests[-1] >= len(self.first_requests)


@dataclass(frozen=True)
class Start:
    monotonic_ns: int  # all processes of a machine share this clock
    unix_ns: int


@dataclass
class Report:
    """The requests that have ended since the last one. An order's last report has `health`."""

    requests: list[LoadRequest] = field(default_factory=list)
    chunks: bytearray = field(default_factory=bytearray)
    health: ClientHealth | None = None
