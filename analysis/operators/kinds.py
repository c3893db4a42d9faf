"""What the kinds of kernel mean for the operators. `KernelKind` gives the letter of each."""

from harness.analysis.schema.operators import Operator
from harness.analysis.trace.kernel_traits import KernelKind

# These do whatever their place calls for.
GENERAL = "".join(
    (
        KernelKind.COMPILED,
        KernelKind.COPY,
        KernelKind.CONCATENATE,
        KernelKind.ADD,
        KernelKind.MULTIPLY,
        KernelKind.NEGATE,
        KernelKind.POWER,
        KernelKind.MEAN,
        KernelKind.SUM,
        KernelKind.RECIPROCAL_ROOT,
        KernelKind.SINE_OR_COSINE,
        KernelKind.GENERAL,
    )
)
# These mean the same wherever they stand.
BY_NAME: dict[str, Operator] = {
    KernelKind.ATTENTION: "attention",
    KernelKind.INDEXER: "attention",
    KernelKind.PLAN: "prepare",
    KernelKind.EXPERT_PRODUCT: "experts",
    KernelKind.EXPERT_HELPER: "experts",
    KernelKind.ROUTING: "router",
    KernelKind.NORM: "norm",
    KernelKind.ROPE: "rope",
    KernelKind.CACHE_WRITE: "kv_write",
    KernelKind.ACTIVATION: "activation",
    KernelKind.QUANTIZE: "quantize",
    KernelKind.COLLECTIVE: "communication",
    KernelKind.COLLECTIVE_WITH_NORM: "communication",
    KernelKind.CHOICE: "sampling",
    KernelKind.STATE_UPDATE: "sampling",
    KernelKind.VERIFICATION: "verification",
    KernelKind.DRAFTING: "draft",
}
