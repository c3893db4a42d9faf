"""What a prediction needs that its run did not show, in words."""

import shlex
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.predict.beyond import KIND_WORDS
from harness.analysis.predict.changes import DRAFT_TOKENS, RefusedSettings, by_name
from harness.analysis.predict.coverage import UnseenKind
from harness.analysis.predict.model import ServerModel
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.runfolder.draft_flags import with_draft_tokens
from harness.analysis.runfolder.engines import read_command
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.schema.prediction import ResolvedValue
from harness.analysis.steptime.shapes import GRAPH_KINDS

_UNSTRETCHED = ("default", "llama3", "longrope", "su")  # for these, vLLM takes max_position_embeddings as it is
_ANY_SERVER = ("vllm", "serve", "MODEL", "--port", "{port}")


class UnseenSteps(HarnessError):
    """The question needs a kind of step that the run never showed."""

    def __init__(
        self, kinds: Sequence[UnseenKind], model: ServerModel, asked: EngineSettings, changes: Mapping[str, object]
    ) -> None:
        shows_them_as_it_is = all(_can_show(model.settings, kind, asked) for kind in kinds)
        line = shlex.join(changed_command(model.run, {} if shows_them_as_it_is else changes)).replace(
            "'{port}'", "{port}"
        )
        self.needs = " and ".join(KIND_WORDS[kind] for kind in kinds)
        super().__init__(
            f"There is no prediction: this needs {self.needs}, which the run never showed.",
            f"Predict from a run that does: `harness load --calibrate -- {line}`.",
        )


def changed_command(run: Manifest, changes: Mapping[str, object]) -> list[str]:
    """That of the run's server, with these settings."""
    assert run["engine"]
    words = run["load"]["settings"]["command"] or _ANY_SERVER
    command = read_command(words, run["load"]["config_words"], run["engine"]["name"])
    if DRAFT_TOKENS in changes:
        command = with_draft_tokens(command, int(str(changes[DRAFT_TOKENS])))
    flags = {name.replace("-", "_"): value for name, value in changes.items() if name != DRAFT_TOKENS}
    return list(command.changed(flags).words)


def _can_show(present: EngineSettings, kind: UnseenKind, asked: EngineSettings) -> bool:
    """Whether any traffic would."""
    if kind == "gpu_bound_prompt":
        return present.max_num_batched_tokens >= asked.max_num_batched_tokens
    of_prompts = present.graph_kinds([2, present.max_num_batched_tokens], with_prompt=True)
    each = 1 + present.num_speculative_tokens
    of_decodes = present.graph_kinds([each, each * present.max_num_seqs], with_prompt=False)
    return GRAPH_KINDS.index(kind) in np.append(of_prompts, of_decodes)


def check_not_overridden(names: Collection[str], of_run: EngineSettings) -> None:
    """A figure for a setting that vLLM ignores would pass for that setting's."""
    has_cache_bytes = of_run.kv_cache_memory_bytes or "kv-cache-memory-bytes" in names
    if "gpu-memory-utilization" in names and has_cache_bytes:
        raise UsageError(
            "gpu-memory-utilization does not size the cache of a server that has kv-cache-memory-bytes.",
            "Give only kv-cache-memory-bytes.",
        )
    if "max-cudagraph-capture-size" in names and of_run.enforce_eager and "enforce-eager" not in names:
        raise UsageError("A server with enforce-eager has no graphs to size.", "Add --set enforce-eager=false.")


def check_model_length(model: ServerModel, asked: EngineSettings) -> None:
    """Only where the model's limit is plain: scaled positions raise it, and the run may have been allowed past it."""
    assert model.run["engine"]
    config = model.run["engine"]["model"]["config"] or {}
    config = config.get("text_config") or config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    positions = config.get("max_position_embeddings")
    is_plain = rope.get("rope_type", rope.get("type", "default")) in _UNSTRETCHED and "model_max_length" not in config
    if positions and is_plain and model.settings.max_model_len <= positions < asked.max_model_len:
        raise RefusedSettings(
            f"{asked.title} refuses a {asked.length_flag} above the model's {positions:,} positions.", "Lower it."
        )


def differing(settings: EngineSettings, others: EngineSettings) -> dict[str, ResolvedValue]:
    before, after = ({**by_name(each), DRAFT_TOKENS: each.num_speculative_tokens} for each in (others, settings))
    return {name: value for name, value in after.items() if value != before[name]}
