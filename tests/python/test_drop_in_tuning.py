"""The drop-ins tune in the background."""

import pytest
import torch

from grpojit import liger, verl
from grpojit._native.schema import AUTOTUNE_MODES
from grpojit._torch import calls


@pytest.mark.parametrize(("variable", "mode"), [("", "background"), ("off", "default")])
def test_drop_ins_tune_in_the_background_unless_the_environment_says(monkeypatch, variable, mode):
    hidden, weight, logits = torch.randn(2, 3, 8), torch.randn(11, 8), torch.randn(2, 4, 11)
    ids, advantages = torch.randint(11, (2, 3)), torch.randn(2)
    verl.logprobs_from_logits(logits[:, 1:], ids)  # The runtime reads the environment now.
    monkeypatch.setenv("GRPOJIT_AUTOTUNE", variable)
    monkeypatch.setattr(calls, "_layouts", {})
    verl.logprobs_from_logits(logits[:, 1:], ids)
    verl.FusedLinearForPPO()(hidden, weight, ids)
    liger.triton_grpo_loss(logits, None, None, ids, advantages, beta=0)
    liger.LigerFusedLinearGRPOLoss(use_ref_model=False)(
        hidden, weight, ids, torch.ones_like(ids), advantages
    )
    modes = [AUTOTUNE_MODES[layout.options.autotune] for layout in calls._layouts.values()]
    assert modes == [mode] * 4
