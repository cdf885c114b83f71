"""AsyncGRPO packs its own tree, and gathers each path's keys. Hopper's kernel needs no copies."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from grpojit import tree_attention
from grpojit._attention import routes

_ends: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()


def _subtree_ends(paths: Any) -> Tensor:
    """A token's subtree ends with the last segment that has the token on its path."""
    if paths not in _ends:
        ends = paths.cu_q[1:].repeat_interleave(paths.cu_k.diff(), output_size=len(paths.kv_index))
        _ends[paths] = ends.new_zeros(paths.n_tokens).scatter_reduce(
            0, paths.kv_index, ends, "amax"
        )
    return _ends[paths]


def _attend(trl: Any, module: Any, *arguments: Any, **options: Any) -> Any:
    dtype = trl.get_target_dtype(arguments[0], module) or arguments[0].dtype
    q, k, v = (each[0].transpose(0, 1).to(dtype) for each in arguments[:3])
    # With indices, a layer attends only to the keys that it has picked.
    is_plain = "tree_paths" in options and options.get("indices") is None
    if not (is_plain and routes.has_hopper_kernel(q, v)):
        return trl.tree_attention(module, *arguments, **options)
    output = tree_attention(
        q,
        k,
        v,
        _subtree_ends(options["tree_paths"]),
        scale=options.get("scaling"),
        window=options.get("sliding_window") or None,
        softcap=options.get("softcap") or None,
    )
    return output[None], None


@contextlib.contextmanager
def with_our_attention(trainer: Any) -> Iterator[None]:
    trl: Any = sys.modules.get("trl.trainer.async_grpo_trainer")
    if not hasattr(trl, "TREE_ATTENTION") or not isinstance(trainer, trl.AsyncGRPOTrainer):
        yield
        return
    AttentionInterface.register(trl.TREE_ATTENTION, functools.partial(_attend, trl))
    try:
        yield
    finally:
        trl.register_tree_attention()
