"""What a load run is asked to do."""

from dataclasses import dataclass
from typing import Any, Self, cast

from harness.analysis.base.errors import UsageError
from harness.analysis.base.secrets import mask_command
from harness.analysis.runfolder.load import Endpoint, RecordedLoadSettings
from harness.analysis.schema.serving import Slo
from harness.analysis.traffic.lengths import LONGEST_S
from harness.analysis.traffic.recorded import as_recorded, from_recorded
from harness.analysis.traffic.settings import TrafficSettings, check_range
from harness.load.address import without_login

_MOST_PROCESSES = 256


@dataclass(frozen=True)
class LoadSettings(TrafficSettings):
    """The options of `harness load`. Wrong ones raise UsageError. With `command`, the server is started for the run."""

    url: str | None = None
    command: tuple[str, ...] | None = None
    endpoint: Endpoint | None = None  # None: what the URL or the prompts call for, else completions
    model: str | None = None
    prompt_fields: tuple[str, ...] = ()  # of the prompt file's entries; none: as their names show
    timeout_s: float = 300.0
    slo: Slo | None = None
    gpu_hour_price: float | None = None
    kwh_price: float | None = None
    nsys: bool = False
    counters: bool = False
    window_s: float = 2.0
    processes: int | None = None  # that send; None: as many as it takes
    start_timeout_s: float = 1800.0
    # What the files held, which `inputs` fills in.
    prompt_digest: str | None = None
    replay_digest: str | None = None
    outputs_from_file: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("--timeout", [self.timeout_s], 1e-3, LONGEST_S)
        check_range("--start-timeout", [self.start_timeout_s], 1e-3, LONGEST_S)
        check_range("--window", [self.window_s], 1e-3, 600)
        check_range("--processes", [self.processes], 1, _MOST_PROCESSES)
        check_range("--gpu-hour-price", [self.gpu_hour_price], 0, 1e12)
        check_range("--kwh-price", [self.kwh_price], 0, 1e12)
        self._check_server()
        if self.prompt_fields and not self.prompt_file:
            raise UsageError("--prompt-fields are those of a prompt file.", "Add --prompt-file FILE.")
        if self.find_capacity and not self.slo:
            raise UsageError("--find-capacity needs an SLO.", "Add --slo ttft=200,tpot=20.")
        self._check_tracing()

    def recorded(self) -> RecordedLoadSettings:
        masked = {"url": self.url and without_login(self.url), "command": self.command and mask_command(self.command)}
        return cast(RecordedLoadSettings, as_recorded(self) | masked)

    @classmethod
    def from_recorded(cls, recorded: RecordedLoadSettings) -> Self:
        command, slo = recorded["command"], recorded["slo"]
        values: dict[str, Any] = {
            **recorded,
            "command": command and tuple(command),
            "slo": slo and Slo.from_recorded(slo),
        }
        if values.pop("outputs_from_file", False):  # then they were not given
            values["output_tokens"] = ()
        return from_recorded(cls, values)

    def _check_server(self) -> None:
        if self.command is not None and not self.command:
            raise UsageError("There is no command after `--`.", "Write `harness load -- vllm serve MODEL`.")
        if not self.url and not self.command:
            raise UsageError(
                "There is no server to load.",
                "Write `harness load http://localhost:8000`, or `harness load -- vllm serve MODEL`.",
            )

    def _check_tracing(self) -> None:
        if (self.nsys or self.counters) and not self.command:
            raise UsageError(
                "Only a server that harness starts can be traced.", "Write `harness load --nsys -- vllm serve MODEL`."
            )
        if self.counters and not self.nsys:
            raise UsageError("--counters are part of a trace.", "Add --nsys.")
