"""How a run's engine speculated: as it said itself, or else as its command line or profile asked."""

from collections.abc import Mapping
from typing import Any

from harness.analysis.runfolder.manifest import Manifest, SpeculationInfo
from harness.analysis.runfolder.vllm_command import ServerCommand, count_of, dotted

METHODS_WITHOUT_MODEL = ("ngram", "ngram_gpu", "suffix")
_METHODS_AS_MODELS = ("ngram", "[ngram]")


def speculation_of(run: Manifest | None) -> SpeculationInfo | None:
    """None if it did not, or if nothing says so, as for a server that was only given by its URL."""
    if not run:
        return None
    engine = run["engine"]
    if engine and "speculation" in engine:
        return engine["speculation"]
    return _as_asked(_engine_settings(run))


def _engine_settings(run: Manifest) -> Mapping[str, Any]:
    if "load" in run:
        return ServerCommand(run["load"]["settings"]["command"] or (), run["load"]["config_words"]).settings
    if not run["settings"]:
        return ServerCommand(run["command_line"]).settings
    if run["settings"].get("engine") != "vllm":
        return {}
    return dotted(run["settings"].get("vllm", {}).get("args", {}))


def _as_asked(settings: Mapping[str, Any]) -> SpeculationInfo | None:
    def asked(key: str, own_flag: str) -> Any:
        return settings.get(f"speculative_config.{key}") or settings.get(own_flag)

    method, model = asked("method", "spec_method"), asked("model", "spec_model")
    draft_tokens = count_of(asked("num_speculative_tokens", "spec_tokens"))
    if not (method or model or draft_tokens):
        return None
    if model in _METHODS_AS_MODELS:
        method, model = method or "ngram", None
    return SpeculationInfo(
        method=str(method) if method else None,
        draft_tokens=draft_tokens,
        draft_name=str(model) if model else None,
        draft=None,
        shared_tensors=[],
    )
