"""What speculation changes in vLLM's settings: the budget, the blocks that a request holds, and the cache."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from harness.analysis.runfolder.manifest import EngineInfo, SpeculationInfo
from harness.analysis.runfolder.speculation import METHODS_WITHOUT_MODEL

_WITHOUT_A_CACHE = (*METHODS_WITHOUT_MODEL, "medusa", "mlp_speculator")
_IN_ONE_PASS = ("medusa", "dflash", "dspark")


@dataclass(frozen=True, kw_only=True)
class DraftSettings:
    tokens: int  # the most that a request drafts for a step
    method: str | None = None
    name: str | None = None  # of the draft model
    budget_tokens: int = 0  # that the drafter takes of a step's budget, for each slot
    cache_share: float = 0.0  # of each block, for the draft's own layers
    weight_bytes: int = 0  # on each GPU
    stops_overlap: bool = False  # vLLM turned async scheduling off for it
    rounds_all_graphs: bool = False  # to whole decodes. Else only those of decode steps are

    @classmethod
    def of(cls, info: SpeculationInfo, tokens: int, engine: EngineInfo, given: Mapping[str, Any]) -> Self:
        """`given` are the settings of the server's command."""
        options, config = engine["options"], engine["model"]["config"] or {}
        own_layers = (config.get("text_config") or config).get("num_hidden_layers")
        layers = engine["cache"].get("layers")
        weight_bytes = (info["draft"]["weight_bytes"] or 0) if info["draft"] else 0
        is_serial = options.get("async_scheduling") is False and engine["device"] != "cpu"
        return cls(
            tokens=tokens,
            method=info["method"],
            name=info["draft_name"],
            budget_tokens=options.get("draft_slots") or 0,
            cache_share=max(1 - own_layers / layers, 0) if own_layers and layers else 0,
            weight_bytes=weight_bytes // (options.get("tensor_parallel_size") or 1),
            stops_overlap=is_serial and "async_scheduling" not in given,
        )

    @property
    def has_model(self) -> bool:
        return self.method not in METHODS_WITHOUT_MODEL

    @property
    def passes(self) -> int:
        """Of the draft model, in a step."""
        if not self.has_model:
            return 0
        return 1 if self.method in _IN_ONE_PASS else self.tokens

    @property
    def lookahead_tokens(self) -> int:
        """For which a request holds blocks beyond its step, so that the draft can write to them."""
        return 0 if self.method in _WITHOUT_A_CACHE else self.tokens + (self.method == "dflash")

    @property
    def recomputes_last_hit(self) -> bool:
        """A draft that reads the target's hidden states needs those of the last block that a prompt reuses."""
        return self.lookahead_tokens > 0 and self.method != "draft_model"

    @property
    def drafter(self) -> tuple[object, ...]:
        """What two runs must share for one's steps to be fitted with the other's."""
        return self.method, self.name, self.tokens

    @property
    def words(self) -> str:
        drafter = " ".join(filter(None, (self.method, self.name)))
        return f"drafts {self.tokens:,} tokens" + (f" with {drafter}" if drafter else "")

    def is_part_of(self, other: Self) -> bool:
        return (self.method, self.name) == (other.method, other.name) and self.tokens <= other.tokens

    def shortened(self, tokens: int) -> Self:
        return replace(self, tokens=tokens, budget_tokens=min(self.budget_tokens, tokens))
