"""Tiny random models for the tests of `grpojit.trl`."""

import collections
import contextlib
import gc
from unittest import mock

import peft
import pytest
import torch
import transformers
from trl_runs import numbered_tokenizer

import grpojit
import grpojit.trl
from grpojit._torch import calls as library

# Each trainer collects garbage, and would spend most of its time on what these imports hold.
gc.freeze()

VOCAB = 96
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
# Two passes over each rollout, and a reference, use the policy, old and reference log-probs.
SETTINGS = {"num_iterations": 2, "beta": 0.04, "temperature": 0.8, "learning_rate": 1e-3}
TOKENIZER = numbered_tokenizer(VOCAB)


def tiny_model(config=None, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    return auto.from_config(config or transformers.LlamaConfig(**SIZES))


def saved_model(directory, config=None):
    """Its path, from which TRL loads the reference model too."""
    tiny_model(config).save_pretrained(directory)
    return str(directory)


def lora(*more_modules, **keywords):
    return peft.LoraConfig(
        target_modules=["q_proj", *more_modules],
        task_type="CAUSAL_LM",
        init_lora_weights=False,
        **keywords,
    )


@contextlib.contextmanager
def enabled(**options):
    grpojit.trl.enable(**options)
    try:
        yield
    finally:
        grpojit.trl.disable()


def calls_by_route():
    return collections.Counter(grpojit.counters()["calls_by_route"])


@contextlib.contextmanager
def counted_calls():
    """Fills a dict with the head's calls on hidden states ("fused") and on logits."""
    calls, call = {}, library.call
    before, of_attention = calls_by_route(), collections.Counter()

    def set_attention_aside(operation, *arguments, **keywords):
        start = calls_by_route()
        results = call(operation, *arguments, **keywords)
        if "tree" in operation:
            of_attention.update(calls_by_route() - start)
        return results

    with mock.patch.object(library, "call", set_attention_aside):
        yield calls
    made = calls_by_route() - before - of_attention
    calls.update(logits=made.pop("direct", 0), fused=made.total())


def assert_same_steps(got, want):
    assert len(want) > 1
    assert all(step["grad_norm"] > 0 for step in want)
    for ours, theirs in zip(got, want, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5), (got, want)
