"""Samples a group of completions from a real model, and writes them as a case file.

    pip install torch transformers safetensors
    python examples/smollm_rollout.py rollout.safetensors
    build/bin/grpojit run rollout.safetensors --check

The case holds the model's last hidden states and its head in bf16. The expected results come from
PyTorch's autograd in float64.
"""

import argparse
import re

import torch
from safetensors.torch import save_file
from torch import Tensor

PROMPT = "Tom has 12 apples and buys 7 more. How many apples does he have? Explain briefly."
ANSWER = "19"
TEMPERATURE = 0.9
BETA = 0.04
EPSILON_LOW = 0.2
EPSILON_HIGH = 0.28


def reward(completion: str) -> float:
    """A point for the right number, and a little for being brief."""
    return float(ANSWER in re.findall(r"\d+", completion)) - len(completion) / 1000


def sample_rollout(model_name: str, group_size: int, length: int) -> dict[str, Tensor]:
    """The inputs of a case: one prompt's group of scored completions."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )
    sequences = model.generate(
        **prompt,
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        max_new_tokens=length,
        num_return_sequences=group_size,
    )
    start = prompt["input_ids"].shape[1]
    token_ids = sequences[:, start:]
    ended = (token_ids == tokenizer.eos_token_id).long()
    mask = ended.cumsum(dim=1) - ended == 0

    completions = tokenizer.batch_decode(token_ids, skip_special_tokens=True)
    rewards = torch.tensor([reward(text) for text in completions])
    for score, text in zip(rewards.tolist(), completions, strict=True):
        print(f"{score:6.2f}  {text[:90]!r}")

    # grpojit never shifts, so position t holds the state that predicts token t.
    hidden = model.base_model(sequences).last_hidden_state[:, start - 1 : -1]
    weight = model.get_output_embeddings().weight

    def logprobs_at(temperature: float) -> Tensor:
        log_p = (hidden @ weight.T / temperature).log_softmax(dim=-1)
        return log_p.gather(-1, token_ids[..., None])[..., 0]

    return {
        "hidden": hidden.bfloat16(),
        "weight": weight.bfloat16(),
        "token_ids": token_ids,
        "mask": mask,
        "advantages": (rewards - rewards.mean()) / (rewards.std() + 1e-4),
        # The sampler ran in fp32, so it differs from the bf16 policy as a real one does.
        "old_logprobs": logprobs_at(TEMPERATURE),
        "ref_logprobs": logprobs_at(1.0),
    }


def expected_results(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The DAPO loss with a k3 penalty, its metrics and its gradients."""
    hidden = inputs["hidden"].double().requires_grad_()
    weight = inputs["weight"].double().requires_grad_()
    mask = inputs["mask"]
    advantages = inputs["advantages"].double()[:, None]

    log_p = (hidden @ weight.T / TEMPERATURE).log_softmax(dim=-1)
    logprobs = log_p.gather(-1, inputs["token_ids"][..., None])[..., 0]
    entropy = -(log_p.exp() * log_p).sum(dim=-1)
    ratio = (logprobs - inputs["old_logprobs"]).clamp(-20, 20).exp()
    clipped = ratio.clamp(1 - EPSILON_LOW, 1 + EPSILON_HIGH)
    drift = inputs["ref_logprobs"] - logprobs
    kl = drift.exp() - drift - 1
    loss = (BETA * kl - torch.minimum(ratio * advantages, clipped * advantages))[mask].mean()
    grad_hidden, grad_weight = torch.autograd.grad(loss, (hidden, weight))

    low = ((ratio < 1 - EPSILON_LOW) & (advantages < 0))[mask].double().mean()
    high = ((ratio > 1 + EPSILON_HIGH) & (advantages > 0))[mask].double().mean()
    return {
        "loss": loss,
        "logprobs": logprobs * mask,
        "entropy": entropy * mask,
        "kl": kl[mask].mean(),
        "mean_entropy": entropy[mask].mean(),
        "clip_ratio": low + high,
        "clip_ratio_low": low,
        "clip_ratio_high": high,
        "grad_hidden": grad_hidden,
        "grad_weight": grad_weight,
    }


def write_case(path: str, inputs: dict[str, Tensor], source: str) -> None:
    expected = {f"expected.{name}": value for name, value in expected_results(inputs).items()}
    options = {"temperature": TEMPERATURE, "beta": BETA}
    options |= {"epsilon_low": EPSILON_LOW, "epsilon_high": EPSILON_HIGH}
    save_file(
        {name: value.detach().contiguous() for name, value in (inputs | expected).items()},
        path,
        metadata={"source": source} | {name: str(value) for name, value in options.items()},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a real model's rollout as a case file.")
    parser.add_argument("out", help="the case file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=64, help="the most tokens to sample")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.group_size < 2 or options.length < 1:
        parser.error("a group needs at least 2 completions of at least 1 token")
    torch.manual_seed(options.seed)
    with torch.no_grad():
        inputs = sample_rollout(options.model, options.group_size, options.length)
    write_case(options.out, inputs, f"{options.model}, PyTorch float64")
    print(f"wrote {options.out}, with {int(inputs['mask'].sum())} live tokens")


if __name__ == "__main__":
    main()
