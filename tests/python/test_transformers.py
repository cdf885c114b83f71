"""The sampler inside transformers' own `generate`."""

import pytest
import torch
from support import assert_near, on_each_device

import grpojit

transformers = pytest.importorskip("transformers")
from grpojit.transformers import SamplingProcessor  # noqa: E402

PROMPTS = torch.tensor([[5, 6, 7], [5, 6, 7], [8, 9, 10]])
FILTERS = {"temperature": 0.8, "top_p": 0.9, "max_support": 96}


def make_model(device="cpu"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=96, num_hidden_layers=1, initializer_range=0.3, eos_token_id=None, **sizes
    )
    return transformers.LlamaForCausalLM(config).to(device)


def generate(model, *processors, **options):
    options = {"max_new_tokens": 12, "pad_token_id": 0} | options
    return model.generate(PROMPTS.to(model.device), logits_processor=list(processors), **options)


@on_each_device
@pytest.mark.parametrize("options", [{"do_sample": False}, {"do_sample": True, "top_k": 5}])
def test_it_draws_what_sample_does_and_the_trainer_replays_that(device, options):
    model, seeds = make_model(device), torch.tensor([3, 4, 5], device=device)
    processor = SamplingProcessor(seeds, **FILTERS)
    output = generate(model, processor, return_dict_in_generate=True, output_logits=True, **options)
    drawn, logits = processor.samples(output.sequences), torch.stack(output.logits, 1)
    positions = torch.arange(12, device=device).expand(3, 12)
    want = grpojit.sample(logits, seeds[:, None].expand(3, 12), positions=positions, **FILTERS)
    torch.testing.assert_close(drawn, want, atol=0, rtol=0)
    assert torch.equal(drawn.token_ids, output.sequences[:, 3:])
    assert not torch.equal(*drawn.token_ids[:2])
    hidden = model.model(output.sequences).last_hidden_state[:, 2:-1]
    replayed, _ = grpojit.linear_logprobs(
        hidden,
        model.lm_head.weight,
        drawn.token_ids,
        temperature=0.8,
        support_ids=drawn.support_ids,
    )
    assert_near(replayed, drawn.logprobs)


def test_rows_that_end_early_keep_their_draws():
    model, seeds = make_model(), torch.arange(3)
    whole, cut = SamplingProcessor(seeds), SamplingProcessor(seeds)
    want = whole.samples(generate(model, whole))
    sequences = generate(model, cut, eos_token_id=want.token_ids[0, 2].item())
    got = cut.samples(sequences)
    assert torch.equal(got.token_ids, sequences[:, 3:])
    assert not got.token_ids[0, 3:].any()
    assert torch.equal(got.logprobs[0, :3], want.logprobs[0, :3])


def test_the_default_seeds_follow_pytorchs_and_differ_by_row():
    def sequences(seed):
        torch.manual_seed(seed)
        return generate(model, SamplingProcessor(), do_sample=True, num_return_sequences=2)

    model = make_model()
    assert torch.equal(sequences(1), sequences(1))
    assert len(torch.cat([sequences(1), sequences(2)]).unique(dim=0)) == 12


def test_a_mistake_is_named():
    model, processor = make_model(), SamplingProcessor()
    generate(model, processor)
    with pytest.raises(RuntimeError, match="make a new one for each call"):
        generate(model, processor)
    for later, options in [
        ([lambda _, scores: scores.roll(1, -1)], {}),
        ([], {"num_beams": 2}),
    ]:
        processor = SamplingProcessor()
        sequences = generate(model, processor, *later, **options)
        with pytest.raises(ValueError, match="not what this processor drew"):
            processor.samples(sequences)
    with pytest.raises(ValueError, match="top_p is 95"):
        SamplingProcessor(top_p=95)
    with pytest.raises(TypeError, match="counts the positions"):
        SamplingProcessor(positions=torch.arange(3))
