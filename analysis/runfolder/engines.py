"""The table of engines: what each one needs and what it can do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineKind:
    module: str  # has `load(profile: Profile, traced: bool) -> Engine`, and imports its libraries only then
    libraries: tuple[str, ...]  # what must be importable
    extra: str | None  # the pip extra that brings them
    windows: bool  # it can start and stop a capture, and run part of a generation


ENGINES = {
    "hf": EngineKind("harness.engines.hf", ("torch", "transformers"), "hf", windows=True),
    "vllm": EngineKind("harness.engines.vllm", ("vllm",), "vllm", windows=True),
    "ollama": EngineKind("harness.engines.ollama", (), None, windows=False),
}
