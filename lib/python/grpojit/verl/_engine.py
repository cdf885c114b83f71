"""Chooses how a call of verl's FSDP engine runs: regrouped, on stock's micro-batches, or unshared.

All ranks make the same choice, and so the same collectives.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.utils.model import extract_multi_modal_inputs
from verl.workers.engine import BaseEngine, FSDPEngineWithLMHead

from grpojit._models.head import replaced
from grpojit._models.sharing import Sharing, sharing_of
from grpojit.verl._head import model_in, warn_once, why_not_fused
from grpojit.verl._losses import setting, why_not_a_sum
from grpojit.verl._ranks import gathered
from grpojit.verl._regrouped import Regrouped, score

_SHARING = "_grpojit_backbone_sharing"
_PASSED_BY = ("forward_step", "prepare_model_inputs", "prepare_model_outputs")


def _why_not_shared(engine: Any) -> str | None:
    kind = type(engine)
    if not isinstance(engine, FSDPEngineWithLMHead) or any(
        getattr(kind, name) is not getattr(FSDPEngineWithLMHead, name) for name in _PASSED_BY
    ):
        return f"{kind.__name__} has a forward of its own"
    if model_in(engine.module) is None:
        return "verl gives this model no fused forward"
    if engine.get_data_parallel_size() != torch.distributed.get_world_size():
        return "Ulysses splits each sequence over ranks"
    if engine.model_config.enable_activation_offload:
        return "activation offloading needs a backward after every forward"
    return None


def _why_logits(data: Any) -> str | None:
    if isinstance(data["temperature"], Tensor):
        return "each sequence has its own temperature"
    readers = "calculate_sum_pi_squared", "distillation_use_topk", "distillation_only"
    return next((f"{name} reads the logits" for name in readers if setting(data, name)), None)


def _is_plain_text(data: Any) -> bool:
    if extract_multi_modal_inputs(data.get("multi_modal_inputs", [])):
        return False
    lengths = data["input_ids"].offsets().diff().cpu()
    columns = torch.arange(lengths.sum()) - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    positions = data["position_ids"].values().cpu()
    return positions.shape[-1] == len(columns) and bool((positions == columns).all())


def _why_model_cannot_regroup(engine: Any, model: Any, sharing: Sharing) -> str | None:
    if why_not_fused(model, get_device_id()):
        return "its head cannot be fused"
    # A regrouped pass fits only as a tree, so the model is checked before it gets one.
    if not sharing.checked:
        with torch.no_grad():
            score(engine)
    if sharing.depends_on_width:
        return "its rotary scaling goes by a micro-batch's length"
    return sharing.why_not


def _why_not_regrouped(data: Any, loss_function: Any, trains: bool) -> str | None:
    if not _is_plain_text(data):
        return "it has images, or positions that do not count from 0"
    return _why_logits(data) or (why_not_a_sum(loss_function, data) if trains else None)


def _forward_backward_batch(
    engine: Any, shares: bool, data: Any, loss_function: Any, forward_only: bool = False
) -> Any:
    stock = super(FSDPEngineWithLMHead, engine).forward_backward_batch
    model, data, trains = model_in(engine.module), data.copy(), not forward_only
    if model is not None:
        tensordict_utils.assign_non_tensor(data, use_fused_kernels=not _why_logits(data))
    if not shares or _why_not_shared(engine):
        return stock(data, loss_function, forward_only)
    # To find it anew takes milliseconds, and a small update waits for the host.
    if _SHARING not in vars(model):
        setattr(model, _SHARING, sharing_of(model))
    sharing = getattr(model, _SHARING)
    with replaced(sharing, paused=False):
        reason = _why_model_cannot_regroup(engine, model, sharing)
        reason = reason or _why_not_regrouped(data, loss_function, trains)
        if reason := next(filter(None, gathered(engine.get_data_parallel_group(), reason)), None):
            # A model that cannot share has said so.
            if reason != sharing.why_not:
                warn_once(f"grpojit keeps verl's micro-batches, which share few prefixes: {reason}")
            return stock(data, loss_function, forward_only)
        # The first update is checked, in case other code has changed verl's loss.
        check = trains and not vars(engine).get("_grpojit_checked")
        output = Regrouped(engine, stock, data, loss_function, trains).run(sharing, check)
        if check:
            engine._grpojit_checked = True
        return output


def install(shares: bool) -> None:
    stock_train_batch = BaseEngine.train_batch

    @functools.wraps(stock_train_batch)
    def train_batch(engine: Any, *arguments: Any, **keywords: Any) -> Any:
        if shares and (reason := _why_not_shared(engine)):
            warn_once(f"grpojit shares no prefixes in this engine: {reason}")
        return stock_train_batch(engine, *arguments, **keywords)

    BaseEngine.train_batch = train_batch
    FSDPEngineWithLMHead.forward_backward_batch = functools.partialmethod(
        _forward_backward_batch, shares
    )
