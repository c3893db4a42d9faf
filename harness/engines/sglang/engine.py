"""Drives SGLang's offline API, one whole batch at a time. A batch of token ids reaches its scheduler as one message."""

import itertools
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.runfolder.manifest import limits_of
from harness.analysis.runfolder.produced import with_produced_tokens
from harness.analysis.runfolder.profile import Profile
from harness.analysis.runfolder.records import Generation, Repeat, Request
from harness.config import prompts
from harness.config.jobs import CellFailed, Job, OutOfMemory
from harness.config.models import resolve_model
from harness.engines import scheduled
from harness.engines.scheduled import JobWindow
from harness.engines.sglang.arguments import check_settings, engine_arguments
from harness.engines.sglang.inside.generation import ServedRequest
from harness.engines.sglang.inside.orders import RankResult
from harness.engines.sglang.layout import SGLANG
from harness.engines.sglang.processes import RunningEngine, SchedulerDied
from harness.engines.sizes import joined_ranks, total_bytes

_KEPT_TOKENS = 2  # of its longest sequence, which SGLang gives to no request


class SglangEngine:
    def __init__(self, profile: Profile) -> None:
        check_settings(profile)
        on_gpu = torch.cuda.is_available()
        self._profile, self._source = profile, resolve_model(profile.model, on_gpu=on_gpu)
        self._scratch = tempfile.TemporaryDirectory(prefix="harness-sglang-")
        self._arguments = engine_arguments(profile, self._source, Path(self._scratch.name), on_gpu=on_gpu)
        self._rids = map(str, itertools.count())
        began = time.perf_counter()
        self._start()
        self.info = joined_ranks([rank.engine for rank in self._engine.ranks], len(self._engine.ranks))
        self.info["load_s"], self.info["model"]["name"] = time.perf_counter() - began, self._source.name
        self._limits, speculation = limits_of(self.info), self.info["speculation"]
        self._draft_tokens = (speculation["draft_tokens"] or 0) if speculation else 0
        self._tokenizer = self._engine.tokenizer or prompts.ByteTokenizer()
        self.warnings = prompts.text_warnings(profile.scenarios, self._tokenizer)
        if doubt := SGLANG.doubt_about(self.info["versions"].get("sglang", "")):
            self.warnings.append(Notice(code="hook_failed", message=doubt))

    def generate(self, job: Job) -> Generation:
        window = self._plan(job)
        try:
            generation = self._generate(job, window)
        except SchedulerDied as error:
            raise self._after_death(job, error) from None
        if (warning := self._batch_warning(job, generation)) and warning not in self.warnings:
            self.warnings.append(warning)
        return generation

    def capture(self, on: bool) -> None:
        self._engine.ask("capture", on)

    def close(self) -> None:
        self._engine.stop()
        self._scratch.cleanup()

    def _start(self) -> None:
        self._engine = RunningEngine(self._arguments, self._source.name, Path(self._scratch.name))

    def _after_death(self, job: Job, error: SchedulerDied) -> HarnessError:
        """Any error in a step ends the scheduler. After a lack of memory, a new one serves the other cells."""
        if not scheduled.OUT_OF_MEMORY.search(error.quoted):
            return HarnessError(error.cause, error.remedy)  # the launcher imports no SGLang to read it
        self._engine.stop()
        self._start()
        return OutOfMemory(
            f"Out of memory at batch size {job.batch_size}.",
            "Lower sglang.mem_fraction_static, which leaves more room beside the KV cache, or use a smaller batch.",
        )

    def _plan(self, job: Job) -> JobWindow:
        limits, config = self._limits, self.info["model"]["config"] or {}
        vocabulary = (config.get("text_config") or config)["vocab_size"]
        ids = prompts.token_ids(job, self._profile.seed, vocabulary, self._tokenizer)
        needed = max(map(len, ids)) - job.skip_tokens + job.scenario.output_tokens
        for name, most in (("context_length", limits.longest_sequence), ("args.max_total_tokens", limits.cache_tokens)):
            if most and needed > most - _KEPT_TOKENS:
                raise CellFailed(
                    f"{job.scenario.name} needs {needed} tokens a request, and SGLang allows {most - _KEPT_TOKENS}.",
                    f"Shorten the prompt or the output, or raise sglang.{name} if the model and the memory allow it.",
                )
        prefill_steps = 1  # unless steps mix, all prompts are computed before any request decodes
        if limits.mixes_phases and limits.token_budget:
            prefill_steps = math.ceil(sum(map(len, ids)) / max(1, limits.token_budget - len(ids)))
        return scheduled.job_window(job, ids, prefill_steps, self._draft_tokens)

    def _generate(self, job: Job, window: JobWindow) -> Generation:
        rids = list(itertools.islice(self._rids, len(window.prompts)))
        self._engine.ask("begin", scheduled.worker_orders(job, window))
        start_ns = time.time_ns()
        outputs = self._engine.generate(input_ids=window.prompts, sampling_params=self._sampling(job, window), rid=rids)
        end_ns = time.time_ns()
        ranks: list[RankResult] = self._engine.ask("finish")
        _check_answers(job, window, outputs)
        if not ranks[0].steps:
            raise SGLANG.unknown("its steps do not pass through its scheduler's run_batch")

        steps = tuple(map(scheduled.step_record, zip(*(rank.steps for rank in ranks), strict=True)))
        served = [ranks[0].requests[rid] for rid in rids]
        requests = [_request_record(*pair, start_ns) for pair in zip(outputs, served, strict=True)]
        answers = [output["output_ids"] for output in outputs]
        counts_blocks = self._limits.block_tokens == 1 and not self._limits.prefix_caching
        repeat = Repeat(
            start_ns,
            max(end_ns, steps[-1].end_ns),
            torch_peak_allocated_bytes=total_bytes(rank.peak_allocated_bytes for rank in ranks),
            torch_peak_reserved_bytes=total_bytes(rank.peak_reserved_bytes for rank in ranks),
            kv_peak_blocks=max(step.context_tokens for step in steps) if counts_blocks else None,
            preemptions=sum(one.retractions for one in served),
            drafted_tokens=self._draft_tokens * sum(one.drafts for one in served) if self._draft_tokens else None,
            accepted_tokens=sum(one.accepted_tokens for one in served) if self._draft_tokens else None,
        )
        with_texts = scheduled.with_texts(requests, answers, job, self._profile.seed, self._tokenizer)
        # Its lengths never take an earlier step's drafts for accepted.
        return with_produced_tokens(Generation(repeat, with_texts, steps), overlaps=False)

    def _sampling(self, job: Job, window: JobWindow) -> dict[str, Any]:
        sampling = self._profile.sampling
        return {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_new_tokens": window.output_tokens,
            "ignore_eos": not sampling.stop_at_eos or job.decode_steps is not None,
        }

    def _batch_warning(self, job: Job, generation: Generation) -> Notice | None:
        """Whether SGLang could not keep the whole batch running."""
        cell, slots = job.cell.label, self._limits.slots
        is_fixed = self.info["options"]["max_total_tokens"]
        room = "sglang.args.max_total_tokens" if is_fixed else "sglang.mem_fraction_static"
        remedy = f"Use a smaller batch, or give the KV cache more room with {room}."
        if generation.repeat.preemptions:
            message = f"{cell}: the KV cache was full, so SGLang retracted requests and prefilled them again. {remedy}"
            return Notice(code="preempted", message=message)
        if not scheduled.some_waited(generation.steps):
            return None
        if slots and slots < job.batch_size:
            remedy = f"max_running_requests is {slots}: raise it to {job.batch_size}, or use a smaller batch."
        message = f"{cell}: some requests waited while others were decoded, so its steps are smaller. {remedy}"
        return Notice(code="partial_batch", message=message)


def _check_answers(job: Job, window: JobWindow, outputs: list[dict[str, Any]]) -> None:
    """SGLang gives up on a request, or shortens it to what its cache can hold, without raising."""
    for output in outputs:
        reason = output["meta_info"]["finish_reason"]
        is_cut = reason["type"] == "length" and len(output["output_ids"]) < window.output_tokens
        if is_cut or reason["type"] == "abort":
            said = str(reason.get("message") or "it does not fit the KV cache").rstrip(".")
            raise CellFailed(
                f"SGLang cut an answer of {job.scenario.name} short: {said}.", "Shorten the prompt or the output."
            )


def _request_record(output: dict[str, Any], served: ServedRequest, submitted_ns: int) -> Request:
    facts, count = output["meta_info"], len(output["output_ids"])
    return Request(
        prompt_tokens=facts["prompt_tokens"],
        output_tokens=count,
        ttft_ms=(served.first_ns - submitted_ns) / 1e6,
        tpot_ms=(served.last_ns - served.first_ns) / 1e6 / (count - 1) if count > 1 else None,
        e2e_ms=max(facts["e2e_latency"] * 1e3, (served.last_ns - submitted_ns) / 1e6),
        done_reason=facts["finish_reason"]["type"],
        cached_tokens=facts["cached_tokens"],
        output_digest=prompts.digest(output["output_ids"]),
    )
