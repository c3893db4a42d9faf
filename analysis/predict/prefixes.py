"""vLLM's prefix cache: which computed blocks a prompt can reuse, and which are evicted first.

Blocks are kept in stretches that share their holders and their age, so the cost does not grow with a prompt's length.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.analysis.traffic.conversations import Piece


class TextPiece(NamedTuple):
    """Blocks of a request, up to `end`. Two requests have the same `name` for them if their text agrees up to there."""

    name: Hashable
    end: int


@dataclass(slots=True, eq=False)
class BlockStretch:
    piece: Hashable  # None if no request can ask for these blocks again
    start: int
    end: int
    holders: int
    head: "BlockStretch | None" = None  # what was split from its front. Those who held it then hold both


class BlockHold(NamedTuple):
    """The blocks of a stretch that a request holds, or could."""

    stretch: BlockStretch
    start: int  # before the stretch's own, if that has been split since
    end: int


def in_blocks(pieces: Sequence[Piece], block_tokens: int) -> list[TextPiece]:
    """The full blocks of a text that others may share. A block belongs to the piece that has its last token."""
    return [TextPiece(name, end // block_tokens) for name, end in pieces]


class PrefixCache:
    def __init__(self) -> None:
        self.idle: OrderedDict[BlockStretch, None] = OrderedDict()  # held by nobody, with the next to be evicted first
        self._idle_blocks = 0
        self._stretches: dict[Hashable, list[BlockStretch]] = {}

    def evict_to(self, free_blocks: int) -> None:
        """Idle blocks count as free. So any beyond this many have been given out since, each stretch's tail first."""
        while (excess := self._idle_blocks - free_blocks) > 0:
            oldest = next(iter(self.idle))
            taken = min(excess, oldest.end - oldest.start)
            oldest.end -= taken
            self._idle_blocks -= taken
            if oldest.end == oldest.start:
                self._forget(oldest)

    def hits(self, pieces: list[TextPiece], most_blocks: int) -> list[BlockHold]:
        """The cached blocks with which this text begins."""
        found, at = list[BlockHold](), 0
        for name, piece_end in pieces:
            end = min(piece_end, most_blocks)
            while at < end:
                stretch = next((one for one in self._stretches.get(name, ()) if one.start <= at < one.end), None)
                if not stretch:
                    return found
                found.append(BlockHold(stretch, at, min(stretch.end, end)))
                at = found[-1].end
        return found

    def hold(self, hit: BlockHold) -> BlockHold:
        stretch = hit.stretch
        if stretch.start < hit.start:
            self._split(stretch, hit.start)
        if stretch.end > hit.end:
            stretch = self._split(stretch, hit.end)
        if not stretch.holders:
            del self.idle[stretch]
            self._idle_blocks -= stretch.end - stretch.start
        stretch.holders += 1
        return BlockHold(stretch, hit.start, hit.end)

    def publish(self, pieces: list[TextPiece], holds: list[BlockHold], computed_blocks: int) -> None:
        """Offer others the blocks that a request has computed beyond its `holds`, which gain them."""
        at = holds[-1].end if holds else 0
        for name, piece_end in pieces:
            if (end := min(piece_end, computed_blocks)) > at:
                stretch = BlockStretch(name, at, end, holders=1)
                self._stretches.setdefault(name, []).append(stretch)
                holds.append(BlockHold(stretch, at, end))
                at = end

    def release(self, holds: list[BlockHold], full_blocks: int) -> int:
        """A request gives up its blocks, from its last. Returns how many of them others still hold."""
        published = holds[-1].end if holds else 0
        if self.idle and full_blocks > published:  # these matter only by outlasting older ones
            self._make_idle(BlockStretch(None, published, full_blocks, holders=0))
        still_held = 0
        for hold in reversed(holds):
            stretch: BlockStretch | None = hold.stretch
            while stretch and stretch.start >= hold.start:
                stretch.holders -= 1
                if stretch.holders:
                    still_held += stretch.end - stretch.start
                else:
                    self._make_idle(stretch)
                stretch = stretch.head if stretch.start > hold.start else None
        return still_held

    def _make_idle(self, stretch: BlockStretch) -> None:
        """It takes in the rest of its text if that has just become idle, or else each turn would add a stretch."""
        rest = next(reversed(self.idle), None)
        if rest and (rest.piece, rest.start) == (stretch.piece, stretch.end) and self._are_hit_as_one(stretch, rest):
            self._forget(rest)
            self._idle_blocks -= rest.end - rest.start
            stretch.end = rest.end
        self.idle[stretch] = None
        self._idle_blocks += stretch.end - stretch.start

    def _are_hit_as_one(self, stretch: BlockStretch, rest: BlockStretch) -> bool:
        """Of blocks that were computed twice, the first copy is hit."""
        alike = self._stretches.get(stretch.piece)
        if not alike:
            return False
        at = alike.index(stretch)
        return alike[at + 1 : at + 2] == [rest] and all(one.end <= stretch.start for one in alike[:at])

    def _split(self, stretch: BlockStretch, at: int) -> BlockStretch:
        """Returns the front part."""
        head = BlockStretch(stretch.piece, stretch.start, at, stretch.holders, stretch.head)
        stretch.start, stretch.head = at, head
        alike = self._stretches[stretch.piece]
        alike.insert(alike.index(stretch), head)
        if not head.holders:
            self.idle[head] = None
        return head

    def _forget(self, stretch: BlockStretch) -> None:
        del self.idle[stretch]
        if stretch.piece is not None:
            self._stretches[stretch.piece].remove(stretch)
            if not self._stretches[stretch.piece]:
                del self._stretches[stretch.piece]
