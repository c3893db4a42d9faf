"""Test only: run the official (CUDA) SGLang wheel on a CPU, without the libraries that only a GPU or images need.

Server, scheduler, cache, model runner and model code are SGLang's own, on its plain PyTorch paths. They import these
libraries and never call them, so each is a module in which any name can be found.
"""

import importlib.abc
import importlib.machinery
import sys
import types

ABSENT = {"sgl_kernel", "triton", "torchvision", "IPython", "soundfile"}


def _find(owner, name):
    if name.startswith("__") or name == "get_current_target":  # how SGLang asks Triton for a GPU
        raise AttributeError(name)
    setattr(owner, name, Anything(name, (), {}))
    return getattr(owner, name)


class Anything(type):
    """Serves as a base class, an annotation, a constant, or a decorator with or without arguments."""

    __getattr__ = _find

    def __call__(cls, *args, **kwargs):
        return args[0] if len(args) == 1 and callable(args[0]) else cls


class Module(types.ModuleType):
    __getattr__ = _find
    __version__ = "3.6.0"


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Finder())
