"""Samples from a Hugging Face model at temperature 1, and keeps what its head was given."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from grpojit.tolerance.rollout import Rollout

_BATCH = 32
_LONGEST_COMPLETION = 256
_PACKED_LENGTH = 512


@dataclasses.dataclass(frozen=True)
class Completions:
    """Prompts are padded on the left, and completions on the right."""

    prompt_ids: Tensor
    prompt_mask: Tensor
    token_ids: Tensor
    mask: Tensor
    # At position t, the state from which token t was drawn.
    hidden: Tensor


@contextlib.contextmanager
def _head_inputs(model: Any) -> Iterator[list[Tensor]]:
    """Fills a list with the last position's hidden state at each call of the head."""
    states: list[Tensor] = []
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][:, -1].clone())):
        yield states


class Sampler:
    def __init__(self, name: str, dtype: torch.dtype, device: torch.device) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        self.weight = self.model.get_output_embeddings().weight.detach()
        self._check_that_logits_are_a_product(name)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        # The model's own defaults may filter or penalise ids, which a rollout does not.
        self.model.generation_config = transformers.GenerationConfig(
            do_sample=True,
            top_k=0,
            eos_token_id=self.model.generation_config.eos_token_id,
            pad_token_id=self._tokenizer.pad_token_id,
        )

    @torch.no_grad()
    def _check_that_logits_are_a_product(self, name: str) -> None:
        with _head_inputs(self.model) as states:
            logits = self.model(torch.tensor([[1]], device=self.weight.device)).logits[:, -1]
        product = torch.nn.functional.linear(states[0], self.weight).float()
        if logits.shape != product.shape or (logits - product).norm() > 1e-3 * product.norm():
            raise ValueError(
                f"{name} adds a bias to its logits, or scales, caps or cuts them, "
                "and a rollout holds only the head's weight"
            )

    def _encode(self, prompts: Sequence[str]) -> Any:
        options = {"padding": True, "return_tensors": "pt"}
        if not self._tokenizer.chat_template:
            return self._tokenizer(list(prompts), **options)
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return self._tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=True, **options
        )

    def complete(self, prompts: Sequence[str], length: int) -> Completions:
        encoded = self._encode(prompts).to(self.weight.device)
        prompt_ids, prompt_mask = encoded["input_ids"], encoded["attention_mask"]
        with _head_inputs(self.model) as states:
            whole = self.model.generate(
                prompt_ids, attention_mask=prompt_mask, max_new_tokens=length
            )
        token_ids = whole[:, prompt_ids.shape[1] :]
        end_ids = self.model.generation_config.eos_token_id
        ends = torch.isin(token_ids, token_ids.new_tensor([] if end_ids is None else end_ids))
        mask = ends.cumsum(1) == ends
        return Completions(prompt_ids, prompt_mask, token_ids, mask, torch.stack(states, 1))

    def rollout(self, prompts: Sequence[str], tokens: int) -> Rollout:
        """Completions end to end, cut into sequences with no padding and random advantages."""
        length = min(tokens, _PACKED_LENGTH)
        sequences = math.ceil(tokens / length)
        total = sequences * length
        turns = itertools.cycle(prompts)
        hidden: list[Tensor] = []
        token_ids: list[Tensor] = []
        while sum(map(len, token_ids)) < total:
            longest = min(_LONGEST_COMPLETION, math.ceil(total / _BATCH))
            batch = self.complete(list(itertools.islice(turns, _BATCH)), longest)
            hidden.append(batch.hidden[batch.mask])
            token_ids.append(batch.token_ids[batch.mask])
        return Rollout(
            hidden=torch.cat(hidden)[:total].view(sequences, length, -1).bfloat16(),
            weight=self.weight.bfloat16(),
            token_ids=torch.cat(token_ids)[:total].view(sequences, length),
            mask=self.weight.new_ones((sequences, length), dtype=torch.uint8),
            advantages=torch.randn(sequences).to(self.weight.device),
        )
