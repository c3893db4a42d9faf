"""The arguments by which a vLLM command speculates, and how to shorten its drafts or drop them."""

from harness.analysis.runfolder.vllm_command import DRAFT_NAMES, CommandArgument, ServerCommand


def draft_arguments(command: ServerCommand) -> list[CommandArgument]:
    return [argument for argument in command.arguments if argument.name in DRAFT_NAMES]


def draft_tokens_setting(command: ServerCommand) -> str:
    """vLLM refuses it in both places."""
    return "spec_tokens" if "spec_tokens" in command.settings else "speculative_config.num_speculative_tokens"


def with_draft_tokens(command: ServerCommand, tokens: int) -> ServerCommand:
    if not tokens:
        return command.changed({argument.name: False for argument in draft_arguments(command)})
    return command.changed({draft_tokens_setting(command): tokens})
