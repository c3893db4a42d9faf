"""What `--dry-run` prints, and what every run says of its files. It reads them, and sends nothing."""

import math
import shlex
import statistics
from collections.abc import Sequence

from harness.analysis.base.secrets import mask_command
from harness.analysis.base.text import listed, printable, shortened
from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.traffic.conversations import context_tokens
from harness.analysis.traffic.lengths import Lengths
from harness.analysis.traffic.replay import Replay
from harness.config.promptfile import PromptFile
from harness.load.address import ServerAddress
from harness.load.plan import Plan
from harness.load.prompts import ends_by_itself
from harness.load.server import ServerPlan
from harness.load.settings import LoadSettings

DRAWN_REPLAY = (
    "The replay is approximate: that watch has no steps, so times and lengths are drawn from its rates and histograms."
)


def preview_load(given: LoadSettings) -> list[str]:
    plan = Plan.of(given)
    settings = plan.settings
    lines = [*_server_lines(settings), *_length_lines(plan)]
    lines += [f"Load: {_describe(plan, load)}, after {settings.warmup} to warm up" for load in plan.first_loads()]
    if slo := settings.slo:
        limits = ", ".join(f"{name} {limit_ms:g} ms" for name, limit_ms in slo.limits_ms.items())
        lines.append(f"SLO: {limits}, for {100 * slo.share:g}% of requests")
    if settings.find_capacity:
        lines.append(f"Then: a search for the highest {'speed' if settings.replay else 'rate'} that meets the SLO")
    if settings.nsys:
        lines.append(f"Then: {settings.window_s:g} s under nsys at each load")
    return list(map(printable, lines))


def _server_lines(settings: LoadSettings) -> list[str]:
    if not settings.command:
        return [f"Server: {ServerAddress.parse(settings.url or '').api}"]
    server = ServerPlan.of(settings.command, settings.url)
    return [f"Start: {shlex.join(mask_command(server.command))}", f"Server: {ServerAddress.parse(server.url).api}"]


def file_lines(plan: Plan) -> list[str]:
    """How the replay or the prompt file was read, so that a misreading shows before the load begins."""
    if replay := plan.traffic.replay:
        return [printable(line) for line in _replay_lines(plan, replay)]
    if plan.prompt_file:
        return [printable(line) for line in _prompt_lines(plan, plan.prompt_file)]
    return []


def _length_lines(plan: Plan) -> list[str]:
    if plan.settings.calibrate:
        return ["Lengths: a calibration's, which are fitted to the engine's limits once it has started"]
    return file_lines(plan) or [
        f"Prompts: {_tokens(plan.settings.prompt_tokens, plan.settings.scale_prompts)}",
        _answer_line(plan),
        *_sharing_lines(plan.settings),
    ]


def _sharing_lines(settings: LoadSettings) -> list[str]:
    lines = []
    if settings.turns and settings.turns.most > 1 and not settings.prompt_file:
        lines.append(f"Conversations: {settings.turns} turns, each a prompt after the whole history")
    if settings.think_s:
        lines.append(f"Think time: {settings.think_s} s")
    if settings.shared_prefix:
        tokens = round(settings.shared_prefix * settings.scale_prompts)
        lines.append(f"Shared: {_counted(settings.prefixes or 1, 'system prompts')} of {tokens:,} tokens")
    return lines


def _replay_lines(plan: Plan, replay: Replay) -> list[str]:
    count, duration_s = replay.traffic.requests, replay.traffic.duration_s
    pace = f"in {_seconds(duration_s)}, {_rate(count / duration_s)} requests/s" if duration_s else "at once, in 0 s"
    if (begun := len(replay.traffic.numbers)) < count:
        pace = f"of {_counted(begun, 'conversations')}, which begin "
        pace += f"in {_seconds(duration_s)}, {_rate(begun / duration_s)} a second" if duration_s else "at once"
    if replay.time_unit and not (plan.settings.replay and plan.settings.replay.is_dir()):
        pace += f"; the file's times are read as {replay.time_unit}"
    if replay.time_column:
        pace += f"; arrivals are from the column {replay.time_column}"
    if plan.settings.speed != 1:
        pace += f", at {plan.settings.speed:g} times their speed"
    longest = plan.traffic.longest()
    assert longest
    lines = [
        f"Requests: those of {plan.settings.replay}, of up to {context_tokens(longest):,} tokens",
        f"Replay: {_counted(count, 'requests')} {pace}",
    ]
    if replay.is_drawn:
        lines.append(DRAWN_REPLAY)
    if replay.lengths_are_new is not None:
        lines.append(
            f"A later turn's length is read as {'its new text' if replay.lengths_are_new else 'its whole prompt'}"
        )
    return lines


def _prompt_lines(plan: Plan, file: PromptFile) -> list[str]:
    prompts = file.prompts
    words = _spread([len(prompt.text.split()) for prompt in prompts], "words")
    characters = _spread([len(prompt.text) for prompt in prompts], "characters")
    lines = [
        f"Prompts: {'' if file.is_whole else 'the first '}{len(prompts):,} from {plan.settings.prompt_file}",
        f"Their lengths: {words}, {characters}",
    ]
    most_turns = plan.settings.turns.most if plan.settings.turns else math.inf
    if turns := [int(min(1 + len(prompt.later), most_turns)) for prompt in prompts if prompt.later]:
        lines.append(f"Conversations, sent turn by turn: {len(turns):,}, of {_spread(turns, 'turns')}")
    if whole := sum(bool(prompt.turns) and prompt.is_request for prompt in prompts):
        lines.append(
            f"Sent as one request with their own history: {whole:,}; --turns or --conversations sends each turn"
        )
    if options := sorted({key for prompt in prompts for key in prompt.options}):
        lines.append(f"Sent with them: {_names(options)}")
    if unsent := file.unsent_characters():
        sizes = [f"{shortened(key, 24)} (up to {_counted(size, 'characters')})" for key, size in unsent.items()]
        lines.append(f"Not sent: {listed(sizes, 3)}")
    return [*lines, _answer_line(plan), *_sharing_lines(plan.settings)]


def _answer_line(plan: Plan) -> str:
    line = f"Answers: {_tokens(plan.settings.output_tokens, plan.settings.scale_outputs)}"
    if plan.settings.outputs_from_file:
        line += ", as the file asks"
    if free := sum(map(ends_by_itself, plan.prompts)):
        line += f"; only a limit for the {free:,} with tools, a format or a stop, which end by themselves"
    return line


def _names(keys: list[str]) -> str:
    return listed([shortened(key, 24) for key in keys], 6)


def _tokens(lengths: Sequence[Lengths], scale: float) -> str:
    return f"{', '.join(str(each.scaled(scale)) for each in lengths)} tokens"


def _counted(count: int, things: str) -> str:
    return f"{count:,} {things.removesuffix('s') if count == 1 else things}"


def _spread(counts: list[int], unit: str) -> str:
    if min(counts) == max(counts):
        return _counted(counts[0], unit)
    return f"{min(counts):,} to {max(counts):,} {unit} (median {statistics.median_low(counts):,})"


def _seconds(duration_s: float) -> str:
    return f"{duration_s:,.1f} s" if duration_s >= 1 else f"{duration_s:.2g} s"


def _rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 100 else f"{per_s:.3g}"


def _describe(plan: Plan, load: LoadEntry) -> str:
    traffic = plan.traffic.timed(load)
    is_counted = plan.settings.requests or plan.settings.conversations or not traffic.concurrency
    count = _counted(len(traffic.numbers), "conversations" if plan.has_turns else "requests")
    if not is_counted:
        return f"{load['name']}, for {_seconds(traffic.duration_s)}"
    return f"{load['name']}, {count}" + (f" in {_seconds(traffic.duration_s)}" if traffic.duration_s < math.inf else "")
