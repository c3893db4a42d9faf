"""Which of vLLM's settings to try, from the limits that a load's recorded steps ran into."""

from collections.abc import Callable, Iterator, Sequence

from harness.analysis.base import numbers
from harness.analysis.cells.views import measured_rows
from harness.analysis.diagnosis.settings import MOST_MEMORY, WORTH_TRYING, graph_size, vllm_advice
from harness.analysis.runfolder.manifest import EngineInfo
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.diagnosis import Advice, Goal
from harness.analysis.schema.serving import Holdup, Load, LoadSteps
from harness.analysis.schema.summary import Summary

_Rule = Callable[[Load, LoadSteps, EngineInfo], Iterator[Advice]]


def advise_load(load: Load, engine: EngineInfo | None) -> list[Advice]:
    if not (engine and engine["name"] == "vllm" and load["steps"]) or load["client_limited"]:
        return []
    found = (advice for rule in _RULES for advice in rule(load, load["steps"], engine))
    return [advice for advice in found if (advice["max_gain"] or 0) >= WORTH_TRYING]


def best_first(advice: list[Advice], load: Load) -> list[Advice]:
    """What keeps the outputs comes first, then what helps the limit that most misses were over, then the most gain."""
    wanted = most_missed(load)
    return sorted(advice, key=lambda a: (a["alters_outputs"], wanted not in a["helps"], -(a["max_gain"] or 0)))


def suspect_phases(load: Load) -> tuple[Phase, ...]:
    """The steps that most misses have in common. A request that queues waits for the steps with a prompt."""
    if not (misses := load["misses"]):
        return ()
    if misses["cause"] == "decode" or (misses["cause"] in (None, "outside") and most_missed(load) == "tpot"):
        return ("decode",)
    return ("prefill", "mixed")


def from_window(summary: Summary, load: Load, known: Sequence[Advice]) -> list[Advice]:
    """What only the trace shows. A traced step does not bound the gain of a load, whose queue feeds back."""
    rows = [row for row in measured_rows(summary) if row["scenario"] == load["name"] and not load["client_limited"]]
    found = {each["code"]: each for row in rows if row["diagnosis"] for each in row["diagnosis"]["advice"]}
    taken = {*(each["code"] for each in known), *(("eager", "graph_mode", "graph_size") if load["steps"] else ())}
    return [
        {**each, "helps": [*each["helps"], "goodput"], "max_gain": None}
        for each in found.values()
        if each["code"] not in taken
    ]


def most_missed(load: Load) -> Goal | None:
    misses = load["misses"]
    if not misses or not (misses["ttft"] or misses["tpot"]):
        return None
    return "ttft" if misses["ttft"] >= misses["tpot"] else "tpot"


def _graphs(load: Load, steps: LoadSteps, engine: EngineInfo) -> Iterator[Advice]:
    held, tokens, options = steps["outside_graphs"], steps["outside_graphs_tokens"], engine["options"]
    if not (held and tokens):
        return
    largest = options.get("max_cudagraph_capture_size") or 0
    times = ""
    if steps["prompt_step_ms"] and steps["decode_step_ms"]:
        prompt, decode = (numbers.milliseconds(steps[name]).text for name in ("prompt_step_ms", "decode_step_ms"))
        times = f" A step with a prompt takes {prompt}, and one without {decode}."
    if options.get("enforce_eager"):
        yield _advice("eager", "enforce_eager", False, "Every step runs outside CUDA graphs.", held, load)
    elif options.get("cudagraph_mode") in ("NONE", "FULL_DECODE_ONLY"):
        which = "Every step runs" if options["cudagraph_mode"] == "NONE" else "Steps with a prompt run"
        reason = f"{which} outside CUDA graphs, since cudagraph_mode is {options['cudagraph_mode']}.{times}"
        yield _advice("graph_mode", "compilation_config.cudagraph_mode", "FULL_AND_PIECEWISE", reason, held, load)
    else:
        size = graph_size(tokens, largest, options.get("max_num_batched_tokens"))
        which = "Steps with a prompt" if steps["most_requests"] <= largest else "Large steps"
        reason = (
            f"{which} run outside CUDA graphs: {held['steps']:,} of {steps['steps']:,} steps held more than the "
            f"largest graph's {largest:,} tokens.{times}"
        )
        yield _advice("graph_size", "max_cudagraph_capture_size", size, reason, held, load)


def _slots(load: Load, steps: LoadSteps, engine: EngineInfo) -> Iterator[Advice]:
    if held := steps["slots_full"]:
        slots = engine["options"]["max_num_seqs"]
        reason = f"Requests queue for a slot: all {slots:,} were taken in {_of_steps(held, steps)}."
        yield _advice("slots", "max_num_seqs", 2 * slots, reason, held, load)


def _token_budget(load: Load, steps: LoadSteps, engine: EngineInfo) -> Iterator[Advice]:
    if held := steps["token_budget_full"]:
        budget = engine["options"]["max_num_batched_tokens"]
        reason = f"Prompts queue for room in a step: all {budget:,} tokens were taken in {_of_steps(held, steps)}."
        yield _advice("token_budget", "max_num_batched_tokens", 2 * budget, reason, held, load)


def _kv_cache(load: Load, steps: LoadSteps, engine: EngineInfo) -> Iterator[Advice]:
    if not (held := steps["kv_cache_full"]):
        return
    preempted = f", and requests were preempted {steps['preemptions']:,} times" if steps["preemptions"] else ""
    reason = f"The KV cache is short: it was full in {_of_steps(held, steps)}{preempted}."
    options, on_gpu = engine["options"], engine["device"] == "cuda"
    # Either of these fixes the cache's size, whatever share of the memory vLLM may use.
    if fixed := next(filter(options.get, ("num_gpu_blocks_override", "kv_cache_memory_bytes")), None):
        yield _advice("kv_cache", fixed, 2 * options[fixed], reason, held, load)
    elif on_gpu and (options.get("gpu_memory_utilization") or 1) < MOST_MEMORY:
        yield _advice("kv_cache", "gpu_memory_utilization", MOST_MEMORY, reason, held, load)
    if on_gpu and options.get("cache_dtype") == "auto":
        yield _advice("kv_cache_dtype", "kv_cache_dtype", "fp8", reason, held, load)


_RULES: tuple[_Rule, ...] = (_graphs, _slots, _token_budget, _kv_cache)


def _of_steps(held: Holdup, steps: LoadSteps) -> str:
    return f"{held['steps']:,} of {steps['steps']:,} steps"


def _advice(code: str, argument: str, value: str | float | bool, reason: str, held: Holdup, load: Load) -> Advice:
    gains: dict[Goal, float] = {"ttft": held["ttft_share"], "tpot": held["tpot_share"]}
    worth = [goal for goal, gain in gains.items() if gain >= WORTH_TRYING] or list(gains)
    helps = sorted(worth, key=lambda goal: (goal != most_missed(load), -gains[goal]))
    return vllm_advice(code, argument, value, reason, [*helps, "goodput"], gains[helps[0]])
