"""Times `prefix_tree` and `micro_batches` on usual batches and on extreme ones."""

import functools
import math
import time
import timeit
from collections.abc import Iterator

import torch
from torch import Tensor

import grpojit


def ids_of(*shape: int) -> Tensor:
    return torch.randint(151936, shape)


def groups(sequences: int, length: int) -> dict[str, Tensor]:
    """Eight sequences share the first fifth of their tokens."""
    ids, prompt = ids_of(sequences, length), length // 5
    ids[:, :prompt] = ids[::8, :prompt].repeat_interleave(8, 0)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def batches() -> Iterator[tuple[str, dict[str, Tensor]]]:
    yield "groups, [40, 900]", groups(40, 900)
    yield "groups, [8, 6000]", groups(8, 6000)
    for tokens in 10**6, 10**7:
        yield "groups", groups(tokens // 1250, 1250)
        yield "equal sequences", {"input_ids": ids_of(1, 1000).repeat(tokens // 1000, 1)}
        comb = ids_of(math.isqrt(2 * tokens))
        ends = torch.arange(len(comb) + 1)
        packed = torch.cat([comb[:end] for end in ends])
        yield "each a prefix of the next", {"input_ids": packed, "cu_seqlens": ends.cumsum(0)}
        yield "one sequence", {"input_ids": ids_of(1, tokens)}
        yield "sequences of one token", {"input_ids": ids_of(tokens, 1)}


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Other processes do not add to the CPU time, but it would miss the wait for a GPU's copies.
    timer = time.perf_counter if device == "cuda" else time.process_time
    for name, batch in batches():
        batch = {key: tensor.to(device) for key, tensor in batch.items()}
        ids = batch["input_ids"]
        tree = functools.partial(grpojit.prefix_tree, **batch)
        cut = functools.partial(
            grpojit.micro_batches, **batch, max_tokens=max(20000, ids.shape[-1])
        )
        number = max(1, 10**6 // ids.numel())
        milliseconds = [
            min(timeit.repeat(call, timer=timer, number=number, repeat=3)) / number * 1e3
            for call in (tree, cut)
        ]
        times = "prefix_tree {:8.2f} ms  micro_batches {:8.2f} ms".format(*milliseconds)
        print(f"{name:26} {ids.numel():9} tokens on {device}  {times}", flush=True)


if __name__ == "__main__":
    main()
