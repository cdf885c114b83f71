"""The samplers: their filters, their draws, and the bits that the trainer gets back."""

import math

import pytest
import torch
from support import needs_gpu, on_each_device

import grpojit

# Several blocks of columns, the last of them part empty. The tests share it, and so their kernels.
VOCAB = 3001
# Long enough for many thread blocks to share a row.
LONG_VOCAB = 17003
each_vocab = pytest.mark.parametrize("vocab", [VOCAB, LONG_VOCAB])
FILTERS = [
    {},
    {"top_k": 7},
    {"top_k": 700},
    {"top_p": 0.9},
    {"min_p": 0.02},
    {"temperature": 0.7, "top_k": 200, "top_p": 0.95, "min_p": 0.001},
]
each_filter = pytest.mark.parametrize("filters", FILTERS, ids=lambda each: "-".join(each) or "none")


def randn(*shape, device="cpu", seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(device)


def seeds_for(rows):
    return torch.arange(rows.shape[:-1].numel(), device=rows.device).reshape(rows.shape[:-1])


def make_head(rows, device, vocab=VOCAB, width=72, dtype=torch.bfloat16):
    hidden = randn(rows, width, device=device) * torch.linspace(1, 5, rows, device=device)[:, None]
    weight = randn(vocab, width, device=device, seed=1) / math.sqrt(width)
    return hidden.to(dtype), weight.to(dtype)


def pack(allowed):
    """As xgrammar does."""
    bits = torch.nn.functional.pad(allowed, (0, -allowed.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return (bits.long() << torch.arange(32, device=allowed.device)).sum(-1).int()


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Log-probs in float64, with ties to the lower id."""
    ranked, order = (logits.double().cpu() / temperature).sort(descending=True, stable=True)
    if top_k:
        ranked[..., top_k:] = -math.inf
    probs = ranked.softmax(-1)
    if top_p < 1:
        ranked[probs.cumsum(-1) - probs >= top_p] = -math.inf
    ranked[probs < min_p * probs[..., :1]] = -math.inf
    return torch.empty_like(ranked).scatter(-1, order, ranked.log_softmax(-1))


def assert_describes(drawn, want, tolerance=1e-4):
    drawn = grpojit.Samples(*(each if each is None else each.cpu() for each in drawn))
    close = {"atol": tolerance, "rtol": 0, "check_dtype": False}
    chosen = want.gather(-1, drawn.token_ids[..., None])[..., 0]
    torch.testing.assert_close(drawn.logprobs, chosen, **close)
    torch.testing.assert_close(drawn.entropy, torch.special.entr(want.exp()).sum(-1), **close)
    ranked, order = want.sort(descending=True, stable=True)
    order[ranked.isinf()] = -1
    if drawn.support_ids is not None:
        assert torch.equal(drawn.support_sizes.long(), want.isfinite().sum(-1))
        listed = order[..., : drawn.support_ids.shape[-1]].clone()
        listed[..., -1][drawn.support_sizes > listed.shape[-1]] = grpojit.WHOLE_VOCABULARY
        assert torch.equal(drawn.support_ids.long(), listed)
    if drawn.top_ids is not None:
        count = drawn.top_ids.shape[-1]
        assert torch.equal(drawn.top_ids, order[..., :count])
        torch.testing.assert_close(drawn.top_logprobs, ranked[..., :count], **close)


@on_each_device
@each_filter
@pytest.mark.parametrize(
    ("dtype", "vocab"),
    [(torch.float32, VOCAB), (torch.bfloat16, VOCAB), (torch.float32, LONG_VOCAB)],
)
def test_the_filters_are_exact_and_ties_go_to_the_lower_id(device, filters, dtype, vocab):
    logits = randn(12, vocab) * torch.logspace(-2, 1, 12)[:, None]
    logits[0] = 0
    logits[0, ::2] = -0.0
    logits[1] = logits[8].round()
    logits[2] += 1000
    logits[3] -= 1000
    logits[4, 5:] = -math.inf
    logits = logits.to(device, dtype).reshape(3, 4, vocab)
    for length in (9, 600, vocab):
        drawn = grpojit.sample(
            logits, seeds_for(logits), max_support=length, top_logprobs=12, **filters
        )
        assert_describes(drawn, filtered(logits, **filters))


@on_each_device
@each_filter
def test_the_filters_keep_what_those_of_transformers_keep(device, filters):
    transformers = pytest.importorskip("transformers")
    logits = 3 * randn(16, VOCAB, device=device)
    scores = logits.double()
    for name, value in filters.items():
        warper = getattr(transformers, f"{name.title().replace('_', '')}LogitsWarper")
        scores = warper(value)(None, scores)
    drawn = grpojit.sample(logits, seeds_for(logits), max_support=VOCAB, **filters)
    assert_describes(drawn, scores.log_softmax(-1).cpu())


def assert_fits(ids, probs):
    """Pearson's test, with the rare ids as one class. It allows four standard deviations."""
    counts = torch.bincount(ids.cpu(), minlength=len(probs)).double()
    assert counts[probs == 0].sum() == 0
    expected = probs * len(ids)
    common = expected >= 5
    statistic = ((counts - expected)[common] ** 2 / expected[common]).sum()
    statistic += (counts - expected)[~common].sum() ** 2 / expected[~common].sum().clamp(min=1)
    freedom = int(common.sum())
    assert statistic < freedom + 4 * math.sqrt(2 * freedom)


@on_each_device
@each_filter
@pytest.mark.parametrize("linear", [False, True])
def test_the_draws_follow_the_distribution(device, filters, linear):
    rows = 4000
    hidden, weight = make_head(3, device)
    logits = hidden[1].float() @ weight.float().T
    inputs = (hidden[1].expand(rows, -1), weight) if linear else (logits.expand(rows, -1),)
    function = grpojit.linear_sample if linear else grpojit.sample
    drawn = function(*inputs, torch.arange(rows, device=device), **filters)
    assert_fits(drawn.token_ids, filtered(logits, **filters).exp())


@on_each_device
@pytest.mark.parametrize("varying", ["seeds", "high seeds", "positions"])
def test_neighbouring_seeds_and_positions_draw_independently(device, varying):
    ids = torch.tensor([0, 1, 300, 301, 3000], device=device)
    logits = torch.full((VOCAB,), -math.inf, device=device).index_fill(0, ids, 0).expand(4000, -1)
    counter = seeds_for(logits)
    seeds = {"seeds": counter, "high seeds": counter << 32, "positions": counter * 0}[varying]
    positions = counter if varying == "positions" else None
    drawn = torch.searchsorted(ids, grpojit.sample(logits, seeds, positions=positions).token_ids)
    assert_fits(drawn[::2] * 5 + drawn[1::2], torch.full((25,), 1 / 25, dtype=torch.float64))


def test_the_noise_is_that_of_philox():
    def philox(key, words):
        for step in range(10):
            first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
            keys = key + step * 0x9E3779B9, (key >> 32) + step * 0xBB67AE85
            words = (
                second >> 32 ^ words[1] ^ keys[0],
                second,
                first >> 32 ^ words[3] ^ keys[1],
                first,
            )
            words = [word % 2**32 for word in words]
        return words[1] << 32 | words[0]

    assert philox(0, [0, 0, 0, 0]) == 0xE169C58D_6627E8D5  # Random123's known answer.
    logits = torch.full((8, VOCAB), -math.inf)
    logits[:, :200] = 0
    seeds = seeds_for(logits) * 0x123456789AB
    drawn = grpojit.sample(logits, seeds, positions=torch.full((8,), 5))
    for seed, token in zip(seeds.tolist(), drawn.token_ids.tolist(), strict=True):
        assert token == min(range(200), key=lambda i: philox(seed, [i, 1, 5, 0]))


@on_each_device
@each_vocab
def test_one_call_serves_mixed_requests_as_each_alone(device, vocab):
    logits = 3 * randn(len(FILTERS) + 1, vocab, device=device)
    requests = [*FILTERS, {"temperature": 0.0}]
    neutral = {"temperature": 1.0, "top_k": -1, "top_p": 1.0, "min_p": 0.0}
    by_row = {
        name: torch.tensor([each.get(name, value) for each in requests], device=device)
        for name, value in neutral.items()
    }
    seeds = seeds_for(logits)
    mixed = grpojit.sample(logits, seeds, **by_row)
    compiles = grpojit.counters()["compiles"]
    for row, filters in enumerate(requests):
        alone = grpojit.sample(logits[row : row + 1], seeds[row : row + 1], **filters)
        assert alone.token_ids == mixed.token_ids[row]
        assert alone.logprobs == mixed.logprobs[row]
    assert grpojit.counters()["compiles"] == compiles
    assert mixed.token_ids[-1] == logits[-1].argmax()
    assert mixed.logprobs[-1] == mixed.entropy[-1] == 0


@on_each_device
@pytest.mark.parametrize("filters", [{}, {"top_k": 30}, {"top_p": 0.5}], ids=str)
@pytest.mark.parametrize("linear", [False, True])
def test_the_mask_and_the_transform_come_before_the_filters(device, filters, linear):
    hidden, weight = make_head(6, device, LONG_VOCAB)
    bias = randn(LONG_VOCAB, device=device, seed=2)
    logits = hidden.double() @ weight.double().T + bias
    allowed = randn(6, LONG_VOCAB, device=device, seed=3) > 1
    allowed[0] = True
    allowed[1, :-100] = False
    keywords = {"allowed": pack(allowed), "logit_scale": 0.5, "logit_softcap": 8.0, **filters}
    if linear:
        drawn = grpojit.linear_sample(
            hidden, weight, seeds_for(hidden), bias=bias, top_logprobs=3, **keywords
        )
    else:
        garbled = logits.float().masked_fill(~allowed, math.nan)
        drawn = grpojit.sample(garbled, seeds_for(hidden), top_logprobs=3, **keywords)
    capped = (8 * torch.tanh(logits * 0.5 / 8)).masked_fill(~allowed, -math.inf)
    assert_describes(drawn, filtered(capped, **filters))


def assert_replays(sample, replay, rows, transform, whole_vocabulary):
    device = rows.device
    for temperature in (0.7, torch.linspace(0.5, 1.5, len(rows), device=device)):
        keywords = {"temperature": temperature, **transform}
        drawn = sample(top_k=150, top_p=0.95, max_support=150, top_logprobs=150, **keywords)
        again = replay(
            drawn.token_ids, support_ids=drawn.support_ids, entropy_over="support", **keywords
        )
        assert torch.equal(again[0], drawn.logprobs)
        assert torch.equal(again[1], drawn.entropy)
        assert torch.equal(
            drawn.top_logprobs[drawn.top_ids == drawn.token_ids[:, None]], drawn.logprobs
        )
        drawn = sample(**keywords)
        for route in whole_vocabulary:
            again = replay(drawn.token_ids, route=route, **keywords)
            assert torch.equal(again[0], drawn.logprobs)
            assert torch.equal(again[1], drawn.entropy)


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "transform"),
    [(torch.bfloat16, {}), (torch.float32, {"logit_scale": 0.5, "logit_softcap": 8.0})],
)
def test_logprobs_gives_back_the_same_bits(device, dtype, transform):
    logits = (randn(70, VOCAB) * torch.linspace(1, 9, 70)[:, None]).to(device, dtype)
    assert_replays(
        lambda **keywords: grpojit.sample(logits, seeds_for(logits), **keywords),
        lambda ids, **keywords: grpojit.logprobs(logits, ids, **keywords),
        logits,
        transform,
        ["auto"],
    )


@on_each_device
@pytest.mark.parametrize(("rows", "plain"), [(1, True), (300, True), (70, False)])
def test_linear_logprobs_gives_back_the_same_bits(device, rows, plain):
    hidden, weight = make_head(rows, device, width=1096)
    bias = randn(VOCAB, device=device, seed=2)
    on_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    assert_replays(
        lambda **keywords: grpojit.linear_sample(hidden, weight, seeds_for(hidden), **keywords),
        lambda ids, **keywords: grpojit.linear_logprobs(hidden, weight, ids, **keywords),
        hidden,
        {} if plain else {"bias": bias, "logit_scale": 0.5, "logit_softcap": 8.0},
        ["fused", "lean"] if on_hopper else [],
    )


@on_each_device
def test_an_fp32_weight_takes_bf16_hidden_states(device):
    hidden, weight = make_head(300, device, width=512, dtype=torch.float32)
    hidden = hidden.bfloat16()
    drawn = grpojit.linear_sample(hidden, weight, seeds_for(hidden), top_k=5, max_support=5)
    assert_describes(drawn, filtered(hidden.double() @ weight.double().T, top_k=5))


@on_each_device
@pytest.mark.parametrize("route", ["auto", "portable"])
def test_neither_the_batch_nor_the_memory_limit_changes_a_draw(device, route):
    hidden, weight = make_head(700, device)
    seeds = seeds_for(hidden)
    top_k = (seeds % 2 * 20).int()

    def draw(rows=..., **keywords):
        return grpojit.linear_sample(
            hidden[rows],
            weight,
            seeds[rows],
            top_k=top_k[rows],
            route=route,
            max_support=20,
            **keywords,
        )

    whole = draw()
    chunked = draw(workspace_limit=7 << 20)
    assert torch.equal(chunked.token_ids, whole.token_ids)
    assert torch.equal(chunked.support_sizes, whole.support_sizes)
    torch.testing.assert_close(chunked.logprobs, whole.logprobs)
    assert torch.equal(draw(slice(5, None, 100)).token_ids, whole.token_ids[5::100])
    assert draw(slice(0), validate=True).support_ids.shape == (0, 20)
    want = filtered(hidden[::2].double() @ weight.double().T)
    assert_describes([each[::2] for each in whole[:3]], want)


@on_each_device
def test_rows_of_logits_go_in_chunks_under_a_memory_limit(device):
    logits = 3 * randn(1, LONG_VOCAB, device=device).expand(600, -1)
    keywords = {"top_p": (seeds_for(logits) % 3 + 8) / 10, "max_support": 20}
    whole = grpojit.sample(logits, seeds_for(logits), **keywords)
    chunked = grpojit.sample(logits, seeds_for(logits), workspace_limit=10 << 20, **keywords)
    assert all(map(torch.equal, chunked[:5], whole[:5]))
    with pytest.raises(Exception, match="workspace_limit is 100 bytes, but sample of 600 tokens"):
        grpojit.sample(logits, seeds_for(logits), workspace_limit=100)


@on_each_device
@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("fault", ["NaN", "no id is allowed", "top_p", "temperature"])
def test_a_faulty_row_is_reported_and_spoils_no_other(device, linear, fault):
    hidden, weight = make_head(4, device)
    inputs = [hidden, weight] if linear else [hidden.float() @ weight.float().T]
    function = grpojit.linear_sample if linear else grpojit.sample
    seeds = seeds_for(hidden)
    clean = function(*inputs, seeds, validate=True)
    sound = seeds != 2
    keywords = {}
    if fault == "NaN":
        inputs[0][2, 1] = math.nan
    elif fault == "no id is allowed":
        keywords["allowed"] = pack(sound[:, None].expand(-1, VOCAB))
    else:
        keywords[fault] = torch.where(sound, 1.0, -1.0)
    drawn = function(*inputs, seeds, **keywords)
    assert torch.equal(drawn.token_ids, clean.token_ids * sound)
    assert torch.equal(drawn.logprobs[sound], clean.logprobs[sound])
    assert drawn.logprobs[2].isnan()
    assert drawn.entropy[2].isnan()
    with pytest.raises(ValueError, match=f"{fault}.* position 2 "):
        function(*inputs, seeds, validate=True, **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"top_p": 95}, "top_p is 95; wanted a number from 0 to 1"),
        ({"top_k": 0.9}, "top_k is 0.9; wanted a whole number"),
        ({"entropy_over": "vocabulary"}, "sample does not take entropy_over"),
        ({"temperature": -1}, "temperature is -1"),
        ({"max_support": -1}, "max_support is -1"),
        ({"allowed": torch.ones(2, VOCAB, dtype=torch.int32)}, r"allowed has .* wanted \[2, 94\]"),
        ({"positions": torch.arange(3)}, r"positions has shape \[3\]"),
        ({"process_group": object()}, "split vocabulary"),
        ({"beta": 0.1}, "sample does not take beta"),
    ],
)
def test_a_mistake_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        grpojit.sample(randn(2, VOCAB), torch.arange(2), **keywords)


def test_the_trainer_refuses_what_is_for_the_samplers():
    logits, ids = randn(2, VOCAB), torch.arange(2)
    with pytest.raises(ValueError, match="top_p is for the samplers"):
        grpojit.logprobs(logits, ids, top_p=0.9)
    with pytest.raises(ValueError, match="temperature is 0"):
        grpojit.logprobs(logits, ids, temperature=0)


def test_it_traces_as_one_graph():
    hidden, weight = make_head(5, "cpu")
    weight.requires_grad_()

    def step(hidden, seeds):
        return grpojit.linear_sample(hidden, weight, seeds, top_p=0.9, max_support=8)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    seeds = seeds_for(hidden)
    for got, want in zip(compiled(hidden, seeds)[:5], step(hidden, seeds)[:5], strict=True):
        assert torch.equal(got, want)
        assert not got.requires_grad


@needs_gpu
def test_a_cuda_graph_replays_with_new_seeds_and_settings():
    hidden, weight = make_head(9, "cuda")
    seeds, top_p = seeds_for(hidden), torch.ones(9, device="cuda")

    def step():
        return grpojit.linear_sample(hidden, weight, seeds, top_p=top_p, max_support=64)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        drawn = step()
    for share in (0.5, 1.0, 0.9):
        seeds += 100
        top_p.fill_(share)
        graph.replay()
        for got, want in zip(drawn[:5], step()[:5], strict=True):
            assert torch.equal(got, want)


@on_each_device
@pytest.mark.parametrize(
    "filters", [{}, {"top_p": 0.95}, {"top_k": 50, "top_p": 0.9}, {"top_k": 5000}], ids=str
)
def test_a_real_vocabulary(device, filters):
    logits = (randn(4, 151936) * torch.tensor([[1], [2], [4], [8]])).to(device, torch.bfloat16)
    drawn = grpojit.sample(logits, seeds_for(logits), max_support=128, **filters)
    assert_describes(drawn, filtered(logits, **filters))


@on_each_device
@pytest.mark.parametrize("filters", [{"top_p": 0.7}, {"top_k": 300}, {"top_k": 9000}], ids=str)
def test_a_cut_among_a_crowd_of_close_or_equal_logits(device, filters):
    logits = randn(6, 151936)
    logits[0] = 0
    logits[1] = logits[1].round()
    logits[2] = 1000 + 4 * logits[2]
    logits[3, 4000:] -= 9  # The best ids are in a few blocks, as in a real vocabulary.
    logits[4] = logits[4].round() * 2**-30
    logits[5, ::3] = -1e9
    logits = logits.to(device, torch.bfloat16)
    for length in (100, 2500):
        drawn = grpojit.sample(logits, seeds_for(logits), max_support=length, **filters)
        assert_describes(drawn, filtered(logits, **filters))


@on_each_device
@pytest.mark.parametrize("filters", [{"top_p": 0.9}, {"min_p": 1e-3}], ids=str)
def test_a_long_row_replays_whether_its_support_is_short_or_long(device, filters):
    logits = randn(8, LONG_VOCAB, device=device) * torch.arange(1, 9, device=device)[:, None]
    seeds = seeds_for(logits)
    drawn = grpojit.sample(logits, seeds, max_support=LONG_VOCAB, **filters)
    again = grpojit.logprobs(logits, drawn.token_ids, support_ids=drawn.support_ids)
    assert torch.equal(again[0], drawn.logprobs)
    unlisted = grpojit.sample(logits, seeds, **filters)
    assert torch.equal(unlisted.token_ids, drawn.token_ids)
    assert_describes(unlisted, filtered(logits, **filters), 1e-5)
    whole = grpojit.sample(logits, seeds)
    assert torch.equal(grpojit.logprobs(logits, whole.token_ids)[0], whole.logprobs)


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "vocab", "transform"),
    [
        (torch.bfloat16, 151936, {}),
        (torch.float32, LONG_VOCAB, {}),
        (torch.float32, VOCAB, {"logit_scale": 0.5, "logit_softcap": 8.0}),
    ],
)
def test_a_mask_that_allows_every_id_changes_no_draw(device, dtype, vocab, transform):
    # Without a mask, a GPU weighs each block against the best of its neighbours.
    logits = randn(64, vocab) * torch.logspace(-1, 2, 64)[:, None]
    logits[::3, 256:512] -= 1000
    logits[::4, 1000:2100] = -math.inf
    logits = logits.to(device, dtype)
    allowed = pack(torch.ones_like(logits, dtype=torch.bool))
    keywords = {"max_support": 4, "validate": True, **transform}
    drawn = grpojit.sample(logits, seeds_for(logits), **keywords)
    masked = grpojit.sample(logits, seeds_for(logits), allowed=allowed, **keywords)
    torch.testing.assert_close(drawn, masked, atol=0, rtol=0)
    if not transform:
        assert_describes(drawn, filtered(logits))


@on_each_device
@pytest.mark.parametrize("shift", [0, -2000, 2000])
def test_extreme_temperatures_and_a_bias_that_masks_whole_blocks(device, shift):
    hidden, weight = make_head(6, device)
    bias = torch.full((VOCAB,), float(shift), device=device)
    bias[200:1100] = -1e9
    bias[1500:2100] = -math.inf
    logits = hidden.double() @ weight.double().T + bias
    keywords = {"bias": bias, "temperature": 1e-4, "min_p": 0.5, "validate": True}
    drawn = grpojit.linear_sample(hidden, weight, seeds_for(hidden), **keywords)
    assert torch.equal(drawn.token_ids, logits.argmax(-1))
    drawn = grpojit.linear_sample(hidden, weight, seeds_for(hidden), bias=bias, validate=True)
    assert_describes(drawn, filtered(logits), 2e-3 if shift else 1e-4)
