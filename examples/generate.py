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

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).to(device, torch.bfloat16)
    weight = model.get_output_embeddings().weight
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    prompts = torch.tensor([prompt["input_ids"]] * options.completions, device=device)
    seeds = torch.arange(options.completions, device=device)

    ids, cache, steps = prompts, None, []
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

    # A trainer runs whole sequences, so its layers round differently from a decoder's.
    whole = model.base_model(torch.cat([prompts, token_ids], dim=1)).last_hidden_state
    trainers_hidden = whole[:, prompts.shape[1] - 1 : -1]
    for name, states in [("the decoder's own", hidden), ("a trainer's", trainers_hidden)]:
        replayed, _ = grpojit.linear_logprobs(
            states, weight, token_ids, temperature=TEMPERATURE, support_ids=support_ids
        )
        gap = (replayed - sampled).abs().max()
        print(f"From {name} hidden states, the log-probs differ by up to {gap:.2g}.")


if __name__ == "__main__":
    main()
