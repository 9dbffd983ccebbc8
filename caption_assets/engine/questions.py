"""Yes-or-no questions about a picture whose keys are in the cache.

They are laid out as a tree of tokens, so the words that they start with are computed once. One
pass answers them all, and nothing is written to the cache.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from caption_assets.engine.model import Prompt

_QUESTIONS_PER_TREE = 32  # a tree's attention grows with the square of its tokens


class Questions(NamedTuple):
    """What to ask once a sequence has ended."""

    # From its reply's tokens, to prompts that equal its own up to the picture's end. None asks
    # nothing and gives no supports.
    about: Callable[[list[int]], list[Prompt] | None]
    yes: tuple[int, ...]  # token ids
    no: tuple[int, ...]


@dataclass
class Tree:
    block_table: list[int]
    cached: int  # of the table's first tokens come before each question
    position: Tensor  # [axes], of the token after those
    tokens: list[int] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)  # each token's indices from the root on
    ends: list[int] = field(default_factory=list)  # the index of each question's last token


def shared_tokens(first: Prompt, others: list[Prompt]) -> int:
    """How many tokens they all start with, short of any one's last."""
    ids = first.token_ids
    count = min(len(ids), *(len(each.token_ids) - 1 for each in others))
    for each in others:
        if each.token_ids[:count] != ids[:count]:
            count = next(i for i in range(count) if each.token_ids[i] != ids[i])
    return count


def trees(cached: Prompt, block_table: list[int], prompts: list[Prompt]) -> Iterator[Tree]:
    """The prompts, in order, as branches from the one whose keys are in the table."""
    for start in range(0, len(prompts), _QUESTIONS_PER_TREE):
        some = prompts[start : start + _QUESTIONS_PER_TREE]
        shared = shared_tokens(cached, some)
        tree = Tree(block_table, shared, some[0].positions[shared])
        children: dict[tuple[int, int], int] = {}  # by parent and token
        for prompt in some:
            node = -1
            for token in prompt.token_ids[shared:]:
                parent, node = node, children.setdefault((node, token), len(tree.tokens))
                if node == len(tree.tokens):
                    tree.tokens.append(token)
                    tree.paths.append([*(tree.paths[parent] if parent >= 0 else ()), node])
            tree.ends.append(node)
        yield tree
