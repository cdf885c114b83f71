"""Each form of Hopper's attention kernels, against float64."""

import contextlib
import itertools

import pytest
import torch
from attention_support import comb_tree, group_tree, random_tree
from support import assert_near, tolerance_of
from test_tree_attention import check, exact_results, make_inputs, results_of

import grpojit

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="no Hopper GPU",
)
each_size = pytest.mark.parametrize(
    "sizes", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str
)


@contextlib.contextmanager
def deterministic_algorithms(enabled=True):
    torch.use_deterministic_algorithms(enabled, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def under_trunk(tree, tokens=2200):
    """Paths this long make the backward take one pass, unless a window cuts them short."""
    return [tokens + len(tree)] * tokens + [tokens + end for end in tree]


def fused_calls():
    return grpojit.counters()["calls_by_route"]["fused"]


def check_both_backwards(*inputs, **settings):
    exact, before = exact_results(*inputs, **settings), fused_calls()
    for deterministic in False, True:
        with deterministic_algorithms(deterministic):
            results = results_of(grpojit.tree_attention, *inputs, **settings)
        for ours, wanted in zip(results, exact, strict=True):
            assert (ours - wanted).norm() <= tolerance_of(ours.dtype) * wanted.norm() + 1e-3
    assert fused_calls() == before + 4


@each_size
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("softcap", [None, 4.0])
def test_each_form_on_each_kind_of_tree(sizes, dtype, window, softcap):
    cases = [
        ([1], (1, 1)),
        (group_tree(1281, []), (2, 1)),
        (group_tree(130, [1] * 1000), (3, 3)),
        (comb_tree(500), (4, 2)),
        # More items than multiprocessors, so that each takes several.
        (random_tree(2047, 0.005), (24, 4)),
    ]
    for tree, heads in cases:
        inputs = make_inputs(tree, "cuda", dtype, heads, sizes)
        check_both_backwards(*inputs, window=window, softcap=softcap)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (2000, 4.0)])
def test_one_pass_on_each_kind_of_tree(size, window, softcap):
    dtype = torch.float16 if softcap else torch.bfloat16
    for tree in [], group_tree(0, [1] * 1000), comb_tree(500), random_tree(1000, 0.005):
        inputs = make_inputs(under_trunk(tree), "cuda", dtype, (4, 2), (size, size))
        check_both_backwards(*inputs, window=window, softcap=softcap)


@pytest.mark.parametrize(
    ("prompt", "window"), [(200, None), (200, 1), (200, 64), (200, 129), (2000, None)]
)
def test_edges_at_every_offset_within_a_block(prompt, window):
    tree = group_tree(prompt, [129] * 128)
    q, k, v, ends = make_inputs(tree, "cuda", torch.bfloat16, (1, 1), (128, 128))
    check_both_backwards(q, k, v, ends, window=window)


@each_size
def test_sinks_and_scores_far_from_zero(sizes):
    inputs = make_inputs(random_tree(500, 0.01), "cuda", torch.float16, (6, 2), sizes)
    sinks = torch.tensor([-torch.inf, -3, 0, 2, 30, 200], device="cuda", requires_grad=True)
    check(*inputs, sinks=sinks, scale=1.0)


def test_any_strides_take_the_kernel():
    q, k, v, ends = make_inputs(random_tree(300, 0.01), "cuda", torch.bfloat16, sizes=(128, 128))
    by_head = [each.transpose(0, 1).contiguous().transpose(0, 1) for each in (q, k, v)]
    check_both_backwards(*by_head, ends)
    check_both_backwards(*torch.cat([q, k, v], 1).split([4, 2, 2], 1), ends)
    shifted = torch.nn.functional.pad(k, (1, 7))[..., 1:-7]
    check_both_backwards(q, shifted, v[:, :1].expand_as(v), ends)


@each_size
def test_deterministic_algorithms_give_the_same_bits(sizes):
    inputs = make_inputs(group_tree(3100, [300] * 12), "cuda", torch.bfloat16, (8, 2), sizes)
    with deterministic_algorithms():
        runs = [results_of(grpojit.tree_attention, *inputs) for _ in range(4)]
    for first, second in itertools.pairwise(runs):
        assert all(map(torch.equal, first, second))


def test_a_tree_whose_tensors_pass_2_to_the_31_elements():
    short, repeats = group_tree(100, [30, 70, 57]), 2100
    *small, ends = make_inputs(short, "cuda", torch.bfloat16, (32, 1), (128, 128))
    wanted = exact_results(*small, ends)
    upstream = torch.randn(wanted[0].shape, generator=torch.Generator().manual_seed(1))
    large = [each.detach().repeat(repeats, 1, 1).requires_grad_() for each in small]
    starts = torch.arange(repeats, device="cuda")[:, None] * len(short)
    output = grpojit.tree_attention(*large, (ends + starts).flatten())
    gradients = torch.autograd.grad(output, large, upstream.to(output).repeat(repeats, 1, 1))
    for ours, exact in zip((output, *gradients), wanted, strict=True):
        for rows in ours[: len(short)], ours[-len(short) :]:
            assert_near(rows, exact, tolerance_of(ours.dtype))


def test_a_captured_forward_and_backward_follow_their_tree():
    q, k, v, ends = make_inputs(random_tree(600, 0.01), "cuda", torch.bfloat16, sizes=(128, 128))
    upstream = torch.randn(q.shape, generator=torch.Generator().manual_seed(1)).to(q)

    def step():
        leaves = [each.detach().requires_grad_() for each in (q, k, v)]
        output = grpojit.tree_attention(*leaves, ends)
        return output, *torch.autograd.grad(output, leaves, upstream)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    for tree in comb_tree(300), group_tree(200, [150, 250]):
        ends.copy_(torch.tensor(tree))
        graph.replay()
        for ours, exact in zip(results, exact_results(q, k, v, ends), strict=True):
            assert_near(ours, exact, tolerance_of(q.dtype))


def test_a_compiled_graph_takes_the_kernel():
    torch.compiler.reset()
    compiled = torch.compile(
        grpojit.tree_attention, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    before = fused_calls()
    for tree in comb_tree(100), random_tree(333, 0.02):
        check(*make_inputs(tree, "cuda", torch.bfloat16, sizes=(128, 128)), attend=compiled)
    assert fused_calls() == before + 4
