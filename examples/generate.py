"""Generates with a real model and grpojit's sampler, and replays the tokens as a trainer would.

pip install torch transformers
python examples/generate.py "Why is the sky blue?"
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpojit

TEMPERATURE = 0.8
TOP_K = 64


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--completions", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=24)
    options = parser.parse_args()

    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).to(device, dtype)
    weight = model.get_output_embeddings().weight
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    ids = torch.tensor([prompt["input_ids"]] * options.completions, device=device)
    seeds = torch.arange(options.completions, device=device)

    cache, steps = None, []
    for position in range(options.tokens):
        output = model.base_model(ids, past_key_values=cache, use_cache=True)
        cache, hidden = output.past_key_values, output.last_hidden_state[:, -1]
        drawn = grpojit.linear_sample(
            hidden,
            weight,
            seeds,
            positions=torch.full_like(seeds, position),
            temperature=TEMPERATURE,
            top_k=TOP_K,
            top_p=0.95,
            max_support=TOP_K,
        )
        steps.append((hidden, drawn.token_ids, drawn.logprobs, drawn.support_ids))
        ids = drawn.token_ids[:, None]

    stacked = [torch.stack(each, dim=1) for each in zip(*steps, strict=True)]
    hidden, token_ids, sampled, support_ids = stacked
    for completion in tokenizer.batch_decode(token_ids):
        print(repr(completion.partition(tokenizer.eos_token)[0]))
    replayed, _ = grpojit.linear_logprobs(
        hidden, weight, token_ids, temperature=TEMPERATURE, support_ids=support_ids
    )
    print(f"The trainer has the same bits for {(replayed == sampled).sum()} of {sampled.numel()}.")


if __name__ == "__main__":
    main()
