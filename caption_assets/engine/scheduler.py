"""Decides which sequences the next step prefills or decodes. Holds no tensors."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from caption_assets.engine.block_manager import BlockManager, Match
from caption_assets.engine.model import Picture
from caption_assets.engine.questions import Tree
from caption_assets.engine.sequence import Sequence

_REMEMBERED_REPLIES = 512
_CACHED_TOKEN_COST = 1 / 8  # of a new one's activations: a prefill gathers its keys and values


@dataclass(frozen=True)
class Budget:
    sequences: int  # being decoded
    prefill_tokens: int  # in one prefill
    prefill_tiles: int  # image tiles in one prefill
    vision_patches: int  # in one pass of the vision tower
    lanes: int  # passes of the vision tower that run side by side
    window: int  # pictures that are taken from the loaders at one time
    refill: int  # the fewest new sequences that are worth a prefill
    cache_blocks: int
    ahead: int = 0  # pictures taken from the loaders while a prefill runs
    lookahead: bool = False  # a decode step is queued before the last one's tokens are read


class Scheduler:
    """A sequence waits, is prefilled, and then runs until it ends or is preempted.

    One that is preempted keeps its reply so far, and is prefilled again with that. One
    that has ended with questions keeps its prompt's blocks until they are asked.
    """

    def __init__(self, budget: Budget, blocks: BlockManager) -> None:
        self.budget = budget
        self.blocks = blocks
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # the oldest first
        self.asking: list[Sequence] = []
        self.preemptions = 0
        self._reply_lengths: deque[int] = deque(maxlen=_REMEMBERED_REPLIES)
        self._room: int | None = None  # kept between decode steps in which nothing ends

    def room(self) -> int:
        """How many more sequences could run. 0 while they are too few to be worth a prefill."""
        running, budget = len(self.running), self.budget
        if not running:
            return budget.sequences
        least = min(budget.refill, running)
        if self._room is None:
            self._room = budget.sequences - running
            if self._room >= least:
                spare = self._spare_blocks(self._likely_reply())
                self._room = min(self._room, spare * running // (self.blocks.blocks - spare))
        return self._room if self._room >= least else 0

    def schedule_prefill(self) -> list[Sequence]:
        """Gives blocks to the waiting sequences that fit one pass. One over a budget goes alone.

        Of those that share a look at a picture, the first computes it. The rest wait for the next
        pass, and find it in the cache.
        """
        budget, blocks, reply = self.budget, self.blocks, self._likely_reply()
        batch: list[Sequence] = []
        spare, tokens, tiles = self._spare_blocks(reply), 0.0, 0
        pictures: set[Picture] = set()
        looks: set[bytes | None] = set()
        for sequence in self.waiting:
            if len(self.running) + len(batch) >= budget.sequences:
                break
            if blocks.blocks_for(sequence.max_length) > blocks.blocks:
                break  # once it is first, the engine makes a larger cache
            match = blocks.match(sequence.prefixes)
            if match.tokens < sequence.prompt.bidirectional_prefix:
                match = Match()
            picture = sequence.prompt.picture if match.tokens < sequence.image_end else None
            if picture and sequence.look in looks:
                continue
            cost = blocks.cost(match, self._likely_length(sequence, reply))
            if cost > spare and (batch or self.running):
                break
            tokens += sequence.length - match.tokens + match.tokens * _CACHED_TOKEN_COST
            tiles += picture.tiles.shape[0] if picture and picture not in pictures else 0
            if batch and (tokens > budget.prefill_tokens or tiles > budget.prefill_tiles):
                break
            sequence.cached, sequence.block_table = match, blocks.allocate(match, sequence.length)
            batch.append(sequence)
            spare -= cost
            if picture:
                pictures.add(picture)
                looks.add(sequence.look)
        if batch:
            self.waiting = [sequence for sequence in self.waiting if not sequence.block_table]
            self.running += batch
            self._room = None
        return batch

    def schedule_decode(self) -> list[Sequence]:
        """All that run, each with a place for its latest token. The newest make way if need be."""
        blocks = self.blocks
        for sequence in self.running:
            if sequence.length > len(sequence.block_table) * blocks.block_size:
                while not blocks.available and sequence.block_table:
                    self.preempt(1)  # shortens the list, perhaps by this very sequence
                if sequence.block_table:
                    blocks.grow(sequence.block_table, sequence.length)
        return list(self.running)

    def schedule_after(self, batch: list[Sequence]) -> list[Sequence]:
        """For a lookahead: `batch`, each with a place for one more token, and then all others.

        Empty if the blocks are too few, as only `schedule_decode` preempts.
        """
        if not self.budget.lookahead:
            return []
        blocks, coming = self.blocks, set(batch)
        short = [
            (each.block_table, length)
            for each in self.running
            if (length := each.length + (each in coming))
            > len(each.block_table) * blocks.block_size
        ]
        if len(short) > blocks.available:
            return []
        for table, length in short:
            blocks.grow(table, length)
        return batch + [each for each in self.running if each not in coming]

    def postprocess(
        self, batch: list[Sequence], tokens: list[int], prefilled: bool
    ) -> list[Sequence]:
        """Gives each sequence its token. Returns those that have ended and have no questions."""
        finished, asking = [], len(self.asking)
        for sequence, token in zip(batch, tokens, strict=True):
            sequence.append(token)
            if prefilled and not sequence.error:  # an overflow may have spoilt its prefix too
                self.blocks.register(sequence.block_table, sequence.prefixes)
            if not sequence.finished:
                continue
            self._reply_lengths.append(len(sequence.output))
            if sequence.questions and not sequence.error:
                prompt_blocks = self.blocks.blocks_for(len(sequence.prompt.token_ids))
                self.blocks.release(sequence.block_table, keep=prompt_blocks)
                self.asking.append(sequence)
            else:
                self.blocks.release(sequence.block_table)
                finished.append(sequence)
        if finished or len(self.asking) > asking:
            self.running = [sequence for sequence in self.running if not sequence.finished]
            self._room = None
        return finished

    def must_ask(self) -> bool:
        """Whether enough have questions to be worth a pass, or their blocks may be needed."""
        running, asking = len(self.running), len(self.asking)
        return asking >= min(self.budget.refill, running) or self.blocks.available < running

    def passes(self, trees: list[Tree]) -> Iterator[list[Tree]]:
        """In order, as many as fit a prefill's budget. One over it goes alone."""
        batch, tokens = list[Tree](), 0.0
        for tree in trees:
            cost = len(tree.tokens) + tree.cached * _CACHED_TOKEN_COST
            if batch and tokens + cost > self.budget.prefill_tokens:
                yield batch
                batch, tokens = [], 0.0
            batch.append(tree)
            tokens += cost
        if batch:
            yield batch

    def end_asking(self) -> list[Sequence]:
        """Frees the blocks of those that had questions, and returns them."""
        asked, self.asking, self._room = self.asking, [], None
        for sequence in asked:
            self.blocks.release(sequence.block_table)
        return asked

    def preempt(self, count: int) -> None:
        """The newest sequences give up their blocks, and are the first to get new ones."""
        for _ in range(count):
            sequence = self.running.pop()
            self.blocks.release(sequence.block_table)
            self.waiting.insert(0, sequence)
        self.preemptions += count
        self._room = None

    def _likely_reply(self) -> int | None:
        """The length that nine replies in ten keep to. None while only the shortest have ended.

        Blocks are kept back for it, since a preempted picture may need the vision tower again.
        """
        lengths = self._reply_lengths
        if len(lengths) < max(4, min(len(self.running), _REMEMBERED_REPLIES)):
            return None
        return sorted(lengths)[len(lengths) * 9 // 10]

    @staticmethod
    def _likely_length(sequence: Sequence, reply: int | None) -> int:
        if reply is None:
            return sequence.max_length
        likely = max(len(sequence.prompt.token_ids) + reply, sequence.length + 1)
        return min(likely, sequence.max_length)

    def _spare_blocks(self, reply: int | None) -> int:
        """Those that the running sequences are not likely to need."""
        needed = self.blocks.blocks_for
        return self.blocks.available - sum(
            needed(self._likely_length(each, reply)) - len(each.block_table)
            for each in self.running
        )
