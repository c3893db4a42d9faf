"""The conversations in a replay file: rows that have one `session_id`, or that name their `parent_chat_id`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from harness.analysis.traffic.conversations import Opening
from harness.analysis.traffic.lengths import Shape, Turn

SESSION_KEYS = ("sessionid", "conversationid")
_TOTALS = re.compile(r"(.* |sub)?totals?:?|sum|average", re.IGNORECASE)
_WORDS = re.compile(r"\D{2,}")


class Link(NamedTuple):
    """A row's place in its conversation. In a session, the two names are the same."""

    name: str
    follows: str
    delay_s: float = 0.0
    has_time: bool = True


class LinkedRequest(NamedTuple):
    time_s: float
    shape: Shape
    link: Link | None


@dataclass
class _Conversation:
    turns: list[LinkedRequest]
    forked_at: int = 0  # its last turn that another conversation goes on from


def names_in(row: Mapping[str, Any]) -> tuple[str, str] | None:
    """Its own, and that of the row which it follows. None for an independent request."""
    if "parentchatid" in row and "chatid" in row:
        return _name(row["chatid"]), _name(row["parentchatid"])
    for key in SESSION_KEYS:
        if name := _name(row.get(key)):
            return name, name
    return None


def _name(cell: object) -> str:
    """pandas writes the id 7 as 7.0 in a column that has gaps."""
    name = "" if cell is None else str(cell).strip().removesuffix(".0")
    return "" if name.lower() in ("nan", "null", "none") else name


def is_of_totals(name: str, *, is_sum: bool) -> bool:
    """By a spreadsheet's name for such a row or, in any language, by words beside the sums of the rows above."""
    return bool(_TOTALS.fullmatch(name) or (is_sum and _WORDS.fullmatch(name)))


def past_failures(link: Link | None, failed: Mapping[str, str]) -> Link | None:
    """A row that follows a failed one goes on from the row before that."""
    seen = set()
    while link and link.follows in failed and link.follows not in seen:
        seen.add(link.follows)
        link = link._replace(follows=failed[link.follows])
    return link


def in_conversations(requests: Iterable[LinkedRequest], *, may_be_new: bool) -> tuple[list[Opening], bool | None]:
    """From requests in order of time. Also whether a later turn's length is only its new text, as AIPerf's is.

    Its `hash_ids` show that it is not, if they begin as those of the turn before.
    """
    conversations = _grouped(requests)
    pairs = [(one.shape, after.shape) for each in conversations for one, after in pairwise(each.turns)]
    are_new = may_be_new and not any(one.blocks and one.blocks[:1] == after.blocks[:1] for one, after in pairs)
    openings = [Opening(each.turns[0].time_s, _shape(each, are_new=are_new)) for each in conversations]
    return openings, are_new if pairs else None


def _grouped(requests: Iterable[LinkedRequest]) -> list[_Conversation]:
    """A second request that follows the same one, as where an answer is made again, begins a conversation."""
    conversations: list[_Conversation] = []
    places: dict[str, tuple[_Conversation, int]] = {}
    for request in requests:
        before, place = places.get(request.link.follows, (None, 0)) if request.link else (None, 0)
        if before and place == len(before.turns) - 1:
            own = before
        else:
            conversations.append(own := _Conversation([]))
            if before:
                before.forked_at = max(before.forked_at, place)
        if request.link and request.link.name:
            places[request.link.name] = own, len(own.turns)
        own.turns.append(request)
    return conversations


def _shape(conversation: _Conversation, *, are_new: bool) -> Shape:
    first, *rest = conversation.turns
    shapes = [turn.shape for turn in conversation.turns]
    new_tokens = [shape.prompt_tokens for shape in shapes[1:]] if are_new else _added(shapes, conversation.forked_at)
    later = []
    for (time_s, shape, link), tokens in zip(rest, new_tokens, strict=True):
        assert link
        due_s = time_s - first.time_s if link.has_time else 0.0
        later.append(Turn(Shape(tokens, shape.output_tokens) if tokens else shape, link.delay_s, due_s, bool(tokens)))
    return first.shape._replace(later=tuple(later))


def _added(shapes: Sequence[Shape], forked_at: int) -> list[int | None]:
    """What each later turn adds to its history. None for one that is made of its blocks instead.

    Only so can a turn that drops some of the history, or another conversation, begin with the same text.
    """
    added = [_added_to(before, shape) for before, shape in pairwise(shapes)]
    by_blocks = [turn for turn, tokens in enumerate(added, 1) if not tokens and shapes[turn].blocks]
    until = max((forked_at if shapes[forked_at].blocks else 0, *by_blocks))
    return [*[None] * until, *added[until:]]


def _added_to(before: Shape, shape: Shape) -> int | None:
    tokens = (shape.prompt_tokens or 0) - (before.prompt_tokens or 0) - before.output_tokens
    whole_blocks = before.blocks[:-1] or before.blocks[: (before.prompt_tokens or 0) // shape.block_tokens]
    return tokens if tokens > 0 and shape.blocks[: len(whole_blocks)] == whole_blocks else None
