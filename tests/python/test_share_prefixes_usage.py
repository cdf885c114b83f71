"""A model that shares prefixes, among losses, caches, wrappers, copies and the compiler."""

import copy
import io
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from share_support import (
    SEQUENCES,
    assert_runs_as_it_was,
    assert_same,
    assert_shares,
    gradient_of,
    live_of,
    loss_of,
    packed,
    padded,
    saved_tokens,
    tiny,
)
from support import assert_near, needs_gpu, on_each_device
from torch._dynamo.testing import CompileCounterWithBackend

import grpojit

pytestmark = pytest.mark.filterwarnings("error:grpojit")
RIGHT = (0,) * len(SEQUENCES)


def test_importing_grpojit_does_not_import_transformers():
    script = "import sys, grpojit; grpojit.share_prefixes; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_it_names_what_it_cannot_take():
    with pytest.raises(TypeError, match="needs a transformers model, not a Linear"):
        grpojit.share_prefixes(torch.nn.Linear(1, 1))
    model = tiny()
    grpojit.share_prefixes(model)
    with pytest.raises(ValueError, match="hidden_at must be a bool tensor"):
        model.model(**padded(), hidden_at=live_of(padded())[:, 1:])


def test_it_counts_tokens_and_leaves_a_batch_with_nothing_to_gain():
    model, call = tiny(), padded(left=RIGHT)
    sharing = grpojit.share_prefixes(model)
    hidden = model.model(**call).last_hidden_state
    assert not hidden[~live_of(call)].any()
    assert (sharing.tokens_given, sharing.tokens_computed) == (7 * 23, 6 + 12 + 5 + 2 + 13 + 2)
    before, ids = saved_tokens(sharing), torch.arange(40).view(4, 10)
    for plain in {}, {"attention_mask": torch.zeros_like(ids)}:
        assert torch.equal(model(ids, **plain).logits, tiny()(ids, **plain).logits)
    assert saved_tokens(sharing) == before


@on_each_device
@pytest.mark.parametrize("way", ["padded", "packed", "paused", "tuple"])
def test_hidden_at_gives_only_those_positions(way, device):
    model, call = tiny(device=device), (packed if way == "packed" else padded)(device)
    at = live_of(call) & (call["input_ids"] % 3 > 0)
    want = model.model(**call).last_hidden_state[at][None]
    sharing = grpojit.share_prefixes(model)
    sharing.paused = way == "paused"
    got = model.model(**call, hidden_at=at, return_dict=way != "tuple")
    assert isinstance(got, tuple) == (way == "tuple")
    assert_near(got[0], want)
    assert_near(gradient_of(model, got[0].sin().sum()), gradient_of(model, want.sin().sum()))
    assert sharing.checked == bool(saved_tokens(sharing)) == (way != "paused")


@pytest.mark.parametrize("adapted", [False, True])
def test_a_loss_shares_unless_it_reads_padding(adapted):
    model, stock = tiny(), tiny()
    sharing = grpojit.share_prefixes(model)
    if adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))

    def saving(call, masked):
        ids, mask, before = call["input_ids"], call["attention_mask"], saved_tokens(sharing)
        labels = ids.masked_fill((mask == 0) & masked, -100)
        assert_near(
            *(each(ids, attention_mask=mask, labels=labels).loss for each in (model, stock))
        )
        return saved_tokens(sharing) - before

    assert saving(padded(left=RIGHT), masked=True)
    with pytest.warns(UserWarning, match="a label is predicted from padding"):
        assert not saving(padded(), masked=True)
    assert not saving(padded(left=RIGHT), masked=False)


@on_each_device
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_generation_and_decoding_loops_are_as_they_were(kind, device):
    model, stock = tiny(kind, device), tiny(kind, device)
    sharing = grpojit.share_prefixes(model)
    ids = torch.tensor([tokens[:20] for tokens in SEQUENCES[:3]], device=device)
    assert torch.equal(*(each.generate(ids, max_new_tokens=2) for each in (model, stock)))
    assert (sharing.checked, sharing.tokens_given) == (False, 0)

    def decode(model, keep):
        given = ids.clone()
        cache = model(given, return_dict=False)[1]
        given.zero_()
        return model(ids[:, :1], past_key_values=keep(cache)).logits

    with torch.no_grad():
        for keep in (lambda c: c), copy.deepcopy, lambda c: c.reorder_cache(ids[:, 0] - 3) or c:
            assert torch.equal(decode(model, keep), decode(stock, keep))
    assert saved_tokens(sharing)


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["qwen2", "lfm2"])
@pytest.mark.filterwarnings("error:`is_gradient_checkpointing`")
def test_each_recomputation_sees_its_own_tree(kind, reentrant, device):
    calls = padded(device), padded(device, RIGHT, sequences=SEQUENCES[:1:-1])
    gradients = []
    for shared in False, True:
        model = tiny(kind, device).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        sharing = grpojit.share_prefixes(model) if shared else None
        loss = sum(loss_of(model(**call), call) for call in calls)
        with torch.no_grad():
            model(**packed(device))
        gradients.append(gradient_of(model, loss))
    assert saved_tokens(sharing)
    assert_near(*gradients)


@on_each_device
def test_the_check_leaves_no_trace_and_no_stale_autocast_weights(device):
    def count(module, _):
        module.calls += 1 + 0 * torch.rand((), device=device)

    model, call = tiny(device=device).train(), padded(device)
    model.model.layers[0].eval()
    model.model.norm.register_buffer("calls", torch.zeros((), device=device))
    model.model.norm.register_forward_pre_hook(count)
    after = []
    for each in copy.deepcopy(model), model:
        sharing = grpojit.share_prefixes(model)
        torch.manual_seed(1)
        with torch.autocast(device, torch.bfloat16):
            gradient = gradient_of(each, loss_of(each(**call), call))
        modes = [module.training for module in each.modules()]
        after.append((modes, len(gradient), each.model.norm.calls, torch.rand((), device=device)))
    assert saved_tokens(sharing)
    assert after[0] == after[1]


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_copies_share_on_their_own_and_undo_restores_everything(kind, tmp_path):
    def state():
        attributes = [set(vars(module)) for module in model.modules()]
        return attributes, dict(vars(model.config)), list(model.state_dict())

    model, stock, call = tiny(kind), tiny(kind), padded()
    # Saving fills in the config.
    model.save_pretrained(tmp_path / "stock")
    before = state()
    sharing = grpojit.share_prefixes(model)
    assert grpojit.share_prefixes(model.model) is sharing
    model(**call)
    assert state()[1:] == before[1:]
    model.save_pretrained(tmp_path / "shared")
    for file in (tmp_path / "shared").iterdir():
        assert file.read_bytes() == (tmp_path / "stock" / file.name).read_bytes()
    torch.save(model, pickled := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)

    sharing.undo()
    assert state() == before
    assert torch.equal(model(**call).logits, stock(**call).logits)
    torch.nn.init.zeros_(model.get_input_embeddings().weight)
    for each in copies:
        assert_same(each, stock, call)
        assert saved_tokens(grpojit.share_prefixes(each)) == 2 * saved_tokens(sharing)


@on_each_device
def test_lora_shares_and_prompt_tuning_does_not(device):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    assert_shares(peft.get_peft_model(tiny(device=device), lora), padded(device))
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, call = peft.get_peft_model(tiny(device=device), prompt), padded(device)
    assert_runs_as_it_was(model, call, "inputs_embeds")
    want = model(**call).logits[:, 3:][live_of(call)]
    assert_near(model(**call, hidden_at=live_of(call)).logits[0], want)


def test_adapters_that_differ_by_row_run_as_they_were():
    def adapted(**settings):
        lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
        return peft.get_peft_model(tiny(), lora).eval()

    assert_runs_as_it_was(adapted(alora_invocation_tokens=[40, 50]), padded(), "for each row")
    model, mixed = adapted(), {"adapter_names": ["default"] * 2 + ["__base__"] * 5}
    assert not assert_runs_as_it_was(model, padded() | mixed, "for each row").checked
    stock = adapted()
    assert_same(model, stock, padded())
    assert saved_tokens(grpojit.share_prefixes(model))


def test_compiled_blocks_do_not_recompile_for_each_tree():
    model, stock, counter = tiny("lfm2"), tiny("lfm2"), CompileCounterWithBackend("eager")
    sharing = grpojit.share_prefixes(model)
    for layer in model.model.layers:
        layer.compile(backend=counter, fullgraph=True, dynamic=True)
    for count in 7, 6, 5:
        call = padded(width=30 - count, sequences=SEQUENCES[:count])
        got, want = (gradient_of(each, loss_of(each(**call), call)) for each in (model, stock))
        assert_near(got, want)
    assert saved_tokens(sharing)
    assert counter.frame_count == 2


def test_a_compiled_model_shares():
    model, call = torch.compile(tiny(num_hidden_layers=1), backend="eager"), padded()
    sharing = grpojit.share_prefixes(model)
    want = tiny(num_hidden_layers=1)(**call)
    assert_near(loss_of(model(**call), call), loss_of(want, call))
    assert saved_tokens(sharing)


@needs_gpu
def test_ligers_layers_share_on_cuda():
    liger = pytest.importorskip("liger_kernel.transformers")
    model = tiny("qwen3", "cuda")
    # These would replace transformers' own classes for the other tests.
    module = transformers.models.qwen3.modeling_qwen3
    before = dict(vars(module))
    try:
        liger.apply_liger_kernel_to_qwen3(model=model, fused_linear_cross_entropy=False)
        assert_shares(model, padded("cuda"), packed("cuda"))
    finally:
        vars(module).update(before)
