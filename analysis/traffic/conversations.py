"""A conversation's requests as they are planned: the whole prompt of each turn, and which text it has."""

from collections.abc import Iterator
from typing import NamedTuple

from harness.analysis.traffic.lengths import Shape, Turn


class Piece(NamedTuple):
    """Text up to the token `end`. Requests with a piece of one name agree from their start to its lesser end."""

    name: int
    end: int


class Opening(NamedTuple):
    """A conversation, or an independent request."""

    time_s: float
    shape: Shape


class PlannedTurn(NamedTuple):
    turn: int  # from 1
    prompt_tokens: int  # with its history; 0 for a file's prompt
    output_tokens: int
    pieces: tuple[Piece, ...]  # all of it that another request may have: where a turn follows, its answer too
    think_s: float  # after the answer before it
    due_s: float  # the soonest, from the start of its conversation
    has_history: bool
    blocks: int = 0  # its first pieces, which other conversations may have too


def turns_of(shape: Shape) -> tuple[Turn, ...]:
    """The first among them."""
    return (Turn(shape, has_history=False), *shape.later)


def block_pieces(shape: Shape) -> tuple[Piece, ...]:
    """The start of its prompt, which other conversations may share."""
    pieces, name, start = [], 0, 0
    for block, end in zip(shape.blocks, shape.ends, strict=True):
        name = hash((name, block, start))
        pieces.append(Piece(name, min(end, shape.prompt_tokens or end)))
        start = end
    return tuple(pieces)


def planned_turns(shape: Shape, conversation: int) -> Iterator[PlannedTurn]:
    """An independent request is one turn. `conversation` is any number that no other of the load has."""
    turns = turns_of(shape)
    shared: tuple[Piece, ...] = ()
    own_name = history_tokens = 0
    for number, (new, think_s, due_s, has_history) in enumerate(turns, 1):
        if not has_history:
            shared, own_name, history_tokens = block_pieces(new), hash((-2, conversation, number, 0)), 0
        prompt_tokens = history_tokens + (new.prompt_tokens or 0)
        history_tokens = prompt_tokens + new.output_tokens
        is_continued = number < len(turns) and turns[number].has_history
        pieces = (*shared, Piece(own_name, history_tokens)) if has_history or is_continued else shared
        yield PlannedTurn(number, prompt_tokens, new.output_tokens, pieces, think_s, due_s, has_history, len(shared))


def context_tokens(shape: Shape) -> int:
    """Prompt, history and answer together, in its longest turn."""
    if not shape.later:
        return (shape.prompt_tokens or 0) + shape.output_tokens
    return max(turn.prompt_tokens + turn.output_tokens for turn in planned_turns(shape, 0))
