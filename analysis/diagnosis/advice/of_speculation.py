"""What to try where a load's speculation does not pay: shorter drafts, or none."""

from collections.abc import Iterator

from harness.analysis.diagnosis.advice.merge.own_form import in_own_form, speculation_flag
from harness.analysis.diagnosis.advice.setting import WORTH_TRYING, EngineSetting
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.runfolder.draft_flags import draft_tokens_setting
from harness.analysis.runfolder.vllm_command import ServerCommand
from harness.analysis.schema.diagnosis import Advice, Goal, SettingValue
from harness.analysis.schema.payoff import Payoff, PayoffChange
from harness.analysis.schema.serving import Load

DRAFT_TOKENS = "num_speculative_tokens"  # as a simulation takes it


def advise_speculation(load: Load, context: RunContext) -> Iterator[Advice]:
    speculation = load["speculation"]
    if not (speculation and (payoff := speculation["payoff"]) and payoff["time"] in ("costs", "too_close")):
        return
    reason = "Speculation does not pay." if payoff["time"] == "costs" else "Speculation may not pay."
    if payoff["time"] == "costs" and (_most_saved(payoff["e2e"]) or 0) >= WORTH_TRYING:
        yield _none(load, payoff, reason, context)
    if (tokens := speculation["draft_tokens"] or 0) > 1:
        shorter = _shorter(load, tokens // 2, reason, context)
        if shorter["predicted"] and shorter["predicted"]["is_gain"]:
            yield shorter


def _none(load: Load, payoff: Payoff, reason: str, context: RunContext) -> Advice:
    """Taking a flag away is no change that can be put at a command's end, so it has no `settings`."""
    wanted: dict[str, SettingValue] = {DRAFT_TOKENS: 0}
    if tokens := payoff["kept_graph_tokens"]:
        wanted["max_cudagraph_capture_size"] = tokens
        reason += f" That is against a server that keeps its graphs, by --max-cudagraph-capture-size {tokens}."
    helps: list[Goal] = ["tpot", "goodput"]
    if payoff["energy"] == "costs":
        helps.insert(1, "j_per_token")
    setting = EngineSetting("speculation", False, speculation_flag(context))
    advice = setting.advised(reason, helps, _most_saved(payoff["tpot"]), _most_saved(payoff["e2e"]))
    return context.with_effect(advice, load["name"], wanted) if context.with_effect else advice


def _shorter(load: Load, tokens: int, reason: str, context: RunContext) -> Advice:
    argument = draft_tokens_setting(ServerCommand(context.command, context.config_words))
    setting = EngineSetting("draft_tokens", tokens, argument=argument)
    advice = in_own_form(setting.advised(reason, ["tpot", "goodput"], None), context)
    return context.with_effect(advice, load["name"], {DRAFT_TOKENS: tokens}) if context.with_effect else advice


def _most_saved(change: PayoffChange | None) -> float | None:
    return change and max(1 - 1 / (1 + change["high"]), 0)
