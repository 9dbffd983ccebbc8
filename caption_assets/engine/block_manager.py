"""Hands out the KV cache's blocks, and lets sequences that start alike share them. No tensors."""

from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple


class Prefix(NamedTuple):
    """The first tokens of a prompt, by a digest of all that their keys and values depend on."""

    length: int
    digest: bytes


class Match(NamedTuple):
    """What the cache holds of a prompt."""

    tokens: int = 0
    blocks: tuple[int, ...] = ()  # whole ones, to share
    source: int | None = None  # holds the tokens after those, which must be copied out of it


class BlockManager:
    """A block is in use, idle (unused, but holding a known prefix) or free.

    Only whole blocks are shared, and they are never written again. A prefix that ends inside a
    block, as a picture usually does, is shared by a copy of that block.
    """

    def __init__(self, blocks: int, block_size: int, most_idle: int | None = None) -> None:
        self.blocks = blocks
        self.block_size = block_size
        self._most_idle = blocks if most_idle is None else most_idle
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        # A stack, so that on a CPU the memory of blocks that are not needed is never touched.
        self._free = list(reversed(range(blocks)))
        self._block_of: dict[bytes, int] = {}  # that holds a prefix's last token
        self._digests_in: dict[int, list[bytes]] = defaultdict(list)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def match(self, prefixes: list[Prefix]) -> Match:
        """The longest that is cached. `prefixes` rise in length, and include each block's end."""
        blocks: list[int] = []
        tokens, source = 0, None
        for length, digest in prefixes:
            block, whole = self._block_of.get(digest), length % self.block_size == 0
            if block is None:
                if whole:
                    break
            elif whole:
                blocks.append(block)
                tokens, source = length, None
            else:
                tokens, source = length, block
        return Match(tokens, tuple(blocks), source)

    def cost(self, match: Match, tokens: int) -> int:
        """By how much `allocate` would lower `available`."""
        return self.blocks_for(tokens) - sum(block in self._users for block in match.blocks)

    def allocate(self, match: Match, tokens: int) -> list[int]:
        """A new block table for so many tokens, which starts with the shared blocks.

        The match's source may be handed out again, so copy from it before anything is written.
        """
        if match.source is not None and match.source in self._idle:
            self._idle.move_to_end(match.source)
        for block in match.blocks:
            self._idle.pop(block, None)
            self._users[block] += 1
        table = list(match.blocks)
        self.grow(table, tokens)
        return table

    def grow(self, table: list[int], tokens: int) -> None:
        for _ in range(self.blocks_for(tokens) - len(table)):
            if not self._free:
                self._evict()
            table.append(block := self._free.pop())
            self._users[block] = 1

    def register(self, table: list[int], prefixes: list[Prefix]) -> None:
        """Offers prefixes to later sequences, once their keys and values are in the table."""
        for length, digest in prefixes:
            if digest not in self._block_of:
                self._block_of[digest] = block = table[(length - 1) // self.block_size]
                self._digests_in[block].append(digest)

    def release(self, table: list[int], keep: int = 0) -> None:
        """Shortens the table. Its last blocks are evicted first, as they need those before them."""
        while len(table) > keep:
            block = table.pop()
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._digests_in:
                    self._idle[block] = None
                else:
                    self._free.append(block)
        while len(self._idle) > self._most_idle:
            self._evict()

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        for digest in self._digests_in.pop(block):
            del self._block_of[digest]
        self._free.append(block)
