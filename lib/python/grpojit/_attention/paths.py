"""A tree's depths and ancestors in plain PyTorch, for the routes that gather keys."""

import torch
from torch import Tensor

from grpojit._attention.tree import Tree


class Paths:
    """Making it checks the tree, with one copy to the host."""

    def __init__(self, tree: Tree) -> None:
        self.count = count = len(tree.ends)
        self.tokens = tokens = torch.arange(count, device=tree.ends.device)
        ends = tree.ends.clamp(max=count).maximum(tokens + 1)
        # A token's ancestors are the earlier tokens, less those whose subtrees have ended.
        ended = tokens.new_zeros(count + 1).index_add_(0, ends, torch.ones_like(ends))
        self.depths = tokens - ended[:count].cumsum(0)
        self._keys, self._by_depth = (self.depths * count + tokens).sort()
        parents = self.ancestors(tokens, (self.depths - 1).clamp(min=0))
        is_bad = (ends != tree.ends) | (ends > ends[parents])
        self.host_ends, self.host_depths, faults = torch.stack(
            [tree.ends, self.depths, is_bad]
        ).cpu()
        if faults.any():
            token = int(faults.argmax())
            raise ValueError(
                f"subtree_ends[{token}] lies past the end of its parent's subtree;"
                " subtrees must nest"
                if token < self.host_ends[token] <= count
                else f"subtree_ends[{token}] is not above {token} and at most the number of tokens"
            )

    def ancestors(self, tokens: Tensor, depths: Tensor) -> Tensor:
        """A token's ancestor at some depth is the last token of that depth up to itself."""
        places = torch.searchsorted(self._keys, depths * self.count + tokens, right=True)
        return self._by_depth[places - 1]
