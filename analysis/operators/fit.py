"""Holds a forward pass against the model, and against the modules and shapes that the trace recorded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.analysis.operators.layers import LayerStretch
from harness.analysis.operators.passes import ForwardPass
from harness.analysis.roofline.layout import Layer, Layout
from harness.analysis.roofline.module_operators import module_operator
from harness.analysis.schema.operators import Operator
from harness.analysis.trace.results import LaunchRecord

PROJECTIONS: tuple[Operator, ...] = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head")


@dataclass(frozen=True)
class _ExpectedProducts:
    """The products that one layer may run as."""

    inputs: range
    outputs: range
    dense: range
    routed: bool
    recurrent: bool

    def admits(self, inputs: int, seen: LayerStretch) -> bool:
        return (
            inputs in self.inputs
            and seen.outputs in self.outputs
            and (seen.dense in self.dense or (self.routed and not seen.dense))
            and seen.routed == self.routed
        )


class ModelOrder:
    def __init__(self, model: Layout) -> None:
        self.hidden = model.head.columns
        expected = {layers: _expect(layers) for layers in dict.fromkeys(_blocks(model))}
        self._layers = [expected[layers] for layers in _blocks(model)]

    def __len__(self) -> int:
        return len(self._layers)

    def fits(self, seen: ForwardPass) -> bool:
        """Like layers must also run alike, or else the trace has lost or gained a kernel."""
        if len(seen.layers) != len(self) or seen.layers[-1].following != 1:
            return False
        ways = set(zip(self._layers, seen.inputs, seen.layers, strict=True))
        counts = {(expected, inputs, one.outputs, one.dense) for expected, inputs, one in ways}
        return len(counts) == len(set(self._layers)) and all(like.admits(inputs, one) for like, inputs, one in ways)

    def hides_shared_experts(self, seen: ForwardPass) -> bool:
        """SGLang may run a shared expert as one more of the routed ones."""
        return any(one.dense not in like.dense for like, one in zip(self._layers, seen.layers, strict=True))


def _blocks(model: Layout) -> Iterator[tuple[Layer, ...]]:
    """Some hybrid models count a feed-forward block as a layer of its own. It goes with the layer before it."""
    block: tuple[Layer, ...] = ()
    for layer in model.layers:
        if block and (layer.attention or layer.state):
            yield block
            block = ()
        block += (layer,)
    yield block


def _expect(layers: tuple[Layer, ...]) -> _ExpectedProducts:
    def between(*operators: str, more: int = 0) -> range:
        fewest, most = (
            sum(product[0].operator in operators for layer in layers for product in layer.products(fused))
            for fused in (True, False)
        )
        return range(fewest, most + more + 1)

    first = layers[0]
    inputs = between("qkv_proj")
    latent = bool(first.attention) and len({one.columns for one in first.matrices if one.operator == "qkv_proj"}) > 1
    if latent or first.state:  # engines fold or split these matrices, or run some amid the attention
        inputs = range(1, inputs.stop + 2)
    routed = any(matrix.operator == "experts" for layer in layers for matrix in layer.matrices)
    return _ExpectedProducts(
        inputs, between("o_proj", more=latent), between("gate_up_proj", "down_proj"), routed, bool(first.state)
    )


def projections(seen: ForwardPass, kinds: str, recorded: Sequence[LaunchRecord]) -> list[tuple[Operator, LaunchRecord]]:
    """The pass's dense products, each with its record."""
    return [
        (label, recorded[at])
        for at, label in enumerate(seen.labels, seen.start)
        if kinds[at] == "P" and label in PROJECTIONS
    ]


def hidden_sizes(products: Sequence[tuple[Operator, LaunchRecord]]) -> set[int]:
    """The model's width by each recorded shape. If the products are named rightly, there is just one."""
    return {
        record.product.rows if label in ("o_proj", "down_proj") else record.product.columns
        for label, record in products
        if record.product and label != "qkv_proj"  # latent attention's second product starts from its own rank
    }


def is_borne_out(seen: ForwardPass, products: Sequence[tuple[Operator, LaunchRecord]]) -> bool:
    """Whether the pass is whole and the trace vouches for each of its products, so that it needs no model."""
    vouched = all(record.product or module_operator(record.module or "") == label for label, record in products)
    return vouched and "embedding" in seen.labels and seen.layers[-1].following == 1
