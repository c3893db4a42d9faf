"""Test only: run the official (CUDA) SGLang wheel on a CPU, without the libraries that only a GPU or images need.

Server, scheduler, cache, model runner and model code are SGLang's own, on its plain PyTorch paths. They import these
libraries and never call them, so each is a module in which any name can be found. Only speculation by n-grams
needs some kernels; those here take a request's drafts for one chain, and are greedy.
"""

import functools
import importlib.abc
import importlib.machinery
import itertools
import sys
import types

ABSENT = {"sgl_kernel", "triton", "torchvision", "IPython", "soundfile"}
CORPUS = "sglang.srt.speculative.cpp_ngram.ngram_corpus"  # its C++ would be compiled at the first start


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


class Drafts:
    class NgramCorpus:
        """Drafts what last followed each token."""

        def __init__(self, draft_token_num, **_):
            self._width, self._next = draft_token_num, {}
            self.synchronize = self.reset = self.erase_match_state = lambda *_: None

        def batch_put(self, sequences):
            for tokens in sequences:
                self._next.update(itertools.pairwise(tokens))

        def batch_get(self, names, sequences, lengths):
            import numpy as np

            chains = [[tokens[-1]] for tokens in sequences]
            for chain in chains * (self._width - 1):
                chain.append(self._next.get(chain[-1], 0))
            return np.ravel(chains), np.tile(np.tri(self._width, dtype=int).ravel(), len(chains))

    def reconstruct_indices_from_tree_mask(mask, lengths, positions, index, next_token, next_sibling, requests, width):
        import torch

        _verify_as_extend(width)
        positions.copy_((lengths[:, None] + torch.arange(width)).flatten())

    def assign_extend_cache_locs_cpu(rows, table, starts, ends, places, _):
        import torch

        found = torch.cat([table[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)])
        places[: len(found)] = found

    def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, target_predict, **_):
        width = candidates.shape[1]
        predicts[: target_predict.numel()] = target_predict.flatten()
        accept_token_num.copy_((candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1))
        for request, accepted in enumerate(accept_token_num.tolist()):
            for at in range(accepted + 1):
                accept_index[request, at] = request * width + at


@functools.cache
def _verify_as_extend(width):
    """The plain attention knows only prompts and single tokens."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    attend = TorchNativeAttnBackend._run_sdpa_forward_extend

    def attend_to_drafts(*args, **kwargs):
        *before, lengths, prefixes, chunks, encoded = args
        if prefixes is None:
            lengths, prefixes, chunks = lengths + width, lengths, lengths * 0 + width
        return attend(*before, lengths, prefixes, chunks, encoded, **kwargs)

    TorchNativeAttnBackend._run_sdpa_forward_extend = attend_to_drafts


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ABSENT or name == CORPUS:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        vars(module).update({name: kernel for name, kernel in vars(Drafts).items() if not name.startswith("_")})


sys.meta_path.insert(0, Finder())
