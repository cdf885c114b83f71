"""`tree_attention` on each route. On the CPU, a stand-in takes FlashAttention's place."""

import functools
import random

import pytest
import torch
from attention_support import (
    comb_tree,
    dense_attention,
    flash_backward,
    flash_forward,
    group_tree,
    random_tree,
    visible,
)
from support import assert_near, needs_gpu, on_each_device, tolerance_of
from torch.utils.checkpoint import checkpoint

import grpojit
from grpojit._attention import flash, matmuls, routes
from grpojit._attention.tree import tree_of

ROUTES = {"library": None, "flash": flash, "matmuls": matmuls}
each_route = pytest.mark.parametrize("route", ROUTES, indirect=True)
on_flash = pytest.mark.parametrize("route", ["flash"], indirect=True)


@pytest.fixture
def route(request, monkeypatch, device):
    """Forces a route. Returns the most precise dtype that it takes on the device."""
    chosen = ROUTES[request.param]
    monkeypatch.setattr(routes, "_is_native", lambda *_: chosen is None)
    monkeypatch.setattr(routes, "_gathering_route", lambda *_: chosen)
    monkeypatch.setattr(matmuls, "_MOST_QUERIES", 24)
    monkeypatch.setattr(matmuls, "_MOST_SCORES", 15000)
    if device == "cpu":
        monkeypatch.setattr(flash, "_attend", flash_forward)
        monkeypatch.setattr(flash, "_differentiate", flash_backward)
    return torch.float16 if (chosen, device) == (flash, "cuda") else torch.float32


def make_inputs(tree, device="cpu", dtype=torch.float32, heads=(4, 2), sizes=(16, 16)):
    generator = torch.Generator().manual_seed(len(tree))
    shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])
    q, k, v = (
        torch.randn(len(tree), *shape, generator=generator).to(device, dtype).requires_grad_()
        for shape in shapes
    )
    return q, k, v, torch.tensor(tree, dtype=torch.int32, device=device)


def results_of(attend, q, k, v, ends, sinks=None, **settings):
    """The output and the gradients, under an upstream gradient that any dtype holds exactly."""
    output = attend(q, k, v, ends, sinks=sinks, **settings)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    leaves = [q, k, v] if sinks is None else [q, k, v, sinks]
    return output, *torch.autograd.grad(output, leaves, upstream.bfloat16().to(output))


def exact_results(q, k, v, ends, sinks=None, **settings):
    sinks = None if sinks is None else sinks.double()
    return results_of(dense_attention, q.double(), k.double(), v.double(), ends, sinks, **settings)


def check(*inputs, attend=grpojit.tree_attention, **settings):
    got = results_of(attend, *inputs, **settings)
    assert got[0].dtype == inputs[0].dtype
    for ours, exact in zip(got, exact_results(*inputs, **settings), strict=True):
        if exact.any():
            assert_near(ours, exact, tolerance_of(inputs[0].dtype))
        else:
            # A token that sees only itself gives q and k no gradient, but for rounding.
            assert ours.abs().max() < 1e-4


TREES = {
    "one token": [1],
    "lone tokens": group_tree(0, [1] * 5),
    "chain": group_tree(70, []),
    "unshared": group_tree(0, [30, 1, 17]),
    "group": group_tree(20, [9, 1, 40, 2]),
    "siblings": group_tree(5, [1] * 40),
    "comb": comb_tree(30),
    "random": random_tree(150, 0.12),
}


@on_each_device
@each_route
@pytest.mark.parametrize("tree", TREES)
def test_any_tree_matches_float64(device, route, tree):
    for window in None, 1, 6:
        check(*make_inputs(TREES[tree], device, route), window=window)


@on_each_device
@each_route
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_inputs_with_sinks_and_values_of_another_size(device, route, dtype):
    sinks = torch.linspace(-2, 3, 6, device=device).requires_grad_()
    for sizes in (20, 7), (24, 200):
        inputs = make_inputs(TREES["random"], device, dtype, (6, 2), sizes)
        check(*inputs, sinks=sinks, scale=0.3, window=20)


@on_each_device
@pytest.mark.parametrize("route", ["library", "matmuls"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_softcap_and_large_heads(device, route, dtype):
    check(*make_inputs(TREES["random"], device, dtype), softcap=1.5, window=9)
    check(*make_inputs(TREES["group"], device, dtype, (2, 2), (512, 300)))


@on_each_device
@each_route
def test_strided_and_misaligned_inputs_and_a_broadcast_upstream(device, route):
    q, k, v, ends = make_inputs(TREES["group"], device, route)
    by_head = q.transpose(0, 1).contiguous().transpose(0, 1)
    shifted = torch.nn.functional.pad(k, (1, 2))[..., 1:-2]
    spaced = v.repeat_interleave(2, 2)[..., ::2]
    check(by_head, shifted, spaced, ends.long().repeat_interleave(2)[::2])
    fused = torch.cat([q, k, v], 1)
    check(*fused.split([4, 2, 2], 1), ends)
    (got,) = torch.autograd.grad(grpojit.tree_attention(q, k, v, ends).sum(), v)
    (exact,) = torch.autograd.grad(
        dense_attention(q.double(), k.double(), v.double(), ends).sum(), v
    )
    assert_near(got, exact, tolerance_of(route))


@on_each_device
@on_flash
@pytest.mark.parametrize("keeps_lists", [False, True])
def test_pieces_are_bounded_and_add_up(device, route, monkeypatch, keeps_lists):
    monkeypatch.setattr(flash, "_LEAST_TOKENS", 1)
    monkeypatch.setattr(flash, "_KEYS_PER_TOKEN", 1)
    monkeypatch.setattr(flash, "_KEPT_KEYS_PER_TOKEN", 99 * keeps_lists)
    tree = group_tree(50, [3] * 12)
    tree += [len(tree) + end for end in group_tree(0, [2] * 30)]
    inputs = make_inputs(tree, device, route)
    for window in None, 30:
        check(*inputs, window=window)
        pieces = tree_of(inputs[3]).derive(flash._cut_pieces, window)
        assert {piece.gathers for piece in pieces} == {False, True}
        assert all(piece.sequences[1][-1] <= len(tree) for piece in pieces)
        assert any(piece._keys is not None for piece in pieces) == keeps_lists


@on_each_device
@each_route
def test_any_numbers_of_heads(device, route):
    for heads in (1, 1), (3, 1), (3, 3):
        check(*make_inputs(TREES["random"], device, route, heads), window=2**40)


def test_batches_of_products_are_few_and_bounded():
    for tree, most in (group_tree(0, [512] * 32), 2), (group_tree(30000, [500] * 8), 300):
        batches = tree_of(torch.tensor(tree)).derive(matmuls._cut_batches, None, 12)
        assert len(batches) <= most
        for rows, size, ancestors in batches:
            assert (rows.stop - rows.start) * 12 * (size + ancestors) <= matmuls._MOST_SCORES


def test_a_long_run_shares_no_call_with_many_short_ones():
    def pieces_of(tree):
        return tree_of(torch.tensor(tree)).derive(flash._cut_pieces, None)

    long, *short = pieces_of(group_tree(0, [8000] + [2] * 500))
    assert len(long.sequences[0]) < 20
    assert [piece.sequences[2:] for piece in short] == [(2, 2)]
    assert not any(piece.gathers for piece in (long, *short))
    assert len(pieces_of(group_tree(200, [300, 900, 2500, 8000] * 2))) == 1


@on_each_device
@each_route
def test_a_tree_is_derived_once_until_it_changes(device, route):
    q, k, v, ends = make_inputs(comb_tree(10), device, route)
    output, tree = grpojit.tree_attention(q, k, v, ends), tree_of(ends)
    derived = dict(tree._derived), vars(tree).get("index")
    again = checkpoint(grpojit.tree_attention, q, k, v, ends, use_reentrant=True)
    again.sum().backward()
    assert tree_of(ends) is tree
    assert (tree._derived, vars(tree).get("index")) == derived
    ends.fill_(20)
    check(q, k, v, ends)
    assert_near(torch.autograd.grad(output.sum(), v)[0], v.grad)
    with torch.inference_mode():
        ends = ends.clone()
        grpojit.tree_attention(q, k, v, ends)
        ends.copy_(torch.tensor(comb_tree(10)))
        assert torch.equal(grpojit.tree_attention(q, k, v, ends), output)


@on_each_device
@each_route
def test_only_the_inputs_and_two_outputs_are_saved(device, route):
    inputs, saved = make_inputs(TREES["siblings"], device, route), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        output = grpojit.tree_attention(*inputs)
    assert [each.shape for each in saved] == [
        *(each.shape for each in inputs[:3]),
        output.shape,
        (4, 45),
    ]


@on_each_device
@each_route
def test_a_bad_tree_is_named(device, route):
    rng, refusals = random.Random(0), 0
    for seed in range(40):
        tree = random_tree(12, 0.3, seed)
        tree[rng.randrange(12)] = rng.choice([*range(-1, 15), 2**31 - 1])
        faults = [
            rf"subtree_ends\[{i}\] " + ("lies past the end" if i < end <= 12 else "is not above")
            for i, end in enumerate(tree)
            if not i < end <= min([12, *(each for each in tree[:i] if each > i)])
        ]
        inputs = make_inputs(tree, device, route)
        if not faults:
            check(*inputs)
            continue
        refusals += 1
        for _ in range(2):
            with pytest.raises(ValueError, match=faults[0]):
                grpojit.tree_attention(*inputs)
    assert 20 < refusals < 40


@on_each_device
@pytest.mark.parametrize(
    ("name", "spoil", "error", "cause"),
    [
        (
            "q",
            lambda q: q[None],
            ValueError,
            r"q has shape \[1, 8, 4, 16\]; wanted \[N, heads, D\]",
        ),
        ("q", torch.Tensor.double, ValueError, "q has dtype torch.float64"),
        ("q", lambda q: q[:, :3], ValueError, "k has 2 heads, which does not divide q's 3"),
        ("k", lambda k: k[..., :8], ValueError, r"k has shape .*wanted \[8, kv_heads, 16\]"),
        ("k", torch.Tensor.half, ValueError, "k has dtype torch.float16; wanted torch.float32"),
        ("v", lambda v: v[:7], ValueError, "v has shape"),
        ("v", lambda v: v.repeat(1, 1, 65), ValueError, "v has heads of size 1040"),
        ("v", lambda v: v.to("meta"), ValueError, "v is on meta"),
        ("subtree_ends", lambda ends: ends[:7], ValueError, "subtree_ends has shape"),
        ("subtree_ends", torch.Tensor.float, ValueError, "subtree_ends has dtype"),
        ("subtree_ends", torch.Tensor.tolist, TypeError, "subtree_ends is a list"),
        ("subtree_ends", lambda ends: ends.long() + 2**32, ValueError, "is not above 0"),
        ("sinks", lambda _: torch.zeros(2), ValueError, r"sinks has shape \[2\]; wanted \[4\]"),
        ("scale", lambda _: torch.nan, ValueError, "scale is nan"),
        ("scale", lambda _: torch.ones(()).requires_grad_(), ValueError, "requires a gradient"),
        ("window", lambda _: 0, ValueError, "window is 0"),
        ("window", lambda _: 2.5, ValueError, "wanted a whole number"),
        ("softcap", lambda _: 0, ValueError, "softcap is 0"),
    ],
)
def test_a_bad_argument_is_named(device, name, spoil, error, cause):
    given = dict(
        zip(["q", "k", "v", "subtree_ends"], make_inputs(comb_tree(4), device), strict=True)
    )
    with pytest.raises(error, match=cause):
        grpojit.tree_attention(**given | {name: spoil(given.get(name))})


@on_each_device
def test_no_tokens(device):
    sinks = torch.ones(4, device=device, requires_grad=True)
    output, *_, grad_sinks = results_of(grpojit.tree_attention, *make_inputs([], device), sinks)
    assert (output.shape, grad_sinks.tolist()) == ((0, 4, 16), [0] * 4)


@on_each_device
@each_route
def test_autocast_rounds_the_inputs_and_nothing_else(device, route):
    q, k, v, ends = make_inputs(TREES["group"], device)
    sinks = torch.linspace(-1, 1, 4, device=device).requires_grad_()
    want = grpojit.tree_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), ends, sinks=sinks)
    with torch.autocast(device, torch.bfloat16):
        output, *gradients = results_of(grpojit.tree_attention, q, k, v, ends, sinks)
        assert torch.equal(grpojit.tree_attention(q, k, v.bfloat16(), ends, sinks=sinks), want)
    assert [each.dtype for each in (output, *gradients)] == [torch.bfloat16] + [torch.float32] * 4


def test_a_second_derivative_is_an_error():
    q, k, v, ends = make_inputs(TREES["group"])
    output = grpojit.tree_attention(q, k, v, ends)
    (gradient,) = torch.autograd.grad(output.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum() + k.sum(), k)


@on_each_device
def test_one_full_graph_serves_every_tree(device):
    torch.compiler.reset()
    backend, dtype = (
        ("inductor", torch.float16) if device == "cuda" else ("aot_eager", torch.float32)
    )
    compiled = torch.compile(grpojit.tree_attention, fullgraph=True, dynamic=True, backend=backend)
    sinks = torch.linspace(-1, 1, 4, device=device).requires_grad_()
    for index, tree in enumerate([TREES["group"], TREES["random"], random_tree(150, 0.3)]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            inputs = make_inputs(tree, device, dtype, sizes=(24, 8))
            check(*inputs, attend=compiled, sinks=sinks, window=9, scale=0.2)
    inputs[3][5] = 0
    with pytest.raises(ValueError, match="is not above 5"):
        compiled(*inputs, sinks=sinks, window=9, scale=0.2)


@needs_gpu
@pytest.mark.parametrize(
    ("dtype", "sizes", "settings"),
    [
        (torch.bfloat16, (128, 128), {}),
        (torch.bfloat16, (64, 64), {"window": 128}),
        (torch.float16, (192, 128), {"window": 700}),
        (torch.bfloat16, (256, 256), {}),
        (torch.bfloat16, (256, 256), {"softcap": 5.0, "window": 300}),
        (torch.bfloat16, (512, 512), {}),
        (torch.float32, (128, 128), {}),
    ],
)
def test_large_trees_on_the_route_that_a_gpu_chooses(dtype, sizes, settings):
    for tree in random_tree(2500, 0.01), group_tree(700, [1] * 1000), comb_tree(1000):
        check(*make_inputs(tree, "cuda", dtype, sizes=sizes), **settings)


def flash_on_plain_sequences(q, k, v, ends, sinks):
    """Each path to a leaf is a sequence, and a shared token's output is its first copy's."""
    tokens = torch.arange(len(ends), device=ends.device)
    paths = visible(ends)[ends == tokens + 1]
    copies, lengths = paths.nonzero()[:, 1], paths.sum(1)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    plain = (each.float()[copies].to(each.dtype) for each in (q, k, v))
    sequences = offsets, offsets, int(lengths.max()), int(lengths.max())
    output = torch.ops.aten._flash_attention_forward(*plain, *sequences, 0.0, True, False)[0]
    return output[(copies == tokens[:, None]).int().argmax(1)]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
@each_route
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tree", [group_tree(300, [200, 77, 513]), group_tree(1000, [20] * 80)])
def test_errors_are_no_larger_than_flash_attentions(device, route, dtype, tree):
    inputs = make_inputs(tree, device, dtype, (8, 2), (128, 128))
    ours = results_of(grpojit.tree_attention, *inputs)
    theirs = results_of(flash_on_plain_sequences, *inputs)
    for own, other, exact in zip(ours, theirs, exact_results(*inputs), strict=True):
        # Equally accurate sums round differently, which moves an error's norm by less than this.
        assert (own - exact).norm() <= 1.01 * (other - exact).norm()


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_deterministic_algorithms_give_the_same_bits(dtype, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    inputs = make_inputs(group_tree(1500, [300] * 8), "cuda", dtype, sizes=(64, 64))
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (results_of(grpojit.tree_attention, *inputs) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


@needs_gpu
def test_a_cuda_graph_follows_the_tree_that_it_is_given():
    q, k, v, ends = make_inputs(random_tree(200, 0.1), "cuda", torch.bfloat16)
    attend = functools.partial(grpojit.tree_attention, q.detach(), k.detach(), v.detach(), ends)
    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = attend()
    ends.copy_(torch.tensor(comb_tree(100)))
    graph.replay()
    assert_near(output, exact_results(q, k, v, ends)[0], tolerance_of(q.dtype))
