"""What to try where a load's speculation does not pay: shorter drafts, or none."""

from collections.abc import Iterator

from harness.analysis.diagnosis.advice.merge.own_form import in_own_form, own_command
from harness.analysis.diagnosis.advice.setting import WORTH_TRYING, EngineSetting
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.runfolder.draft_flags import draft_arguments, draft_tokens_setting
from harness.analysis.schema.diagnosis import Advice, Goal, SettingValue
from harness.analysis.schema.payoff import Payoff, PayoffChange
from harness.analysis.schema.serving import Load

DRAFT_TOKENS = "num_speculative_tokens"  # as a simulation takes it


def advise_speculation(load: Load, context: RunContext) -> Iterator[Advice]:
    speculation = load["speculation"]
    if not (speculation and (payoff := speculation["payoff"]) and payoff["time"] in ("costs", "too_close")):
        return
    costs, none_held = payoff["time"] == "costs", speculation["accepted_tokens"] == 0
    reason = "Speculation does not pay." if costs else "Speculation may not pay."
    if none_held:  # however wide the prediction's interval
        reason = "No drafted token was accepted."
    if (costs or none_held) and (_most_saved(payoff["e2e"]) or 0) >= WORTH_TRYING:
        yield _none(load, payoff, reason, context)
    if (tokens := speculation["draft_tokens"] or 0) > 1 and draft_arguments(own_command(context)):
        shorter = _shorter(load, tokens // 2, reason, context)
        if shorter["predicted"] and shorter["predicted"]["is_gain"]:
            yield shorter


def _none(load: Load, payoff: Payoff, reason: str, context: RunContext) -> Advice:
    """It has no `settings` where the command does not show its speculation, as a script's does not."""
    flags = {argument.name: argument.flag for argument in draft_arguments(own_command(context))}
    graphs: dict[str, SettingValue] = {}
    if tokens := payoff["kept_graph_tokens"]:
        graphs["max_cudagraph_capture_size"] = tokens
        reason += f" That is against a server that keeps its graphs, by --max-cudagraph-capture-size {tokens}."
    helps: list[Goal] = ["tpot", "goodput"]
    if payoff["energy"] == "costs":
        helps.insert(1, "j_per_token")
    setting = EngineSetting("speculation", False, " and ".join(flags.values()) or "--speculative-config")
    advice = setting.advised(reason, helps, _most_saved(payoff["tpot"]), _most_saved(payoff["e2e"]))
    if flags:
        advice["settings"] = {**dict.fromkeys(flags, False), **graphs}
    return context.with_effect(advice, load["name"], {DRAFT_TOKENS: 0, **graphs}) if context.with_effect else advice


def _shorter(load: Load, tokens: int, reason: str, context: RunContext) -> Advice:
    argument = draft_tokens_setting(own_command(context))
    setting = EngineSetting("draft_tokens", tokens, argument=argument)
    advice = in_own_form(setting.advised(reason, ["tpot", "goodput"], None), context)
    return context.with_effect(advice, load["name"], {DRAFT_TOKENS: tokens}) if context.with_effect else advice


def _most_saved(change: PayoffChange | None) -> float | None:
    return change and max(1 - 1 / (1 + change["high"]), 0)
