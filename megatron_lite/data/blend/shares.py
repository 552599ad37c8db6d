"""Dividing samples by weight, in whole numbers."""

import functools
import heapq
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class _Fork(NamedTuple):
    left_weight: int
    weight: int
    left: "_Fork | str"
    right: "_Fork | str"

    def sent_left(self, samples: int) -> int:
        """How many of this fork's first `samples` go left: its share, rounded."""
        return (2 * samples * self.left_weight + self.weight) // (2 * self.weight)


# The weight, the least file key inside (which breaks ties), and the tree.
_Branch = tuple[int, str, _Fork | str]
# From a node to the root: the fork above it, whether it is that fork's left, and the fork's way.
_Way = tuple[_Fork, bool, "_Way"] | None


class ShareTree:
    """Says which file each sample comes from, with no index: a tree of corpora, then of files.

    Each fork is at most half a sample off. In a Huffman tree the weights above a leaf grow at least
    as the Fibonacci numbers do, so a corpus is off by at most (1 + 1 + 1/2 + 1/3 + 1/5 + ...) / 2,
    below 1.7 samples, in every prefix and for any weights.
    """

    def __init__(self, corpora: Iterable[Mapping[str, int]]) -> None:
        """Each corpus maps its files' keys to positive weights. Their order changes nothing."""
        branches = [
            _join([(weight, key, key) for key, weight in files.items()]) for files in corpora
        ]
        self._root = _join(branches)[2]

    def locate(self, sample: int) -> tuple[str, int]:
        """The sample's file, and how many samples that file gave before it."""
        node = self._root
        while isinstance(node, _Fork):
            before = node.sent_left(sample)
            if node.sent_left(sample + 1) > before:
                node, sample = node.left, before
            else:
                node, sample = node.right, sample - before
        return node, sample

    def sample_of(self, key: str, number: int) -> int:
        """The inverse of `locate`."""
        way = self._ways_up[key]
        while way is not None:
            fork, is_left, way = way
            middle = (2 * number + 1) * fork.weight
            if is_left:
                number = (middle - 1) // (2 * fork.left_weight)
            else:
                number = middle // (2 * (fork.weight - fork.left_weight))
        return number

    @functools.cached_property
    def _ways_up(self) -> dict[str, _Way]:
        ways = {}
        waiting: list[tuple[_Fork | str, _Way]] = [(self._root, None)]
        while waiting:
            node, way = waiting.pop()
            if isinstance(node, _Fork):
                waiting += [(node.left, (node, True, way)), (node.right, (node, False, way))]
            else:
                ways[node] = way
        return ways

    def counts(self, samples: int) -> dict[str, int]:
        """How many of the first `samples` each file gives."""
        counts = {}
        waiting = [(self._root, samples)]
        while waiting:
            node, count = waiting.pop()
            if isinstance(node, _Fork):
                left = node.sent_left(count)
                waiting += [(node.left, left), (node.right, count - left)]
            else:
                counts[node] = count
        return counts


def _join(branches: list[_Branch]) -> _Branch:
    heapq.heapify(branches)
    while len(branches) > 1:
        light, light_key, left = heapq.heappop(branches)
        heavy, heavy_key, right = heapq.heappop(branches)
        fork = _Fork(light, light + heavy, left, right)
        heapq.heappush(branches, (fork.weight, min(light_key, heavy_key), fork))
    return branches[0]
