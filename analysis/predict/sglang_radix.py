"""SGLang's prefix cache: a tree of texts, which gives up whole leaves, the least recently used first."""

import heapq
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import itemgetter

from harness.analysis.predict.prefixes import TextPiece

_end_of = itemgetter(1)


@dataclass(slots=True, eq=False)
class RadixNode:
    """The blocks of a text from its parent's `end` to its own."""

    text: list[TextPiece]
    end: int
    parent: "RadixNode | None" = None  # None for the root, and once it is evicted
    used_at: int = 0
    locks: int = 0  # the running requests whose text has it
    children: dict[Hashable, "RadixNode"] = field(default_factory=dict)  # by the name of their first block


class RadixCache:
    def __init__(self) -> None:
        self.root = RadixNode([], 0)
        self.evictable_blocks = 0
        self._clock = itertools.count(1)
        self._leaves: list[tuple[int, int, RadixNode]] = []  # a heap by age, in which an entry may be out of date

    def match(self, text: list[TextPiece], most_blocks: int) -> RadixNode:
        """The node that ends with the cached blocks with which this text begins. Looking counts as a use."""
        node, now = self.root, next(self._clock)
        while node.end < most_blocks and (child := node.children.get(_name_at(text, node.end))):
            child.used_at = now
            self._offer(child)
            if (common := _common_blocks(text, child.text, node.end, min(child.end, most_blocks))) < child.end:
                return self._split(node, child, common)
            node = child
        return node

    def insert(self, text: list[TextPiece], blocks: int) -> tuple[RadixNode, int]:
        """Returns the node that ends with these first blocks of the text, and how many of them the tree had."""
        known = self.match(text, blocks)
        if known.end == blocks:
            return known, blocks
        leaf = known.children[_name_at(text, known.end)] = RadixNode(text, blocks, known, next(self._clock))
        self.evictable_blocks += blocks - known.end
        self._offer(leaf)
        return leaf, known.end

    def lock(self, node: RadixNode) -> None:
        while node.parent:
            if not node.locks:
                self.evictable_blocks -= node.end - node.parent.end
            node.locks += 1
            node = node.parent

    def unlock(self, node: RadixNode) -> None:
        while node.parent:
            node.locks -= 1
            if not node.locks:
                self.evictable_blocks += node.end - node.parent.end
                self._offer(node)
            node = node.parent

    def evict(self, blocks: int) -> int:
        """At least this many, if it can. Returns how many it did."""
        evicted = 0
        while evicted < blocks and self._leaves:
            used_at, _, node = heapq.heappop(self._leaves)
            if (parent := node.parent) and node.used_at == used_at and not (node.locks or node.children):
                del parent.children[_name_at(node.text, parent.end)]
                evicted += node.end - parent.end
                node.parent = None
                self._offer(parent)
        self.evictable_blocks -= evicted
        return evicted

    def _offer(self, node: RadixNode) -> None:
        if not (node.locks or node.children):
            heapq.heappush(self._leaves, (node.used_at, next(self._clock), node))

    def _split(self, parent: RadixNode, node: RadixNode, at: int) -> RadixNode:
        """Returns the front part."""
        head = RadixNode(node.text, at, parent, next(self._clock), node.locks, {_name_at(node.text, at): node})
        node.parent = parent.children[_name_at(node.text, parent.end)] = head
        return head


def _name_at(text: list[TextPiece], block: int) -> Hashable:
    return text[bisect_right(text, block, key=_end_of)].name


def _common_blocks(text: list[TextPiece], other: list[TextPiece], start: int, end: int) -> int:
    """Up to `end`, of two texts that agree up to `start`."""

    def differs(block: int) -> bool:
        return _name_at(text, block) != _name_at(other, block)

    return bisect_left(range(end), True, start, key=differs) if differs(end - 1) else end
