"""A prefill and a per-token decode loop on a transformers model, with a range and two clock marks per step."""

import contextlib
import gc
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from harness import ranges
from harness.analysis.base.errors import Notice
from harness.analysis.base.versions import installed
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.manifest import EngineInfo
from harness.analysis.runfolder.profile import Profile
from harness.analysis.runfolder.range_names import step_name
from harness.analysis.runfolder.records import Generation, Phase, Repeat, Request, Step, phase_of
from harness.config import prompts
from harness.config.jobs import CellFailed, Job, OutOfMemory
from harness.engines.hf.cache import cache_bytes, describe_cache
from harness.engines.hf.decoding import Batch, CausalModel
from harness.engines.hf.loader import load_model
from harness.steplog.clock import ClockMark, clock_of

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED")  # CUDA, the CPU, cuBLAS and cuDNN
_PROBE_TOKENS = 4


@dataclass
class _LoopNotes:
    """The little that the loop notes as it goes, since its own work would count as the model's."""

    sizes: list[tuple[int, int]] = field(default_factory=list)  # of each step: its requests, and their context tokens
    memory: list[tuple[int | None, int | None]] = field(default_factory=list)  # cache and allocated bytes, if inspected
    marks: list[ClockMark] = field(default_factory=list)  # each step's start and end
    first_token_ns: int = 0
    ended: dict[int, tuple[int, int]] = field(default_factory=dict)  # request: its tokens, and when the last came


class HfEngine:
    def __init__(self, profile: Profile, *, traced: bool) -> None:
        self._profile = profile
        self._timed = True
        self._cell: CellId | None = None
        torch.backends.cuda.enable_cudnn_sdp(profile.hf.cudnn_attention)
        began = time.perf_counter()
        loaded = load_model(profile)
        self._tokenizer = loaded.tokenizer
        self._model = CausalModel(loaded.model, profile)
        self._gpus = sorted({p.device.index for p in loaded.model.parameters() if p.device.type == "cuda"})
        self._synchronize()
        self._clock = clock_of(self._clock_device())
        self._config = loaded.model.config.get_text_config()
        self._end_tokens = self._find_end_tokens()
        self.warnings = prompts.text_warnings(profile.scenarios, self._tokenizer)
        self.info = EngineInfo(
            name="hf",
            device="cuda" if self._gpus else "cpu",
            gpu_uuids=[f"GPU-{torch.cuda.get_device_properties(gpu).uuid}" for gpu in self._gpus],
            versions=installed("torch", "transformers", "accelerate", "bitsandbytes")
            | ({"cuda": torch.version.cuda} if self._gpus else {}),
            model=loaded.info,
            load_s=time.perf_counter() - began,
            allocated_bytes=self._memory(torch.cuda.memory_allocated),
            reserved_bytes=self._memory(torch.cuda.memory_reserved),
            cache={},
            options={"attention": self._config._attn_implementation, "cpu_threads": torch.get_num_threads()},
        )
        self._probe_cache()
        if traced:
            self.begin_traced_pass()

    def begin_traced_pass(self) -> None:
        self._timed, self._model.keep_caches = False, True
        if self._profile.trace.modules:
            _range_modules(self._model.module)

    def generate(self, job: Job) -> Generation:
        ids = prompts.token_ids(job, self._profile.seed, self._config.vocab_size, self._tokenizer)
        max_tokens = max(map(len, ids)) - job.skip_tokens + job.scenario.output_tokens - 1
        limit = getattr(self._config, "max_position_embeddings", None)
        if limit and max_tokens > limit:
            raise CellFailed(
                f"{job.scenario.name} needs {max_tokens} positions, and the model has {limit}.",
                "Shorten the prompt or the output, or use a model with a longer context.",
            )
        try:
            with torch.inference_mode():
                return self._generate(job, ids, max_tokens)
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise
        # Out here the exception is gone, and with it the frames that hold the tensors.
        self._model.drop_caches()
        gc.collect()
        torch.cuda.empty_cache()
        raise OutOfMemory(f"Out of memory at batch size {job.batch_size}.", "Use a smaller batch or shorter sequences.")

    def capture(self, on: bool) -> None:
        if self._gpus:
            self._synchronize()
            (torch.cuda.profiler.start if on else torch.cuda.profiler.stop)()

    def close(self) -> None:
        self._model.drop_caches()

    def _generate(self, job: Job, ids: list[list[int]], max_tokens: int) -> Generation:
        self._begin_cell(job)
        seed = self._profile.seed + job.turn
        batch = Batch(
            self._model, ids, self._profile, use_cache=job.scenario.use_cache, max_tokens=max_tokens, seed=seed
        )
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        self._clock.begin_generation()
        unix_ns, start_ns = time.time_ns(), time.perf_counter_ns()
        notes = self._loop(job, batch, [len(prompt) for prompt in ids])
        self._synchronize()
        end_ns = time.perf_counter_ns()

        repeat = Repeat(
            unix_ns,
            unix_ns + end_ns - start_ns,
            torch_peak_allocated_bytes=self._memory(torch.cuda.max_memory_allocated),
            torch_peak_reserved_bytes=self._memory(torch.cuda.max_memory_reserved),
        )
        outputs = torch.cat([token.cpu() for token in batch.tokens], dim=1).tolist()
        texts = prompts.texts(job, self._profile.seed) if job.scenario.has_text else None
        requests = []
        for n, output in enumerate(outputs):
            count, last_ns = notes.ended.get(n, (len(output), end_ns))
            requests.append(
                Request(
                    prompt_tokens=len(ids[n]),
                    output_tokens=count,
                    ttft_ms=(notes.first_token_ns - start_ns) / 1e6,
                    tpot_ms=(last_ns - notes.first_token_ns) / 1e6 / (count - 1) if count > 1 else None,
                    e2e_ms=(last_ns - start_ns) / 1e6,
                    done_reason="stop" if n in notes.ended else "length",
                    output_digest=prompts.digest(output[:count]),
                    input_text=texts[n] if texts else None,
                    output_text=self._tokenizer.decode(output[:count], skip_special_tokens=True) if texts else None,
                )
            )
        return Generation(repeat, tuple(requests), tuple(self._steps(job, notes, outputs[0])))

    def _loop(self, job: Job, batch: Batch, lengths: list[int]) -> _LoopNotes:
        """The host waits for the device after the first token, and later only to look for the end of text."""
        notes = _LoopNotes()
        may_stop = self._profile.sampling.stop_at_eos and job.decode_steps is None
        active, prompt_tokens = len(lengths), sum(lengths)
        for n in range(job.scenario.output_tokens if job.decode_steps is None else job.decode_steps + 1):
            if n:
                token = self._step(batch, notes, "decode", 0, active)
            else:
                setup = ranges.scenario(job.scenario.name, job.batch_size, warmup=True) if job.skip_tokens else None
                with setup or contextlib.nullcontext():
                    token = self._step(batch, notes, "prefill", prompt_tokens, 0)
                    self._synchronize()
                    notes.first_token_ns = time.perf_counter_ns()
            notes.sizes.append((active, prompt_tokens + n * active))
            if job.scenario.inspect:
                notes.memory.append((cache_bytes(batch.cache), self._memory(torch.cuda.memory_allocated)))
            for request, (value,) in enumerate(token.tolist() if may_stop else ()):
                if value in self._end_tokens and request not in notes.ended:
                    notes.ended[request] = (n + 1, time.perf_counter_ns())
                    active, prompt_tokens = active - 1, prompt_tokens - lengths[request]
            if not active:
                break
        if len(set(lengths)) > 1 or 0 < len(notes.ended) < len(lengths):
            self._warn_of_padding()
        return notes

    def _step(self, batch: Batch, notes: _LoopNotes, phase: Phase, prefill_tokens: int, decode_tokens: int) -> Any:
        with ranges.named(step_name(phase, prefill_tokens, decode_tokens), phase):
            notes.marks.append(self._clock.mark(time.time_ns()))
            token = batch.step()
            notes.marks.append(self._clock.mark(time.time_ns()))
        return token

    def _steps(self, job: Job, notes: _LoopNotes, first_answer: list[int]) -> Iterator[Step]:
        marks_ns = self._clock.read_generation_ns(notes.marks)
        for n, (active, context) in enumerate(notes.sizes):
            prefill, decode = (0, active) if n else (context, 0)
            times_ns, setup = (marks_ns[2 * n], marks_ns[2 * n + 1]), not n and job.skip_tokens > 0
            step = Step(phase_of(prefill, decode), prefill, decode, active, context, *times_ns, setup=setup)
            if job.scenario.inspect:
                (cached, allocated), token = notes.memory[n], self._tokenizer.decode([first_answer[n]])
                step = replace(step, token=token, cache_bytes=cached, allocated_bytes=allocated)
            yield step

    def _begin_cell(self, job: Job) -> None:
        """Give back what earlier cells reserved, so that a cell's peak is its own."""
        if job.cell != self._cell and self._timed:
            torch.cuda.empty_cache()
        self._cell = job.cell

    def _warn_of_padding(self) -> None:
        message = (
            "Requests of one batch differ in length, and transformers pads them: the GPU computes more tokens than "
            "are counted. Give the scenario prompt_tokens and leave stop_at_eos off for equal lengths."
        )
        if (notice := Notice(code="padded_batch", message=message)) not in self.warnings:
            self.warnings.append(notice)

    def _probe_cache(self) -> None:
        with torch.inference_mode():
            prompt = [list(range(_PROBE_TOKENS))]
            batch = Batch(self._model, prompt, self._profile, use_cache=True, max_tokens=_PROBE_TOKENS, seed=0)
            batch.step()
        self.info["cache"] = describe_cache(batch.cache, _PROBE_TOKENS)

    def _find_end_tokens(self) -> set[int]:
        found: set[int] = set()
        for holder in (self._model.module.generation_config, self._config, self._tokenizer):
            value = getattr(holder, "eos_token_id", None)
            found.update([value] if isinstance(value, int) else value or ())
        return found

    def _clock_device(self) -> Any:
        """Of a model on several GPUs, the one that each step ends on: the new token goes back to the first layer's."""
        if self._gpus and self._model.device.type != "cuda":  # that layer is offloaded
            return torch.device("cuda", self._gpus[0])
        return self._model.device

    def _memory(self, read: Any) -> int | None:
        return sum(read(gpu) for gpu in self._gpus) if self._gpus else None

    def _synchronize(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)


def _range_modules(model: Any) -> None:
    for name, module in model.named_modules():
        if name:
            module.register_forward_pre_hook(lambda *_, label=f"module {name}": ranges.push(label))
            module.register_forward_hook(lambda *_: ranges.pop(), always_call=True)
