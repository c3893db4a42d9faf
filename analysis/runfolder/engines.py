"""The table of engines: what each one needs and what it can do. A new engine is a row here and a package."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from harness.analysis.runfolder import sglang_limits, vllm_limits
from harness.analysis.runfolder.limits import EngineLimits, Options, no_limits


@dataclass(frozen=True)
class EngineKind:
    package: str  # follows `harness.engines.EnginePackage`
    libraries: tuple[str, ...] = ()  # what must be importable
    extra: str | None = None  # the pip extra that brings them
    outside_server: bool = False  # the model lives in a server, which is not the worker's child and may be shared
    capture_window: bool = True  # it can start and stop nsys's capture
    partial_generation: bool = True  # it can run a few steps of a generation alone, from its start, middle or end
    prevents_early_stop: bool = True  # it can go on past the end-of-text token
    own_model_loop: bool = False  # we drive the model ourselves: `use_cache`, `inspect`, module ranges, quantizing
    nsys_flags: Mapping[str, str] = field(default_factory=dict)
    read_limits: Callable[[Options], EngineLimits] = no_limits  # from the options that a run recorded


ENGINES = {
    "hf": EngineKind("harness.engines.hf", ("torch", "transformers"), "hf", own_model_loop=True),
    "vllm": EngineKind("harness.engines.vllm", ("vllm",), "vllm", read_limits=vllm_limits.read_limits),
    "sglang": EngineKind("harness.engines.sglang", ("sglang",), "sglang", read_limits=sglang_limits.read_limits),
    "ollama": EngineKind(
        "harness.engines.ollama",
        outside_server=True,
        capture_window=False,
        partial_generation=False,
        prevents_early_stop=False,
        nsys_flags={"--cuda-flush-interval": "500"},  # it kills its runner, losing unsaved events
    ),
}
