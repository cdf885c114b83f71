"""What the routes derive from a `subtree_ends` tensor, made once for all layers."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from grpojit._torch import calls

_Derived = TypeVar("_Derived")


class Scoring(NamedTuple):
    """The settings of one attention layer."""

    scale: float
    window: int | None
    softcap: float | None


class Tree:
    def __init__(self, subtree_ends: Tensor, stamp: object = None) -> None:
        # A copy, so that a backward sees the tree of its forward whatever the caller does next.
        self.ends = subtree_ends.clone()
        self.stamp = stamp
        self._derived: dict[object, Any] = {}

    def derive(self, make: Callable[..., _Derived], *arguments: object) -> _Derived:
        """`make(self, *arguments)`, which runs only the first time."""
        key = make, *arguments
        if key not in self._derived:
            self._derived[key] = make(self, *arguments)
        derived: _Derived = self._derived[key]
        return derived

    @functools.cached_property
    def index(self) -> Tensor:
        """For the library. A capture cannot wait for the check, so there a bad tree gives NaN."""
        settings = {"validate": not is_capturing(self.ends)}
        wanted = (("tree_index", torch.int32),)
        return calls.call("index_tree", {"subtree_ends": self.ends}, wanted, settings)[0]


def is_capturing(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


# By storage, since checkpointing hands a layer an alias of the caller's tensor.
_trees: weakref.WeakKeyDictionary[Any, Tree] = weakref.WeakKeyDictionary()


def tree_of(subtree_ends: Tensor, *, in_graph: bool = False) -> Tree:
    if is_capturing(subtree_ends):
        # A replay may find another tree in this memory, so the graph must derive its own.
        return Tree(subtree_ends)
    # Without a version, only the values can tell. On the CPU they cost nothing to compare.
    compares = subtree_ends.is_cpu or subtree_ends.is_inference()
    stamp = (
        subtree_ends.data_ptr(),
        subtree_ends.shape,
        subtree_ends.stride(),
        subtree_ends.dtype,
        None if compares else subtree_ends._version,
        subtree_ends.is_cuda and torch._C._cuda_getCurrentRawStream(subtree_ends.device.index),
    )
    storage = subtree_ends.untyped_storage()
    tree = _trees.get(storage)
    if tree is None or tree.stamp != stamp or (compares and not tree.ends.equal(subtree_ends)):
        tree = _trees[storage] = Tree(subtree_ends, stamp)
    elif in_graph and not compares:
        # Compiled code writes to its buffers without changing their versions.
        unchanged = (tree.ends == subtree_ends).all()
        torch._assert_async(unchanged, "subtree_ends was overwritten inside a compiled graph")
    return tree
