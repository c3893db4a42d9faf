"""Which scheme each matrix has, by a checkpoint's quantization config. Each tool's names match as vLLM matches them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.roofline.config import Json, entries, table
from harness.analysis.roofline.layout import Matrix, UnknownArchitecture
from harness.analysis.roofline.modules import ModuleList, Reach
from harness.analysis.roofline.schemes import FP8, Width, group_scheme, quark_scheme, scheme

_SKIP_KEYS = (
    "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude", "llm_int8_skip_modules",
)  # fmt: skip
_KINDS = dict.fromkeys(_SKIP_KEYS, list) | dict.fromkeys(
    ("dynamic", "extra_config", "config_groups", "quantized_layers", "layer_quant_config"), dict
)
_EXPERTS_ONLY = {"mxfp4", "gpt_oss_mxfp4", "experts_int8"}  # these methods have no kernel for any other matrix
_EXPERT_CLASSES = {"FusedMoE", "RoutedExperts"}
_IN_REGEX = re.compile(r"[*+?^$()\[\]{}|\\]")


@dataclass(frozen=True)
class _Rule:
    modules: ModuleList
    width: Width | None  # None leaves them wide


@dataclass(frozen=True)
class _Plan:
    rules: Sequence[_Rule]  # the first that has a module wins
    rest: Width | None
    head_by_rule: bool = True  # a rule that has the head quantizes it


class Quantization:
    def __init__(self, name: str, stored: Json, *, tied_head: bool, routed: bool) -> None:
        """`name` is the run's own word for the method, if any. `routed` says that the model has experts."""
        _check(stored)
        self._methods = {name, str(stored.get("quant_method", "")).lower().replace("-", "_")}
        skipped = [entry for key in _SKIP_KEYS for entry in entries(stored.get(key))]
        self._skipped = ModuleList(skipped, self._reach(stored))
        self._only = _quantized_only(stored)
        self._plan = _by_module(stored) or _by_group(stored) or _quark(stored) or _with_overrides(name, stored)
        self._routed = routed
        # ModelOpt lists the head among what it leaves wide. The other tools leave it wide without a word.
        by_omission = "quant_algo" in stored and bool(skipped) and not tied_head
        self._with_head = stored.get("lm_head") is True or by_omission

    def _reach(self, stored: Json) -> Reach:
        if "compressed_tensors" in self._methods:  # it lists a parent that has weights of its own, and means only those
            return "end"
        if "quant_algo" in stored or any("awq" in method for method in self._methods):
            return "text"
        return "parts"

    def width(self, matrix: Matrix, names: Sequence[str]) -> Width | None:
        """None for a matrix that stays wide."""
        if _is_gate(matrix) or self._skipped.has(names):
            return None
        if matrix.operator == "lm_head":
            return self._head_width(names)
        if self._only and not self._only.has(names):
            return None
        if self._routed and matrix.operator != "experts":
            if self._methods & _EXPERTS_ONLY:
                return None
            if "w4afp8" in self._methods:
                return FP8
        rule = self._rule(names)
        return rule.width if rule else self._plan.rest

    def _head_width(self, names: Sequence[str]) -> Width | None:
        rule = self._rule(names)
        if rule and (self._plan.head_by_rule or self._with_head):
            return rule.width
        return self._plan.rest if self._with_head else None

    def _rule(self, names: Sequence[str]) -> _Rule | None:
        return next((rule for rule in self._plan.rules if rule.modules.has(names)), None)


def narrows_weights(stored: Json) -> bool:
    """ModelOpt and compressed-tensors may quantize the KV cache alone."""
    if stored.get("config_groups"):
        return True
    if "quant_algo" in stored:
        return bool(stored["quant_algo"])
    only_cache = stored.get("quant_method") == "compressed-tensors" and stored.get("kv_cache_scheme")
    return not only_cache or _is_sparse(stored)


def _is_sparse(stored: Json) -> bool:
    """Whether the zeros of pruned weights are left out of the checkpoint."""
    return table(stored.get("sparsity_config")).get("format", "dense") != "dense" or stored.get("format") == "marlin-24"


def _check(stored: Json) -> None:
    for key, kind in _KINDS.items():
        if stored.get(key) and not isinstance(stored[key], kind | bool):
            raise UnknownArchitecture(
                f"{key} in its quantization config is not a {'list' if kind is list else 'table'}"
            )
    if _is_sparse(stored):
        raise UnknownArchitecture("the width of its sparse weights needs --weight-bits")


def _is_gate(matrix: Matrix) -> bool:
    """Every method leaves these small ones wide, often without listing them."""
    return matrix.operator == "router" or matrix.module.endswith("indexer.weights_proj")


def _quantized_only(stored: Json) -> ModuleList | None:
    """GPTQ may list the modules of a layer that it has quantized, in groups."""
    listed = _flat(stored.get("modules_in_block_to_quantize"))
    return ModuleList(listed, "text") if listed else None


def _flat(groups: object) -> list[object]:
    return [entry for group in entries(groups) for entry in entries(group) or [group]]


def _by_width(widths: dict[str, Width | None]) -> list[_Rule]:
    """One rule for each width, since a config may name every module of every expert."""
    modules: dict[Width | None, list[str]] = {}
    for module, width in widths.items():
        modules.setdefault(width, []).append(module)
    return [_Rule(ModuleList(names), width) for width, names in modules.items()]


def _by_module(stored: Json) -> _Plan | None:
    """ModelOpt's mixed precision names each module's scheme. The groups that it also writes may differ."""
    widths: dict[str, Width | None] = {
        module: scheme("", table(entry)) for module, entry in table(stored.get("quantized_layers")).items()
    }
    return _Plan(_by_width(widths), None) if widths else None


def _by_group(stored: Json) -> _Plan | None:
    """compressed-tensors gives each group its own scheme. A module's name goes before its class's."""
    by_name, by_class, rest = [], [], None
    for group in map(table, table(stored.get("config_groups")).values()):
        if not (width := group_scheme(group)):
            continue
        targets = [str(target) for target in entries(group.get("targets"))]
        by_name.append(_Rule(ModuleList(targets), width))
        if _EXPERT_CLASSES.intersection(targets):
            by_class.append(_Rule(ModuleList(["experts"]), width))
        if "Linear" in targets or not targets:
            rest = rest or width
    return _Plan(by_name + by_class, rest) if by_name else None


def _quark(stored: Json) -> _Plan | None:
    by_name = table(stored.get("layer_quant_config"))
    rules = [_Rule(ModuleList([name]), quark_scheme(table(entry))) for name, entry in by_name.items()]
    rest = quark_scheme(table(stored.get("global_quant_config")))
    return _Plan(rules, rest) if rules or rest else None


def _with_overrides(name: str, stored: Json) -> _Plan:
    """One scheme, of which GPTQ's `dynamic` or AutoRound's `extra_config` may change parts for some modules."""

    def changed(changes: object) -> Width | None:
        bits = table(changes).get("bits")
        return None if isinstance(bits, int | float) and bits >= 16 else scheme(name, {**stored, **table(changes)})

    rules = []
    dynamic = table(stored.get("dynamic"))
    for key, changes in dynamic.items():
        pattern = key.removeprefix("-:").removeprefix("+:")
        rules.append(_Rule(ModuleList([f"re:{pattern}"]), None if key.startswith("-:") else changed(changes)))
    extra = {key: changed(changes) for key, changes in table(stored.get("extra_config")).items()}
    rules += _by_width({key: width for key, width in extra.items() if not _IN_REGEX.search(key)})
    rules += [_Rule(ModuleList([f"re:.*?(?:{key})"]), width) for key, width in extra.items() if _IN_REGEX.search(key)]
    if layers := _numbered_blocks(stored):
        return _Plan([*rules, _Rule(layers, scheme(name, stored))], None)
    return _Plan(rules, scheme(name, stored), head_by_rule=not dynamic)


def _numbered_blocks(stored: Json) -> ModuleList | None:
    """AutoRound names the blocks that it has quantized: a tower's whole list of layers, or some by their numbers."""
    listed = stored.get("block_name_to_quantize") or stored.get("to_quant_block_names")
    blocks = listed.split(",") if isinstance(listed, str) else _flat(listed)
    numbered = all(re.search(r"\.\d+\.?$", str(block)) for block in blocks)
    return ModuleList(blocks) if blocks and numbered else None
