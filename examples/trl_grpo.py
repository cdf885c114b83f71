"""GRPO in TRL with grpojit's head: a tiny model learns to say numbers and not letters.

    pip install trl
    python examples/trl_grpo.py --cpu

It downloads nothing, and takes under a minute on a CPU. For a real run, give the trainer a model's
name, such as "Qwen/Qwen2.5-0.5B-Instruct", in place of the model and tokenizer below.
"""

import argparse
import string
from typing import Any

import datasets
import tokenizers
import transformers
import trl

import grpojit.trl

# The one line that grpojit needs.
grpojit.trl.enable()

WORDS = ["<pad>", "<end>", *string.digits, *string.ascii_lowercase]


def make_tokenizer() -> Any:
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )


def make_model() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
    )
    return transformers.LlamaForCausalLM(config)


def share_of_digits(completions: list[str], **_: Any) -> list[float]:
    answers = [completion.split() for completion in completions]
    return [sum(word.isdigit() for word in words) / max(len(words), 1) for words in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description="GRPO in TRL with grpojit's head")
    parser.add_argument("--cpu", action="store_true", help="train on the CPU, and not on a GPU")
    on_cpu = parser.parse_args().cpu
    transformers.set_seed(0)
    trainer = trl.GRPOTrainer(
        model=make_model(),
        processing_class=make_tokenizer(),
        reward_funcs=share_of_digits,
        train_dataset=datasets.Dataset.from_dict({"prompt": list(string.ascii_lowercase)}),
        args=trl.GRPOConfig(
            use_cpu=on_cpu,
            bf16=not on_cpu,
            per_device_train_batch_size=16,
            max_completion_length=8,
            learning_rate=1e-2,
            max_steps=20,
            logging_steps=5,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.train()
    rewards = [step["reward"] for step in trainer.state.log_history if "reward" in step]
    print(f"reward at first: {rewards[0]:.2f}")
    print(f"reward at last: {rewards[-1]:.2f}")
    print(f"calls that grpojit served: {sum(grpojit.counters()['calls_by_route'].values())}")


if __name__ == "__main__":
    main()
