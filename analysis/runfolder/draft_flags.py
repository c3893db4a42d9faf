"""The arguments by which a command speculates, and how to shorten its drafts or drop them."""

from harness.analysis.runfolder.command import CommandArgument, EngineCommand


def draft_arguments(command: EngineCommand) -> list[CommandArgument]:
    return [argument for argument in command.arguments if argument.name in command.DRAFT_NAMES]


def draft_tokens_setting(command: EngineCommand) -> str:
    """Only vLLM's drafts are simulated, and so changed. It refuses the setting in both places."""
    return "spec_tokens" if "spec_tokens" in command.settings else "speculative_config.num_speculative_tokens"


def with_draft_tokens(command: EngineCommand, tokens: int) -> EngineCommand:
    if not tokens:
        return command.changed({argument.name: False for argument in draft_arguments(command)})
    return command.changed({draft_tokens_setting(command): tokens})
