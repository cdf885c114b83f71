"""`enable()` with some of its savings taken out, to show what each one gains."""

import contextlib
from typing import Any
from unittest import mock

import torch

import grpojit.trl
from grpojit._attention import routes
from grpojit.trl import _losses
from grpojit.trl._sequences import Sequences

_init_sequences = Sequences.__init__


def _init_unrelated(sequences: Sequences, *arguments: Any) -> None:
    """Each row gets positions of its own, which changes only the rounding."""
    _init_sequences(sequences, *arguments)
    for batch in sequences._batch, sequences._on_host:
        positions = batch["position_ids"]
        shifts = torch.arange(len(positions), device=positions.device)
        batch["position_ids"] = positions + shifts[:, None]


# In the order in which they are put back, after the padding's.
_TAKEN_OUT: dict[str, Any] = {
    "sharing": (Sequences, "__init__", _init_unrelated),
    "skipping": (_losses, "learns_without_advantage", lambda _: True),
    "attention": (routes, "_is_native", lambda q, *_: q.is_cpu),
    "head": (grpojit.trl, "_enabled", None),
}
PARTS = ["padding", *_TAKEN_OUT]


def savings_up_to(part: str) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for later in PARTS[PARTS.index(part) + 1 :]:
        stack.enter_context(mock.patch.object(*_TAKEN_OUT[later]))
    return stack
