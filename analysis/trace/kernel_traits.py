"""What a kernel's name can say of it. `classes.toml` writes the kinds and the roles in lower case."""

from dataclasses import dataclass
from enum import IntFlag, StrEnum, auto


class KernelKind(StrEnum):
    """What a kernel does in a forward pass. Each is one letter, so that `operators` can search a step as a text."""

    PRODUCT = "P"
    PRODUCT_TAIL = "p"  # the rest of one, such as a split-K reduction
    SPLIT_PRODUCT = "M"  # a product that may take several launches
    ATTENTION = "A"
    PLAN = "h"  # prepares the step for attention
    INDEXER = "I"  # picks the keys of sparse attention
    SOFTMAX = "O"  # a lone one
    EXPERT_PRODUCT = "X"
    EXPERT_HELPER = "x"
    ROUTING = "T"
    NORM = "N"
    ROPE = "R"
    CACHE_WRITE = "W"
    ACTIVATION = "G"
    QUANTIZE = "Q"
    COLLECTIVE = "C"
    COLLECTIVE_WITH_NORM = "F"
    GATHER = "E"
    EMBEDDING_WITH_NORM = "e"
    CHOICE = "S"  # of a token
    SAMPLING = "s"  # any other part of it
    VERIFICATION = "V"  # of drafted tokens
    STATE_UPDATE = "U"  # keeps the sampled tokens for the next step, and so ends the sampler's work
    DRAFTING = "D"  # makes a draft's inputs or looks up its tokens
    UNKNOWN = "?"
    # General kernels, which do whatever their place calls for.
    COMPILED = "i"
    COPY = "c"
    CONCATENATE = "k"
    ADD = "+"
    MULTIPLY = "*"
    NEGATE = "n"
    POWER = "w"
    MEAN = "m"
    SUM = "u"
    RECIPROCAL_ROOT = "r"
    SINE_OR_COSINE = "t"
    GENERAL = "."


class Role(IntFlag):
    """What a kernel tells phase inference."""

    PRODUCT = auto()
    ATTENTION = auto()
    DECODE_ATTENTION = auto()  # written for one new token of each sequence
    NORM = auto()
    PER_TOKEN = auto()  # its grid grows with the step's tokens, and not with their context
    CACHE_WRITE = auto()
    EMBEDDING = auto()
    CHOICE = auto()  # picks each sequence's next token, with a column of blocks for each sequence
    TRAINING = auto()
    PLAN = auto()  # runs once a step, before the layers, and so takes the roles of attention away


NO_ROLE = Role(0)


@dataclass(frozen=True)
class ClassTraits:
    """What a class implies."""

    usual_kind: KernelKind  # where no rule gives one
    roles: Role = NO_ROLE  # of all its kernels


_CLASSES = {
    "gemm": ClassTraits(KernelKind.PRODUCT, Role.PRODUCT),
    "moe": ClassTraits(KernelKind.EXPERT_HELPER, Role.PRODUCT),
    "attention": ClassTraits(KernelKind.ATTENTION, Role.ATTENTION),
    "normalization": ClassTraits(KernelKind.NORM, Role.NORM | Role.PER_TOKEN),
    "rope": ClassTraits(KernelKind.ROPE, Role.PER_TOKEN),
    "elementwise": ClassTraits(KernelKind.GENERAL),
    "kv_and_copies": ClassTraits(KernelKind.GENERAL),
    "quantization": ClassTraits(KernelKind.QUANTIZE),
    "sampling": ClassTraits(KernelKind.SAMPLING),
    "communication": ClassTraits(KernelKind.COLLECTIVE),
}
_ANY_OTHER_CLASS = ClassTraits(KernelKind.UNKNOWN)


def class_traits(kernel_class: str) -> ClassTraits:
    return _CLASSES.get(kernel_class, _ANY_OTHER_CLASS)
