"""The conversations of a prompt file, as a load sends them: turn by turn, with the server's own answers between."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.config.promptentry import Prompt


def as_conversations(prompts: Sequence[Prompt], *, with_requests: bool) -> list[Prompt]:
    """Each is its first turn, with the `later` ones. A request that holds a history is one only `with_requests`."""
    conversations: list[list[Prompt]] = []
    sessions: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        if prompt.turns and (with_requests or not prompt.is_request):
            conversations.append(list(prompt.turns))
        elif prompt.session is None:
            conversations.append([prompt])
        elif prompt.session in sessions:
            sessions[prompt.session].append(prompt)
        else:
            conversations.append(sessions.setdefault(prompt.session, [prompt]))
    return [
        replace(first, messages=tuple(first.as_chat()), later=tuple(later)) if later else first
        for first, *later in conversations
    ]


def with_lengths(prompt: Prompt, length: Callable[[int | None], int | None]) -> Prompt:
    """The answer's length of each of its turns, changed by this function."""
    later = tuple(with_lengths(turn, length) for turn in prompt.later)
    return replace(prompt, output_tokens=length(prompt.output_tokens), later=later)
