"""Corrects a layout by the model's real tensors: their widths always, and their shapes where they are not packed."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.analysis.roofline.layout import Layout, Matrix, UnknownArchitecture
from harness.analysis.roofline.module_operators import MATRIX_OPERATORS, matrix_operator, module_operator
from harness.analysis.runfolder.tensors import LAYER_MARK, TensorRow, layers_of

_OTHER_TOWER = re.compile(r"vision|visual|audio|encoder|projector|mtp|draft")
_NO_MATRIX = re.compile(r"norm|conv1d|conv\.conv|A_log|bias$|g_idx|workspace")
_SCALE = re.compile(r"scale|zero|absmax|quant_map|quant_state|SCB|weight_shape")
_FLOAT = re.compile(r"b?f(loat)?(32|16|8)", re.IGNORECASE)  # one weight to an element
_PLAUSIBLE_BITS = (1.5, 33)  # outside them, an engine keeps some of the weights elsewhere
_SAME_SIZE = 0.01


@dataclass(frozen=True)
class _Tensor:
    name: str
    operator: str
    shape: tuple[int, ...]
    values: int  # in all of its copies
    bits: int  # per element
    is_float: bool
    is_weight: bool  # or else a scale or zero point


def with_tensors(layout: Layout, table: Sequence[TensorRow]) -> Layout | None:
    """None if the table does not hold the layout's layers, as with one shard or an unknown way of naming."""
    by_layer: defaultdict[int, list[_Tensor]] = defaultdict(list)
    head = []
    for row in table:
        if _OTHER_TOWER.search(row["name"]) or not (tensor := _tensor(row)):
            continue
        if tensor.is_weight and not tensor.values:  # the engine has moved it to a layout of its own
            return None
        if not row["layers"] and module_operator(row["name"]) == "lm_head":
            head.append(tensor)
        for number in layers_of(row):
            by_layer[number].append(tensor)
    if not all(any(tensor.is_weight for tensor in by_layer[number]) for number in range(len(layout.layers))):
        return None
    layers = tuple(
        replace(layer, matrices=_corrected(layer.matrices, by_layer[number], layout.value_bits))
        for number, layer in enumerate(layout.layers)
    )
    return replace(layout, layers=layers, head=_with_widths([layout.head], head, layout.value_bits)[0])


def _tensor(row: TensorRow) -> _Tensor | None:
    name = row["name"].rpartition(LAYER_MARK)[2]
    is_scale = bool(_SCALE.search(name))
    values = math.prod(row["shape"]) * row["copies"]
    emptied = not values and name.endswith("weight")
    if _NO_MATRIX.search(name) or not (is_scale or emptied or (len(row["shape"]) > 1 and values)):
        return None
    # bitsandbytes packs a matrix into one column, which may be of a floating type.
    is_float = bool(_FLOAT.match(row["dtype"])) and min(row["shape"][1:], default=0) > 1
    bits = _element_bits(row["dtype"])
    return _Tensor(name, matrix_operator(name), tuple(row["shape"]), values, bits, is_float, not is_scale)


def _element_bits(dtype: str) -> int:
    digits = re.search(r"\d+", dtype)
    if not digits:
        return 8
    if dtype.endswith("_x2"):
        return 2 * int(digits[0])
    return int(digits[0])


def _corrected(matrices: Sequence[Matrix], tensors: Sequence[_Tensor], value_bits: float) -> tuple[Matrix, ...]:
    matrices = _with_shapes(matrices, [tensor for tensor in tensors if tensor.is_weight])
    sized: dict[Matrix, Matrix] = {}
    for operator in {matrix.operator for matrix in matrices}:
        group = [matrix for matrix in matrices if matrix.operator == operator]
        stored = [tensor for tensor in tensors if tensor.operator == operator]
        sized.update(zip(group, _with_widths(group, stored, value_bits), strict=True))
    return tuple(sized[matrix] for matrix in matrices)


def _with_shapes(matrices: Sequence[Matrix], weights: Sequence[_Tensor]) -> Sequence[Matrix]:
    """The formulas' matrices stay where they add up to the real ones, since they also know how ranks split them."""
    return _with_dense_shapes(_with_expert_shapes(matrices, weights), weights)


def _with_expert_shapes(matrices: Sequence[Matrix], weights: Sequence[_Tensor]) -> Sequence[Matrix]:
    experts = [matrix for matrix in matrices if matrix.operator == "experts"]
    real_experts = [tensor for tensor in weights if tensor.operator == "experts"]
    if real_experts and not experts:
        raise UnknownArchitecture("it has experts, and its config does not say how tokens are routed to them")
    factor = _misfit(experts, real_experts)
    if not factor:
        return matrices
    return [_widened(matrix, factor) if matrix in experts else matrix for matrix in matrices]


def _with_dense_shapes(matrices: Sequence[Matrix], weights: Sequence[_Tensor]) -> Sequence[Matrix]:
    kept_operators = {"experts"}
    if any(matrix.operator == "other" for matrix in matrices):  # its tensor may be stored outside its layer
        kept_operators.add("other")
    dense = [matrix for matrix in matrices if matrix.operator not in kept_operators]
    real_dense = [tensor for tensor in weights if tensor.operator not in kept_operators]
    if not _misfit(dense, real_dense):
        return matrices
    kept = [matrix for matrix in matrices if matrix.operator in kept_operators]
    return _in_running_order([*map(_matrix, real_dense), *kept])


def _in_running_order(matrices: Sequence[Matrix]) -> list[Matrix]:
    """With those marked as fusable that share their input with the one before."""
    ordered: list[Matrix] = []
    for matrix in sorted(matrices, key=lambda matrix: MATRIX_OPERATORS.index(matrix.operator)):
        if ordered and _share_input(ordered[-1], matrix):
            matrix = replace(matrix, fusable=True)
        ordered.append(matrix)
    return ordered


def _misfit(matrices: Sequence[Matrix], weights: Sequence[_Tensor]) -> float | None:
    """The real count over the formulas', if it is known and they differ."""
    if not matrices or not weights or not all(tensor.is_float for tensor in weights):
        return None
    factor = sum(tensor.values for tensor in weights) / sum(matrix.weights for matrix in matrices)
    return factor if abs(factor - 1) > _SAME_SIZE else None


def _widened(matrix: Matrix, factor: float) -> Matrix:
    if matrix.split == "rows":
        return replace(matrix, rows=max(round(matrix.rows * factor), 1))
    return replace(matrix, columns=max(round(matrix.columns * factor), 1))


def _matrix(tensor: _Tensor) -> Matrix:
    module, columns = tensor.name.strip(".").removesuffix(".weight"), tensor.shape[-1]
    matrix = Matrix(tensor.operator, module, tensor.values // columns, columns)
    return replace(matrix, split="columns") if tensor.operator in ("o_proj", "down_proj") else matrix


def _share_input(first: Matrix, second: Matrix) -> bool:
    alike = (first.operator, first.columns) == (second.operator, second.columns)
    return alike and second.operator in ("qkv_proj", "gate_up_proj")


def _with_widths(matrices: list[Matrix], tensors: Sequence[_Tensor], value_bits: float) -> list[Matrix]:
    """The matrices of one operator, at the mean width of its tensors."""
    weights = [tensor for tensor in tensors if tensor.is_weight]
    if weights and all(tensor.is_float and tensor.bits >= 16 for tensor in weights):  # cast as they are loaded
        return [replace(m, bits=value_bits, arithmetic="float32" if value_bits > 16 else "half") for m in matrices]
    bits = sum(tensor.values * tensor.bits for tensor in tensors) / sum(matrix.weights for matrix in matrices)
    scales_elsewhere = len(weights) == len(tensors) and all(matrix.bits < 16 for matrix in matrices)
    if scales_elsewhere or not _PLAUSIBLE_BITS[0] <= bits <= _PLAUSIBLE_BITS[1]:
        return matrices
    unlisted = "fp8" if all(tensor.is_float for tensor in weights) else "half"
    return [replace(m, bits=bits, arithmetic=m.arithmetic if m.bits < 16 else unlisted) for m in matrices]
