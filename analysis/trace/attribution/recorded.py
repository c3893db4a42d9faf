"""What a trace recorded about a launch call: the module that made it, and the shapes of its matrix product."""

import re
from collections.abc import Callable
from typing import TypeVar

import msgspec
import numpy as np

from harness.analysis.trace.arrays import Ints, factorize_pairs, pick, take
from harness.analysis.trace.attribution.intervals import Innermost
from harness.analysis.trace.attribution.launches import Launches
from harness.analysis.trace.attribution.ranges import process_of
from harness.analysis.trace.attribution.traces import OpenTrace
from harness.analysis.trace.read.export import CALLS, OPERATORS, SqlColumn
from harness.analysis.trace.results import LaunchRecord, Product

_Found = TypeVar("_Found")
# Ours, and the dictionary that vLLM's and SGLang's layerwise NVTX hooks print.
_MODULE = re.compile(r"(?:module |\{'Module': ')([\w.]+)")
_SIZES = re.compile(r"([\w:]+), .*?sizes = (\[.*?\]\])")  # torch's emit_nvtx, with record_shapes
# Where a product's two matrices stand among its operator's inputs.
_LEFT_INPUT = {"aten::mm": 0, "aten::addmm": 1, "aten::_scaled_mm": 0, "aten::_int_mm": 0, "_C::cutlass_scaled_mm": 1}
_BYTES = (("float8", 1), ("char", 1), ("half", 2), ("bfloat16", 2), ("float", 4), ("double", 8))


class LaunchRecords:
    """Empty for most traces, which costs next to nothing to find out."""

    def __init__(self, trace: OpenTrace) -> None:
        self._trace = trace
        self._modules = _parse(trace.names, _module)
        self._sized = _parse(trace.names, _sized_product)
        self._operators = _torch_products(trace)

    def __bool__(self) -> bool:
        return bool(self._modules or self._sized or self._operators)

    def of_launches(self, launches: Launches) -> tuple[list[LaunchRecord], Ints]:
        """The distinct records, and each call's index among them."""
        modules, module = self._around(self._modules, launches)
        products, product = self._of_calls(launches) if self._operators else self._around(self._sized, launches)
        module, product, which = factorize_pairs(module, product)
        return [LaunchRecord(modules[a], products[b]) for a, b in zip(module, product, strict=True)], which

    def _around(self, found: dict[int, _Found], launches: Launches) -> tuple[list[_Found | None], Ints]:
        """What the innermost range with one of these names says of each call."""
        values, numbers = _numbered(found, len(self._trace.names))
        ranges = take(self._trace.ranges, numbers[self._trace.ranges.name] > 0)
        which = np.zeros(len(launches.start), np.int64)
        if len(ranges.start):
            inner = Innermost(ranges.thread, ranges.start, ranges.end).at(launches.thread[:-1], launches.start[:-1])
            which[:-1] = pick(numbers[ranges.name], inner, 0)
        return values, which

    def _of_calls(self, launches: Launches) -> tuple[list[Product | None], Ints]:
        values, numbers = _numbered(self._operators, max(self._operators) + 2)
        which = np.zeros(len(launches.start), np.int64)
        columns = [SqlColumn(name) for name in ("globalTid", "correlationId", "operatorId")]
        for chunk in self._trace.export.chunks(CALLS, columns, "operatorId >= 0"):
            launch = launches.find(process_of(chunk["globalTid"]), chunk["correlationId"])
            which[launch] = numbers[np.minimum(chunk["operatorId"], len(numbers) - 1)]
        which[-1] = 0
        return values, which


def _parse(names: list[str], parse: Callable[[str], _Found | None]) -> dict[int, _Found]:
    return {number: found for number, name in enumerate(names) if (found := parse(name))}


def _numbered(found: dict[int, _Found], size: int) -> tuple[list[_Found | None], Ints]:
    """The distinct values after None, and each key's index among them."""
    distinct = {value: number for number, value in enumerate(dict.fromkeys(found.values()), 1)}
    numbers = np.zeros(size, np.int64)
    numbers[list(found)] = [distinct[value] for value in found.values()]
    return [None, *distinct], numbers


def _module(name: str) -> str | None:
    """Without the numbers of layers and experts, so that all layers are alike."""
    match = _MODULE.match(name)
    return re.sub(r"\.\d+\b", "", match[1]) if match else None


def _sized_product(name: str) -> Product | None:
    match = name.partition(",")[0] in _LEFT_INPUT and _SIZES.match(name)
    return _product(match[1], match[2], "null") if match else None


def _torch_products(trace: OpenTrace) -> dict[int, Product]:
    """By the operator's id."""
    names = ", ".join(f"'{name}'" for name in _LEFT_INPUT)
    where = f"nameId IN (SELECT id FROM StringIds WHERE value IN ({names}))"
    rows = trace.export.select(OPERATORS, "id", "nameId", "shapesId", "typesId", where=where)
    inputs = {row[1:] for row in rows}
    strings = trace.export.strings(key for keys in inputs for key in keys)
    products = {keys: _product(*(strings[key] for key in keys)) for keys in inputs}
    return {row[0]: product for row in rows if (product := products[row[1:]])}


def _product(operator: str, shapes: str, types: str) -> Product | None:
    left = _LEFT_INPUT[operator]
    try:
        (tokens, columns), (inner, rows) = msgspec.json.decode(shapes, type=list[list[int]])[left : left + 2]
        kinds = msgspec.json.decode(types, type=list[str] | None) or []
    except (msgspec.DecodeError, ValueError):
        return None
    if inner != columns or not 0 < min(tokens, columns, rows) <= max(tokens, columns, rows) < 2**31:
        return None
    kind = kinds[left + 1].lower() if kinds[left + 1 :] else ""
    width = next((width for name, width in _BYTES if name in kind), None)
    return Product(tokens, columns, rows, width)
