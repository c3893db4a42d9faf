"""What could shorten a step of a model that we run ourselves, with transformers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from harness.analysis.diagnosis.advice.setting import WORTH_TRYING, EngineSetting
from harness.analysis.diagnosis.advice.step_facts import StepFacts
from harness.analysis.schema.diagnosis import Advice

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile

_MODES_WITH_GRAPHS = ("reduce-overhead", "max-autotune")


def advise(facts: StepFacts) -> Iterator[Advice]:
    profile, kind = facts.context.profile, facts.context.kind
    if not (profile and kind and kind.own_model_loop):
        return
    if facts.is_decode:
        yield from _compiling(facts, profile)
        yield from _cudnn(facts, profile)
    if not profile.own_loop_settings and (facts.waiting_or_unfused or 0) >= WORTH_TRYING:
        setting = EngineSetting("engine", "vllm", key="engine")
        yield facts.advise_for_wait(setting, "vLLM fuses kernels and replays CUDA graphs.", facts.above_floor)


def _compiling(facts: StepFacts, profile: "Profile") -> Iterator[Advice]:
    if not all(scenario.use_cache for scenario in profile.scenarios):
        return
    if not profile.hf.compile:
        reason = "transformers launches each small kernel by itself."
        yield facts.advise_for_wait(EngineSetting("compile", True, key="hf.compile"), reason, facts.waiting_or_unfused)
    elif profile.hf.compile_mode not in _MODES_WITH_GRAPHS:
        setting = EngineSetting("compile_mode", "reduce-overhead", key="hf.compile_mode")
        reason = f"Compiling was not enough: compile mode {profile.hf.compile_mode} has no CUDA graphs."
        yield facts.advise_for_wait(setting, reason, facts.waiting_for_launches)


def _cudnn(facts: StepFacts, profile: "Profile") -> Iterator[Advice]:
    if not facts.step.row or profile.hf.compile or not profile.hf.cudnn_attention:
        return
    if any("cudnn" in kernel["name"] for kernel in facts.step.row["top_kernels"]):
        setting = EngineSetting("cudnn_attention", False, key="hf.cudnn_attention")
        yield facts.advise_for_wait(setting, "cuDNN attention may cost CPU time at each new length.", facts.waiting)
