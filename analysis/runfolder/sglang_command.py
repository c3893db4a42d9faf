"""A server's command, read and changed by the rules of SGLang's parser, which is plain argparse.

A long flag may be cut to any beginning that no other has. A JSON argument replaces the one before it. No flag turns a
switch off again, so that takes leaving the switch out, also from a `--config` file.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from harness.analysis.runfolder.command import (
    FLAG,
    AskedDrafts,
    CommandArgument,
    EngineCommand,
    FlagValue,
    Settings,
    flag_of,
    text_value,
    values_after,
)

_SWITCHES = (
    *("disable_cuda_graph", "disable_decode_cuda_graph", "disable_prefill_cuda_graph", "disable_piecewise_cuda_graph"),
    *("disable_overlap_schedule", "disable_radix_cache", "enable_mixed_chunk", "enable_dp_attention"),
)
_LISTS = ("cuda_graph_bs_decode", "cuda_graph_bs_prefill")
_DRAFT_NAMES = (
    *("speculative_algorithm", "speculative_draft_model_path", "speculative_num_steps", "speculative_eagle_topk"),
    "speculative_num_draft_tokens",
)
_KNOWN_NAMES = (
    *_SWITCHES,
    *_LISTS,
    *_DRAFT_NAMES,
    *("cuda_graph_config", "cuda_graph_backend_decode", "cuda_graph_backend_prefill"),
    *("cuda_graph_max_bs_decode", "cuda_graph_max_bs_prefill"),
    *("max_running_requests", "max_running_requests_cap", "chunked_prefill_size", "max_prefill_tokens"),
    *("mem_fraction_static", "max_total_tokens", "kv_cache_dtype", "quantization", "tokenizer_worker_num"),
    *("model_path", "api_key", "tp_size", "pp_size", "dp_size", "context_length", "schedule_conservativeness"),
)
# The first four were the only names before 0.5.14, and are gone from 0.5.20 on.
OLDER_NAMES = {
    "cuda_graph_max_bs_decode": "cuda_graph_max_bs",
    "cuda_graph_bs_decode": "cuda_graph_bs",
    "cuda_graph_max_bs_prefill": "piecewise_cuda_graph_max_tokens",
    "cuda_graph_bs_prefill": "piecewise_cuda_graph_tokens",
}
_SPELLINGS = {
    **{name: name for name in _KNOWN_NAMES},
    **{older: name for name, older in OLDER_NAMES.items()},
    "speculative_draft_model": "speculative_draft_model_path",
    "tensor_parallel_size": "tp_size",
    "pipeline_parallel_size": "pp_size",
    "data_parallel_size": "dp_size",
}
_COUNT = re.compile(r"(\d{1,18}(?:\.\d+)?)([kMGT]|[KMGT]i)")
_MULTIPLES = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


@dataclass(frozen=True)
class SglangArgument(CommandArgument):
    @property
    def name(self) -> str:
        return name_of(self.flag)

    @property
    def value(self) -> Any:
        if not self.texts:
            return True
        if self.name in _LISTS:
            return [text_value(text) for text in self.texts]
        if self.name in _KNOWN_NAMES and (count := _COUNT.fullmatch(self.texts[0])):
            return round(float(count[1]) * _MULTIPLES[count[2]])
        return text_value(self.texts[0])


@dataclass(frozen=True)
class SglangCommand(EngineCommand):
    KNOWN_NAMES = _KNOWN_NAMES
    DRAFT_NAMES = _DRAFT_NAMES

    @staticmethod
    def parse(words: Sequence[str]) -> Iterator[CommandArgument]:
        for at, word in enumerate(words):
            if not FLAG.match(word):
                continue
            flag, equals, joined = word.partition("=")
            if equals or name_of(flag) in _SWITCHES:
                yield SglangArgument(flag, "", (joined,) if equals else (), range(at, at + 1))
                continue
            texts = values_after(words, at, is_list=name_of(flag) in _LISTS)
            yield SglangArgument(flag, "", texts, range(at, at + 1 + len(texts)))

    @staticmethod
    def asked_drafts(settings: Settings) -> AskedDrafts | None:
        """Its count of tokens includes the one that a request decodes anyway."""
        if not (method := settings.get("speculative_algorithm")):
            return None
        positions, model = settings.get("speculative_num_draft_tokens"), settings.get("speculative_draft_model_path")
        tokens = positions - 1 if isinstance(positions, int) else None
        return AskedDrafts(str(method).lower(), tokens, str(model) if model else None)

    def flags_for(self, changes: Settings) -> list[FlagValue]:
        """There is none for a change to False. The user's own spelling is one that their release takes."""
        flags = {}
        for setting, value in changes.items():
            name, _, keys = setting.partition(".")
            flag = self.spelling(name) or flag_of(name)
            if keys:
                flags[name] = FlagValue(flag, self._merged_json(name, changes))
            elif name in _LISTS and isinstance(value, str):  # as a prediction has it
                flags[name] = FlagValue(flag, value.split(","))
            elif value is not False:
                flags[name] = FlagValue(flag, value)
        return list(flags.values())

    def changed(self, changes: Settings) -> Self:
        names = {name_of(flag_of(setting.partition(".")[0])) for setting in changes}
        kept = self.without([argument for argument in self.arguments if argument.name in names])
        return replace(self, words=[*kept.words, *(word for flag in self.flags_for(changes) for word in flag.words)])


def name_of(flag: str) -> str:
    """The setting that a flag stands for."""
    spelled = flag.lstrip("-").replace("-", "_")
    if not flag.startswith("--") or spelled in _SPELLINGS:
        return _SPELLINGS.get(spelled, spelled)
    spellings = {spelling for spelling in _SPELLINGS if spelling.startswith(spelled)}
    completions = {_SPELLINGS[spelling] for spelling in spellings.difference(OLDER_NAMES.values()) or spellings}
    shortest = min(completions, key=len, default=spelled)  # a release that has the longer ones too refuses the flag
    return shortest if all(name.startswith(shortest) for name in completions) else spelled
