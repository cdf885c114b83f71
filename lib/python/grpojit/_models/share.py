"""`grpojit.share_prefixes`, which imports transformers only when it is called."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from grpojit._models.sharing import Sharing


def share_prefixes(model: nn.Module) -> Sharing:
    """Makes a transformers model compute each shared prefix of a batch once, and no padding.

    The model may be wrapped. A second call returns the same object. See docs/share-prefixes.md.
    """
    from grpojit._models.sharing import sharing_of

    sharing = sharing_of(model)
    sharing.paused = False
    return sharing
