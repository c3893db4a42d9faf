"""Reads a run's prompt file or replay, and notes in its settings what they held."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness.analysis.base.errors import UsageError
from harness.analysis.runfolder.load import RecordedLoadSettings
from harness.analysis.traffic.lengths import ONE_TURN, Lengths
from harness.analysis.traffic.source import TrafficSource, traffic_source
from harness.config.promptdialogue import as_conversations, with_lengths
from harness.config.promptfile import PromptFile, read_prompts
from harness.load.settings import LoadSettings


class LoadInputs(NamedTuple):
    settings: LoadSettings  # with their defaults and digests
    prompt_file: PromptFile | None
    traffic: TrafficSource


def read_inputs(given: LoadSettings) -> LoadInputs:
    """Settings that already have a digest are those of a run that has begun, and its file must still match."""
    settings, file = given.with_defaults(), None
    if given.prompt_file:
        file = read_prompts(given.prompt_file, _requests_of_a_load(settings), given.prompt_fields)
        file = _in_turns(file, given)
        digest = _unchanged(file.digest(), given.prompt_digest, given.prompt_file, "prompts")
        settings = replace(settings, prompt_digest=digest)
        if given.output_tokens:
            file = _without_lengths(file)
        elif any(_lengths(file)):
            file = _with_lengths(file, settings.output_tokens[0].most)
            settings = replace(settings, output_tokens=(Lengths.spanning(_lengths(file)),), outputs_from_file=True)
    delays_s = [[turn.delay_s for turn in prompt.later] for prompt in file.prompts] if file else []
    traffic = traffic_source(settings, given_delays_s=delays_s if any(delays_s) else ())
    if given.replay and traffic.replay:
        digest = _unchanged(traffic.replay.digest, given.replay_digest, given.replay, "requests")
        settings = replace(settings, replay_digest=digest)
    return LoadInputs(settings, file, traffic)


def learn_files(recorded: RecordedLoadSettings, resumed: RecordedLoadSettings) -> None:
    """An older run did not record what its files held, so they are taken as they are."""
    if recorded["prompt_digest"] is None:
        recorded["prompt_digest"] = resumed["prompt_digest"]
    if recorded["replay_digest"] is None:
        recorded["replay_digest"], recorded["time_unit"] = resumed["replay_digest"], resumed["time_unit"]


def _requests_of_a_load(settings: LoadSettings) -> int:
    """Of the largest, as each begins with the first prompt. 0 where the server's speed decides."""
    limits = [settings.requests, settings.conversations]
    if settings.rates and settings.duration_s and not settings.find_capacity:
        limits.append(round(max(settings.rates) * settings.duration_s))
    return min(filter(None, limits), default=0)


def _in_turns(file: PromptFile, settings: LoadSettings) -> PromptFile:
    """With --turns 1 each entry is one request."""
    prompts = file.prompts
    if settings.turns != ONE_TURN:
        prompts = as_conversations(prompts, with_requests=settings.asks_for_conversations)
        if (settings.turns or settings.think_s) and not any(prompt.later for prompt in prompts):
            raise UsageError(
                f"No entry of {settings.prompt_file} has a second turn.",
                "Leave out --turns and --think-time, or give a file of conversations.",
            )
    return replace(file, prompts=prompts)


def _without_lengths(file: PromptFile) -> PromptFile:
    return replace(file, prompts=[with_lengths(prompt, lambda _: None) for prompt in file.prompts])


def _with_lengths(file: PromptFile, usual_tokens: int) -> PromptFile:
    return replace(file, prompts=[with_lengths(prompt, lambda own: own or usual_tokens) for prompt in file.prompts])


def _lengths(file: PromptFile) -> list[int]:
    return [turn.output_tokens for prompt in file.prompts for turn in (prompt, *prompt.later) if turn.output_tokens]


def _unchanged(digest: str, before: str | None, path: Path, what: str) -> str:
    if before not in (None, digest):
        raise UsageError(
            f"The run began with other {what} than those in {path}: the file, or how it is read, has changed.",
            "Put the file back and give no other options, or start a new run.",
        )
    return digest
