"""One batch as it is generated: each call of `step` is one forward pass and one new token per request."""

import inspect
from typing import Any

import torch
import transformers

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.profile import Profile
from harness.engines.hf.cache import attention_keys

# In older releases, newer ones, and state-space models. RWKV's `state` is left out: its decode step mixes up a batch.
_CACHE_NAMES = ("past_key_values", "cache", "cache_params")


class CausalModel:
    """Calls a causal language model with those arguments that its architecture takes."""

    def __init__(self, module: Any, profile: Profile) -> None:
        self.module = module
        self.device = module.device
        self.accepts = set(inspect.signature(module.forward).parameters)
        self.cache_argument = next((name for name in _CACHE_NAMES if name in self.accepts), _CACHE_NAMES[0])
        self.compiled = None
        self.keep_caches = False
        self._static_caches: dict[tuple[int, int], Any] = {}
        if profile.hf.compile:
            torch._dynamo.config.recompile_limit = 256  # each cell has its own shapes; past the limit it runs eagerly
            self.compiled = torch.compile(module.forward, mode=profile.hf.compile_mode, dynamic=False)

    def new_cache(self, batch_size: int, tokens: int) -> Any:
        """None lets the model make its own. A compiled step needs a cache of fixed size and address."""
        if self.compiled is None:
            return None
        if (batch_size, tokens) not in self._static_caches:
            if not self.keep_caches:
                self.drop_caches()
            self._static_caches[batch_size, tokens] = transformers.StaticCache(self.module.config, max_cache_len=tokens)
        cache = self._static_caches[batch_size, tokens]
        cache.reset()
        return cache

    def drop_caches(self) -> None:
        self._static_caches.clear()


class Batch:
    """Building it touches only the host. `max_tokens` is the longest that a sequence can become."""

    def __init__(
        self,
        model: CausalModel,
        prompts: list[list[int]],
        profile: Profile,
        *,
        use_cache: bool,
        max_tokens: int,
        seed: int,
    ) -> None:
        self._model = model
        self._sampling = profile.sampling
        self._use_cache = use_cache
        width = max(map(len, prompts))
        self._inputs = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        self._mask = None
        if any(len(prompt) < width for prompt in prompts):
            self._mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        self._fixed = {"use_cache": use_cache} | ({"logits_to_keep": 1} if "logits_to_keep" in model.accepts else {})
        self._generator = torch.Generator(model.device).manual_seed(seed)
        self._max_tokens = max_tokens
        self._length = width
        self.cache = model.new_cache(len(prompts), max_tokens) if use_cache else None
        self._static = self.cache is not None
        self.tokens: list[Any] = []

    def step(self) -> Any:
        model = self._model
        if not self.tokens:
            self._inputs = self._inputs.to(model.device)
            self._mask = None if self._mask is None else self._mask.to(model.device)
        arguments = {"input_ids": self._inputs, **self._fixed, **self._positions()}
        if self._use_cache:
            arguments[model.cache_argument] = self.cache
        forward = model.compiled if model.compiled and self._static and self.tokens else model.module
        output = forward(**arguments)
        token = self._choose(output.logits[:, -1]).to(model.device)
        self.tokens.append(token)
        self._length += 1
        if self._use_cache:
            self.cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
            if self.cache is None:
                raise HarnessError("This model returns no cache that harness knows.", "Try another engine or model.")
            self._inputs = token
            if self._mask is not None and len(self.tokens) == 1 and not self._looks_back():
                self._mask = None  # Mamba multiplies its input by the mask, which would spread one token over its width
        else:
            self._inputs = torch.cat([self._inputs, token], dim=1)
        return token

    def _looks_back(self) -> bool:
        """Whether later steps still see the padding. Older hybrids hide their keys in a cache class of their own."""
        return (
            "position_ids" in self._model.accepts or isinstance(self.cache, tuple) or bool(attention_keys(self.cache))
        )

    def _positions(self) -> dict[str, Any]:
        """Nothing for a plain batch, where the model works the positions out from its cache."""
        new, found = self._inputs.shape[1], {}
        if self._static or "cache_position" in self._model.accepts:
            places = torch.arange(self._length - new, self._length, device=self._model.device)
            found = {"cache_position": places, "position_ids": places[None]}
        if self._mask is not None:
            width = self._max_tokens if self._static else self._length
            self._mask = torch.nn.functional.pad(self._mask, (0, width - self._mask.shape[1]), value=1)
            found["attention_mask"] = self._mask
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            found["position_ids"] = positions[:, self._length - new : self._length].contiguous()
        return {name: value for name, value in found.items() if name in self._model.accepts}

    def _choose(self, logits: Any) -> Any:
        if not self._sampling.temperature:
            return logits.argmax(-1, keepdim=True)
        scores = logits.float().to(self._model.device) / self._sampling.temperature
        if self._sampling.top_p < 1:
            scores = transformers.TopPLogitsWarper(self._sampling.top_p)(self._inputs, scores)
        return torch.multinomial(scores.softmax(-1), 1, generator=self._generator)
