"""What a watch is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from harness.analysis.base.errors import UsageError
from harness.analysis.runfolder.load import RecordedLoadSettings
from harness.analysis.schema.serving import Slo
from harness.analysis.traffic.settings import check_range
from harness.load.address import ServerAddress
from harness.load.settings import LoadSettings

_LONGEST_S = 366 * 86_400


@dataclass(frozen=True)
class WatchSettings:
    """The options of `harness watch`. Wrong ones raise UsageError."""

    url: str | None = None
    command: tuple[str, ...] | None = None  # starts the server
    steps: Path | None = None  # the folder of its step log
    duration_s: float | None = None  # None: until it is stopped
    slo: Slo | None = None
    model: str | None = None  # the one to watch, of several on the page
    gpu_hour_price: float | None = None
    kwh_price: float | None = None
    shows_live: bool = True  # on stderr

    def __post_init__(self) -> None:
        if not (self.url or self.command):
            raise UsageError("There is no server to watch.", "Write `harness watch http://localhost:8000`.")
        check_range("--duration", [self.duration_s], 0.1, _LONGEST_S)
        self.recorded()  # which checks the rest

    @property
    def address(self) -> ServerAddress:
        """People also paste the address of the page itself."""
        return ServerAddress.parse((self.url or "").strip().rstrip("/").removesuffix("/metrics"))

    def recorded(self) -> RecordedLoadSettings:
        """As those of a load that sends nothing."""
        as_load = LoadSettings(
            url=self.url,
            command=self.command,
            model=self.model,
            slo=self.slo,
            gpu_hour_price=self.gpu_hour_price,
            kwh_price=self.kwh_price,
        )
        return {**as_load.recorded(), "duration_s": self.duration_s, "warmup": 0}
