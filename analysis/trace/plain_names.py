"""Reads the range names that people make up, such as `decode_step_3` and `prefill_bs8_len256`, word by word.

A name is a phase's if it has one phase word, and every other word only says which call, or how large. One unknown word
(`tokenizer.decode`, `prefill_attention`) may make it something else, so such a name is left to `--phase`.
"""

import re
from typing import Literal, NamedTuple

from harness.analysis.runfolder.records import Phase

# What a range covers. `either` is one step or several, and `draft` is a draft model's share of a step.
Extent = Literal["step", "loop", "either", "step or part", "draft"]

_PHASE_WORDS: dict[str, Phase] = {
    "prefill": "prefill",
    "prefilling": "prefill",
    "decode": "decode",
    "decoding": "decode",
}
_STEP_WORDS = {"step", "iter", "iteration", "it"}
_LOOP_WORDS = {"loop", "steps", "iters", "iterations", "all", "total"}
_SIZE_WORDS = "batch batched bs bsz size len length seq seqlen ctx context prompt input output token tokens tok toks"
_WHICH_WORDS = "req request id idx index pos position rank gpu chunk chunked round trial rep first next new one single"
_CALL_WORDS = "run do execute forward fwd pass stage model llm lm engine inference infer generate generation gen only"
_HOW_WORDS = "graph cuda cudagraph replay eager compiled greedy autoregressive bench benchmark profile ttft tpot time"
_OTHER_WORDS = set(f"{_SIZE_WORDS} {_WHICH_WORDS} {_CALL_WORDS} {_HOW_WORDS}".split())
# Any other word may name a number, as in `isl512` or `tp=2`, unless it numbers the parts of a model.
_PARTS = re.compile(r"layer|block|head|expert|att(?:n|ention)|mlp|ffn|moe|kernel|warmup|utf|base")
_MENTION = re.compile("prefill|decod", re.IGNORECASE)
_SETTING = re.compile(r"(?<==)(?!prefill|decod)[\w.-]+", re.IGNORECASE)
_WORD = re.compile(r"([A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_])(=?\d)?")
_LONGEST = 200


class PlainName(NamedTuple):
    phase: Phase
    extent: Extent


def read_plain_name(name: str) -> PlainName | None:
    if len(name) > _LONGEST or not _MENTION.search(name) or not name.isprintable():
        return None
    found = [(word.lower(), bool(number)) for word, number in _WORD.findall(_SETTING.sub("0", name))]
    phases = {_PHASE_WORDS[word] for word, _ in found if word in _PHASE_WORDS}
    words = {word for word, _ in found} - _PHASE_WORDS.keys() - {"phase"}
    numbered = {word for word, number in found if number or len(word) == 1 if not _PARTS.match(word)}
    if len(phases) != 1 or words - numbered - _STEP_WORDS - _LOOP_WORDS - _OTHER_WORDS or "batch_decode" in name:
        return None  # `batch_decode` is a tokenizer's method
    (phase,) = phases
    if words & _STEP_WORDS:
        return PlainName(phase, "step")
    if words & _LOOP_WORDS and phase == "decode":
        return PlainName(phase, "loop")
    return PlainName(phase, "step or part" if words else "either")
