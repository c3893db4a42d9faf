"""Says why much of the steps' time has no operator, and blames the model only where the passes speak against it."""

from collections import Counter
from collections.abc import Sequence

from harness.analysis.base.stats import ratio
from harness.analysis.operators.fit import Misfit, ModelOrder
from harness.analysis.operators.times import RowTimes
from harness.analysis.roofline.model import ModelSpec

_NOTABLE = 0.1  # of the steps' kernel time
_CLASSES = "A kernel that has no class or a wrong one gives this: see --details, and add a rule with --kernel-classes."


def why_unmatched(shown: Sequence[RowTimes], recorded_hidden: int | None, model: ModelSpec) -> str | None:
    order = ModelOrder(model.layout)
    if recorded_hidden:
        return (
            f"The trace's recorded shapes are those of a model {recorded_hidden:,} wide, and {model.name} is "
            f"{order.hidden:,} wide, so steps without shapes have no operators. Check --model."
        )
    unknown_ns = sum(own.operators["unknown"].basis_ns["order"] for own in shown if "unknown" in own.operators)
    share = ratio(unknown_ns, sum(time.kernel_ns for own in shown for time in own.operators.values())) or 0
    if share < _NOTABLE:
        return None
    misfit_ns = sum((own.misfit_ns for own in shown), Counter[Misfit]())
    misfit = max(misfit_ns, key=misfit_ns.__getitem__) if 2 * misfit_ns.total() > unknown_ns else Misfit("odd")
    is_confirmed = model.basis == "loaded" or any(own.passes and own.modelled for own in shown)
    cause = _cause(misfit, len(order), is_confirmed)
    return f"{share:.0%} of the steps' kernel time does not fit {model.name}, so its operators are unknown. {cause}"


def _cause(misfit: Misfit, layers: int, is_confirmed: bool) -> str:
    """A model is confirmed if the engine loaded it, or if other steps fit it."""
    remedy = "Another model may run in them, such as a vision encoder." if is_confirmed else "Check --model."
    match misfit.cause:
        case "depth":
            return f"The steps run {misfit.depth} layers, and it has {layers}. {remedy}"
        case "products":
            return f"The steps' layers run other products than it has. {_CLASSES if is_confirmed else remedy}"
        case "part":
            return (
                f"The steps hold only part of a pass, with {misfit.depth} of its {layers} layers: the trace cut them, "
                "or they are a pipeline's stage."
            )
        case "order":
            return f"The steps' kernels are in no order that harness knows. {_CLASSES}"
        case "odd":
            return f"The passes fit, but for an odd layer, unclassified kernels or what follows them. {_CLASSES}"
