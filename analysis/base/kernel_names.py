"""Makes C++ kernel names readable. The JSON and results.db keep them whole."""

import re

from harness.analysis.base.text import shortened

_LONGEST_ARGUMENTS = 64
_WRAPPERS = frozenset({"device_kernel", "kernel", "Kernel", "Kernel2"})  # CUTLASS's; the template says what ran
_BOILERPLATE = re.compile(r"\bvoid |(?:\b\w+|<unnamed>)::(?=[\w<])|\benable_sm\w+<|\((?:int|bool)\)")
# torch's elementwise kernels share a short name. The operation is a template argument, inside these wrappers.
_OPERATION = re.compile(r"\b(?!gpu_kernel|BinaryFunctor|[AB]?UnaryFunctor)\w+(?:Functor|_kernel)\w*")


def with_arguments(name: str, short: str) -> str:
    """Without the return type, namespaces and wrappers. The template arguments stay, as they tell variants apart."""
    if not (found := re.search(rf"(?:^|(?<=[\s:])){re.escape(short)}(?=[<(])", name)):
        return name
    inside_wrapper = short in _WRAPPERS and name[found.end()] == "<"
    return _BOILERPLATE.sub("", name[found.end() + 1 if inside_wrapper else found.start() :]) or name


def brief(name: str, short: str) -> str:
    """The function or, where that is a wrapper of many kernels, what it wraps."""
    if "elementwise_kernel" in short and (operation := _OPERATION.search(name.partition("<")[2])):
        return f"{short.removesuffix('_kernel')} {operation[0]}"
    return shortened(with_arguments(name, short), _LONGEST_ARGUMENTS) if short in _WRAPPERS else short or name
