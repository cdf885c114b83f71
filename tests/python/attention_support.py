"""Trees, attention over them in float64, and a stand-in for FlashAttention on the CPU."""

import itertools
import random

import torch


def random_tree(tokens, leaves, seed=0):
    """A forest in which about this share of the tokens are leaves."""
    rng, ends, path = random.Random(seed), [tokens] * tokens, []
    for token in range(tokens):
        path.append(token)
        if rng.random() < leaves:
            kept = rng.randrange(len(path))
            while len(path) > kept:
                ends[path.pop()] = token + 1
    return ends


def group_tree(prompt, completions):
    stops = list(itertools.accumulate(completions, initial=prompt))
    own = [stop for stop, length in zip(stops[1:], completions, strict=True) for _ in range(length)]
    return [stops[-1]] * prompt + own


def comb_tree(teeth):
    return [2 * teeth if token % 2 == 0 else token + 1 for token in range(2 * teeth)]


def visible(ends, window=None):
    tokens = torch.arange(len(ends), device=ends.device)
    sees = (tokens <= tokens[:, None]) & (tokens[:, None] < ends)
    depths = sees.sum(1)
    return sees if window is None else sees & (depths[:, None] - depths < window)


def masked_scores(q, k, sees, scale, softcap=None):
    scores = torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1))
    scores = scores * scale if softcap is None else (scores * scale / softcap).tanh() * softcap
    return scores.masked_fill(~sees, -torch.inf)


def weigh(weights, v):
    return torch.einsum("hij,jhd->ihd", weights, v.repeat_interleave(len(weights) // v.shape[1], 1))


def dense_attention(q, k, v, ends, *, scale=None, window=None, softcap=None, sinks=None):
    scores = masked_scores(q, k, visible(ends, window), scale or q.shape[2] ** -0.5, softcap)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return weigh(scores.softmax(2)[..., : len(q)], v)


def _sequences(q, k, v, offsets_q, offsets_k, most_q, most_k, dropout, causal, scale, **window):
    """Asserts what the real kernels need, and yields each sequence's rows and scores."""
    assert (dropout, causal, window.get("window_size_right", 0)) == (0, True, 0)
    assert most_q > 1
    for tensor in q, k, v:
        assert tensor.shape[2] == q.shape[2]
        assert tensor.shape[2] % 8 == tensor.stride(0) % 8 == tensor.stride(1) % 8 == 0
        assert (tensor.stride(2), tensor.data_ptr() % 16) == (1, 0)
    for offsets, rows, most in (offsets_q, q, most_q), (offsets_k, k, most_k):
        assert (offsets.dtype, offsets.is_contiguous()) == (torch.int32, True)
        assert (offsets[0], offsets[-1]) == (0, len(rows))
        assert offsets.diff().max() <= most
    bounds = (itertools.pairwise(each.tolist()) for each in (offsets_q, offsets_k))
    for (a, b), (c, d) in zip(*bounds, strict=True):
        distances = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
        sees = (distances >= 0) & (distances <= window.get("window_size_left", d))
        yield slice(a, b), slice(c, d), masked_scores(q[a:b].float(), k[c:d].float(), sees, scale)


def flash_forward(q, k, v, *arguments, return_debug_mask, **keywords):
    output, log_sum_exp = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for rows, keys, scores in _sequences(q, k, v, *arguments, **keywords):
        output[rows] = weigh(scores.softmax(2), v[keys].float())
        log_sum_exp[:, rows] = scores.logsumexp(2)
    return output, log_sum_exp, None, None, None


def flash_backward(upstream, q, k, v, output, log_sum_exp, *arguments, **keywords):
    """Like the real one, it believes the output and the log-sum-exp that it is given."""
    assert log_sum_exp.is_contiguous()
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    for rows, keys, scores in _sequences(q, k, v, *arguments[:-2], **keywords):
        own, weights = upstream[rows].float(), (scores - log_sum_exp[:, rows, None]).exp()
        dots = torch.einsum("ihd,jhd->hij", own, v[keys].float().repeat_interleave(group, 1))
        by_dots = weights * (dots - (own * output[rows]).sum(2).T[..., None]) * keywords["scale"]
        grad_q[rows] = weigh(by_dots, k[keys].float())
        grad_k[keys] = weigh(by_dots.mT, q[rows].float()).unflatten(1, (kv_heads, group)).sum(2)
        grad_v[keys] = weigh(weights.mT, own).unflatten(1, (kv_heads, group)).sum(2)
    return grad_q, grad_k, grad_v
