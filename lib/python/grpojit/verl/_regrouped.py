"""The results of stock's micro-batches, from passes that hold other sequences, of any rank.

No weight changes within a mini-batch, so it does not matter where or when a sequence runs. Each
pass takes verl's loss on its own sequences. Their scores then go back to the ranks that own them,
where verl's loss runs on stock's micro-batches, to report what stock reports.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id, get_device_name
from verl.workers.engine.utils import postprocess_batch_func

from grpojit import prefix_tree
from grpojit._models.head import replaced
from grpojit._models.sharing import Sharing
from grpojit.verl import _rounds
from grpojit.verl._losses import OUTPUTS, Evaluated, Fields, Loss, setting
from grpojit.verl._ranks import exchanged, gathered
from grpojit.verl._rounds import Rounds, Rows

_NUMBER = "grpojit_number"


class _Row(NamedTuple):
    ids: Any
    # verl gives a sequence's last position the first id of the next as its target.
    last_target: int
    fields: Fields
    # The positions whose scores are wanted, and those among them that predict the response.
    scored: slice
    response: slice


class _Result(NamedTuple):
    scores: Any  # [outputs, scored positions]
    gradient: Any  # [differentiated outputs, response], or None


# It makes a rank with no work meet the others' collectives.
_IDLE = _Row(np.zeros(2, np.int64), 0, {}, slice(0, 1), slice(0))


def score(engine: Any, rows: Sequence[_Row] = (_IDLE,), temperature: float = 1.0) -> list[Tensor]:
    """The log-probs and the entropies of the scored positions, end to end."""
    lengths = np.array([len(row.ids) for row in rows])
    live = np.arange(lengths.max()) < lengths[:, None]
    ids, targets = np.zeros((2, *live.shape), np.int64)
    wanted = np.zeros_like(live)
    for line, row in enumerate(rows):
        ids[line, : len(row.ids)] = row.ids
        targets[line, : len(row.ids)] = np.append(row.ids[1:], row.last_target)
        wanted[line, row.scored] = True
    # The head too takes a shared position once, for each target that follows it.
    nodes = prefix_tree(torch.from_numpy(ids), torch.from_numpy(live)).rows.numpy()
    pairs = nodes[wanted] << 32 | targets[wanted]
    _, firsts, copies = np.unique(pairs, return_index=True, return_inverse=True)
    hidden_at = np.zeros_like(live)
    hidden_at.flat[np.flatnonzero(wanted)[firsts]] = True
    places = np.argsort(np.argsort(firsts))[copies]

    ids, mask, targets, hidden_at, places = (
        torch.from_numpy(each).to(get_device_id())
        for each in (ids, live, targets[hidden_at][None], hidden_at, places)
    )
    dtype = engine._autocast_dtype
    with torch.autocast(get_device_name(), dtype, enabled=dtype != torch.float32):
        output = engine.module(
            input_ids=ids,
            attention_mask=mask,
            hidden_at=hidden_at,
            shift_labels=targets,
            temperature=temperature,
            use_cache=False,
            return_dict=True,
        )
    return [output.log_probs[0][places], output.entropy[0][places]]


def _stock_micro_batches(engine: Any, stock: Callable[..., Any], data: Any) -> list[Rows]:
    """Also gives `data` the counts of the whole mini-batch, as verl does."""
    batches = []

    def note(batch: Any, **_: Any) -> tuple[None, dict[str, Any]]:
        batches.append(batch[_NUMBER].tolist())
        return None, {}

    # It takes milliseconds to cut each nested tensor.
    nested = {name for name, value in data.items() if getattr(value, "is_nested", False)}
    slim = data.exclude(*nested - {"input_ids", "loss_mask"})
    slim[_NUMBER] = torch.arange(len(data))
    with replaced(engine, forward_step=note):
        stock(slim, None, forward_only=True)
    counts = {name: slim[name] for name in ("batch_num_tokens", "dp_size", "sp_size")}
    tensordict_utils.assign_non_tensor(data, **counts)
    return batches


class Regrouped:
    """One call of the engine. The sequences of all ranks are numbered one after another."""

    def __init__(
        self, engine: Any, stock: Callable[..., Any], data: Any, loss_function: Any, trains: bool
    ) -> None:
        self._engine, self._data, self._loss_function = engine, data, loss_function
        self._group = engine.get_data_parallel_group()
        self._batches = _stock_micro_batches(engine, stock, data)
        self._loss = Loss(loss_function, data, self._group) if trains else None
        self._outputs = OUTPUTS[: 1 + bool(setting(data, "calculate_entropy"))]
        self._returns_output = not trains or setting(data, "return_model_output")
        self._own = self._own_rows()

    def run(self, sharing: Sharing, check: bool) -> Any:
        """`check` compares the gradient with the one that stock's micro-batches give."""
        group, before = self._group, sharing.tokens_computed
        owners, tokens, scored, trained = self._plan(sharing.unpacks)
        first = owners.index(group.rank())
        runners = {
            number: rank
            for each in scored + trained
            for rank, piece in enumerate(each)
            for number in piece
        }
        own = dict(enumerate(self._own, first))
        rows = self._sent(own, runners)
        results = self._passes(rows, scored, trained, check)
        results = self._sent(results, owners)
        output = self._stock_output([results[number] for number in own], check)
        if self._loss:
            # verl reports the mean over the ranks.
            share = (sharing.tokens_computed - before) * group.size() / tokens
            output["metrics"]["grpojit/computed_tokens"] = [share]
        return output

    def _own_rows(self) -> list[_Row]:
        nested = self._data["input_ids"]
        sequences = np.split(nested.values().long().cpu().numpy(), nested.offsets()[1:-1].tolist())
        all_fields = Loss.fields_of(self._data) if self._loss else [{} for _ in sequences]
        after = {a: b for rows in self._batches for a, b in zip(rows, rows[1:] + rows[:1])}
        rows = []
        for number, (ids, fields) in enumerate(zip(sequences, all_fields, strict=True)):
            length = len(fields.get("advantages", ()))
            response = slice(len(ids) - 1 - length, len(ids) - 1)
            spans = slice(0, len(ids)), response
            spans = spans if self._returns_output else (response, slice(0, length))
            rows.append(_Row(ids, int(sequences[after[number]][0]), fields, *spans))
        return rows

    def _max_tokens(self) -> int:
        """What verl was told may fit, or else what its largest micro-batch holds."""
        if setting(self._data, "use_dynamic_bsz", True):
            return int(self._data["max_token_len_per_gpu"])
        packed = setting(self._data, "use_remove_padding", True)
        lengths = ([len(self._own[row].ids) for row in rows] for rows in self._batches)
        return max(sum(each) if packed else max(each) * len(each) for each in lengths)

    def _plan(self, unpacks: bool) -> tuple[list[int], int, Rounds, Rounds]:
        """Each sequence's owner, all their tokens, and the rounds without and with a backward."""
        lengths = [len(row.ids) for row in self._own]
        sizes = np.array(gathered(self._group, (max(lengths), self._max_tokens(), sum(lengths))))
        longest, max_tokens, _ = sizes.max(0).tolist()
        block = _rounds.block_for(longest)
        summaries = [
            (_rounds.sketch(row.ids, block), bool(self._loss and self._loss.learns(row.fields)))
            for row in self._own
        ]
        ranks = gathered(self._group, (summaries, self._batches))
        sketches, learns = zip(*(summary for summaries, _ in ranks for summary in summaries))
        owners = [rank for rank, (summaries, _) in enumerate(ranks) for _ in summaries]
        firsts = itertools.accumulate((len(summaries) for summaries, _ in ranks), initial=0)
        by_rank = [
            [[first + row for row in rows] for rows in batches]
            for first, (_, batches) in zip(firsts, ranks)
        ]
        stock = [list(each) for each in itertools.zip_longest(*by_rank, fillvalue=[])]
        # A recurrent layer runs on the padded sequences.
        max_rows = max(max_tokens // longest, 1) if unpacks else len(owners)
        dealer = _rounds.Dealer(sketches, block, len(ranks), max_tokens, max_rows)
        scored = dealer.deal([number for number, does in enumerate(learns) if not does], stock)
        trained = dealer.deal([number for number, does in enumerate(learns) if does], stock)
        if self._loss and not trained:
            # Even with nothing to learn, a backward gives the optimizer its zeros.
            trained = [[[] for _ in ranks]]
        return owners, int(sizes[:, 2].sum()), scored, trained

    def _sent(self, things: dict[int, Any], rank_of: Any) -> dict[int, Any]:
        parcels: list[dict[int, Any]] = [{} for _ in range(self._group.size())]
        for number, thing in things.items():
            parcels[rank_of[number]][number] = thing
        return exchanged(self._group, parcels)

    def _passes(
        self, rows: dict[int, _Row], scored: Rounds, trained: Rounds, keeps_gradient: bool
    ) -> dict[int, _Result]:
        engine, rank, temperature = self._engine, self._group.rank(), self._data["temperature"]
        done: list[tuple[Rows, Tensor, Tensor | None]] = []
        # The last pass has a backward, after which FSDP expects the optimizer's step.
        for index, each in enumerate(scored + trained, 1 - len(scored)):
            piece, learns, gradient = [rows[number] for number in each[rank]], index > 0, None
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(learns))
                if learns:
                    is_last = index == len(trained)
                    stack.enter_context(engine._gradient_sync_context(is_last_micro_batch=is_last))
                scores = score(engine, piece or [_IDLE], temperature)
                kept = torch.stack(scores[: len(self._outputs)]).detach()
                if learns:
                    gradient = self._backward(piece, scores, kept)
            if piece:
                done.append((each[rank], kept, gradient if keeps_gradient else None))

        results: dict[int, _Result] = {}
        for numbers, kept, gradient in done:
            parts = _split(kept, [rows[number].scored for number in numbers])
            gradients = _split(gradient, [rows[number].response for number in numbers])
            results.update(zip(numbers, map(_Result, parts, gradients)))
        return results

    def _backward(self, rows: list[_Row], scores: list[Tensor], kept: Tensor) -> Tensor | None:
        gradient, surrogate = None, scores[0].sum() * 0
        if rows and self._loss:
            if self._returns_output:
                places = torch.from_numpy(_response_places(rows))
                scores, kept = [each[places] for each in scores], kept[:, places]
            gradient = self._loss([row.fields for row in rows], kept, differentiate=True).gradient
            surrogate = sum((slope * each).sum() for slope, each in zip(gradient, scores))
        scaler = self._engine.scaler
        (surrogate if scaler is None else scaler.scale(surrogate)).backward()
        return gradient

    def _stock_output(self, results: list[_Result], check: bool) -> Any:
        outputs, errors = [], np.zeros(2)
        for rows in self._batches:
            loss, metrics, gradient = self._stock_loss(rows, results, check)
            outputs.append({"loss": float(loss.detach()), "metrics": metrics})
            if gradient is not None:
                parts = _split(gradient, [self._own[row].response for row in rows])
                for row, part in zip(rows, parts):
                    sent = 0 if results[row].gradient is None else results[row].gradient
                    errors += np.square(part - sent).sum(), np.square(part).sum()
        if check and any(gathered(self._group, errors[0] > 1e-6 * errors[1])):
            raise RuntimeError(
                "grpojit regrouped this mini-batch's sequences, and verl's loss then gave another"
                " gradient, so it is not the loss that grpojit knows. No weight was changed by it."
                " Set GRPOJIT_VERL_SHARE_PREFIXES=0"
            )
        output = postprocess_batch_func(output_lst=outputs, indices=None, data=self._data)
        if self._returns_output:
            output["model_output"] = self._model_output(results, self._data)
        return output

    def _stock_loss(self, rows: Rows, results: list[_Result], differentiate: bool) -> Evaluated:
        """Of one of stock's micro-batches."""
        if self._loss:
            responses = [results[row].scores[:, self._own[row].response] for row in rows]
            scores = torch.from_numpy(np.concatenate(responses, axis=1)).to(get_device_id())
            return self._loss([self._own[row].fields for row in rows], scores, differentiate)
        if self._loss_function is None:
            return Evaluated(torch.ones(()), {}, None)
        batch = tensordict_utils.index_select_tensor_dict(self._data, rows).to(get_device_id())
        output = self._model_output([results[row] for row in rows], batch)
        loss, metrics = self._loss_function(model_output=output, data=batch, dp_group=self._group)
        return Evaluated(loss, metrics, None)

    def _model_output(self, results: list[_Result], batch: Any) -> dict[str, Tensor]:
        scores = np.concatenate([result.scores for result in results], axis=1)
        offsets = batch["input_ids"].offsets().to(get_device_id())
        return {
            name: torch.nested.nested_tensor_from_jagged(
                torch.tensor(values, device=offsets.device), offsets
            )
            for name, values in zip(self._outputs, scores)
        }


def _split(values: Tensor | None, spans: list[slice]) -> list[Any]:
    if values is None:
        return [None] * len(spans)
    ends = np.cumsum([span.stop - span.start for span in spans])
    return list(np.split(values.cpu().numpy(), ends[:-1], axis=1))


def _response_places(rows: list[_Row]) -> Any:
    """Among the scores of whole rows."""
    starts = itertools.accumulate((len(row.ids) for row in rows), initial=0)
    spans = ((start, row.response) for start, row in zip(starts, rows))
    return np.concatenate([np.arange(span.start, span.stop) + start for start, span in spans])
