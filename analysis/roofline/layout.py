"""A counted model: its layers in order, each with its matrices and with what it keeps of earlier tokens."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Literal


class UnknownArchitecture(Exception):
    """The model cannot be counted. The message says why."""


@dataclass(frozen=True)
class Matrix:
    """The weights of one linear module, or of the same module in all of a layer's experts."""

    operator: str  # qkv_proj, o_proj, gate_up_proj, down_proj, router, experts, lm_head or other
    module: str  # its name within the layer, as a Llama-like checkpoint spells it
    rows: int  # outputs
    columns: int  # inputs
    split: Literal["rows", "columns"] = "rows"  # how tensor parallelism divides it
    max_ranks: int | None = None  # further ranks hold copies: 1 for a router, the KV heads for keys and values
    fusable: bool = False  # it has the same input as the matrix before it, so engines may run both as one product
    copies: int = 1  # the count of experts
    active: int = 1  # how many of them a token goes to
    bits: float = 16.0  # per weight, with the scales
    arithmetic: str = "half"  # a column of peaks.toml

    @property
    def weights(self) -> int:
        return self.copies * self.rows * self.columns

    def shard(self, ranks: int) -> tuple[float, float]:
        """The rows and columns that one rank holds."""
        parts = min(ranks, self.max_ranks or ranks)
        return (self.rows / parts, self.columns) if self.split == "rows" else (self.rows, self.columns / parts)


@dataclass(frozen=True)
class Indexer:
    """Scores every earlier token for each query, so that sparse attention can pick its keys. Each rank runs all."""

    heads: int
    head_dim: int  # its heads share one key for each token
    cache_bits: float = 8.25  # FP8 with a 32-bit scale for 128 values, whatever the main cache's type

    @property
    def cache_bytes_per_token(self) -> float:
        return self.head_dim * self.cache_bits / 8


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int  # 1 for latent attention, whose heads share one compressed vector
    head_dim: int  # of queries and keys
    value_dim: int
    cache_values: int  # per token
    window_tokens: int | None = None
    chunked: bool = False  # the window does not slide: it starts anew every `window_tokens`
    owns_cache: bool = True  # False if it reads an earlier layer's keys and values
    cache_bits: float = 16.0
    top_tokens: int | None = None  # of sparse attention: how many keys a query attends to
    indexer: Indexer | None = None  # None in a sparse layer that takes an earlier layer's choice of keys

    @property
    def kv_bytes_per_token(self) -> float:
        return self.cache_values * self.cache_bits / 8

    @property
    def cache_bytes_per_token(self) -> float:
        return self.kv_bytes_per_token + (self.indexer.cache_bytes_per_token if self.indexer else 0)


@dataclass(frozen=True)
class State:
    """What a state-space, linear-attention or convolution layer keeps for a request, however long that is."""

    recurrent_values: int
    window_values: int  # the last inputs of its convolution
    recurrent_bits: float = 16.0
    window_bits: float = 16.0

    @property
    def bytes_per_request(self) -> float:
        return (self.recurrent_values * self.recurrent_bits + self.window_values * self.window_bits) / 8


@dataclass(frozen=True)
class Layer:
    matrices: tuple[Matrix, ...]  # in the order in which they run
    attention: Attention | None = None
    state: State | None = None

    def products(self, fused: bool) -> list[tuple[Matrix, ...]]:
        """The layer's matrix products in order: fused as vLLM and SGLang run them, or one for each matrix."""
        products: list[tuple[Matrix, ...]] = []
        for matrix in self.matrices:
            if fused and matrix.fusable:
                products[-1] += (matrix,)
            else:
                products.append((matrix,))
        return products


@dataclass(frozen=True)
class DraftModel:
    """The model that proposes tokens for a speculating one. It runs once for each of a request's drafted tokens."""

    passes: int
    model: "Layout | None"  # None if its shape is unknown, and with it the whole step's work
    first_pass: tuple[Matrix, ...] = ()  # what only that pass runs: EAGLE-3 merges the target's hidden states
    estimated: bool = False  # its shape was not recorded, and is taken from the target's


@dataclass(frozen=True)
class Layout:
    layers: tuple[Layer, ...]
    head: Matrix
    unread_weights: int  # norms, and embeddings that are not the head's: a step reads next to none of their bytes
    value_bits: float = 16.0  # of activations
    draft: DraftModel | None = None  # no part of the properties below. None if no model drafts, as with n-grams

    @functools.cached_property
    def distinct_layers(self) -> Counter[Layer]:
        return Counter(self.layers)

    @property
    def matrices(self) -> list[Matrix]:
        """Those of all layers, without the head."""
        return [matrix for layer in self.layers for matrix in layer.matrices]

    @property
    def parameters(self) -> int:
        return sum(matrix.weights for matrix in self.matrices) + self.head.weights + self.unread_weights

    @property
    def active_parameters(self) -> int:
        """Those that one token is multiplied by."""
        return sum(matrix.active * matrix.rows * matrix.columns for matrix in (*self.matrices, self.head))

    @property
    def caches(self) -> list[Attention]:
        return [layer.attention for layer in self.layers if layer.attention and layer.attention.owns_cache]

    def cache_bytes_on_rank(self, ranks: int) -> float:
        """Of one token, where tensor-parallel ranks divide the heads of keys as far as those go."""
        return sum(layer.cache_bytes_per_token / min(ranks, layer.kv_heads) for layer in self.caches)

    @property
    def cache_bytes_per_token(self) -> float:
        return sum(cache.cache_bytes_per_token for cache in self.caches)

    @property
    def state_bytes_per_request(self) -> float:
        return sum(layer.state.bytes_per_request for layer in self.layers if layer.state)

    @property
    def weight_bits(self) -> float:
        """The width of most of the weights."""
        weights: Counter[float] = Counter()
        for matrix in self.matrices:
            weights[round(matrix.bits, 2)] += matrix.weights
        return weights.most_common(1)[0][0]

    @property
    def arithmetic(self) -> str:
        """The type in which most of a token's FLOPs are done."""
        weights: Counter[str] = Counter()
        for matrix in self.matrices:
            weights[matrix.arithmetic] += matrix.active * matrix.rows * matrix.columns
        return weights.most_common(1)[0][0]
