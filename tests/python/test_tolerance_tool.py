"""`python -m grpojit.tolerance`, on a tiny model."""

import dataclasses
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import assert_near, on_each_device
from trl_runs import numbered_tokenizer
from trl_support import SIZES, VOCAB

from grpojit.tolerance.__main__ import main
from grpojit.tolerance.rollout import Rollout
from grpojit.tolerance.sampling import Sampler

END_IDS = [1, 20, 30, 40]


def saved_model(directory, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The tool must sample from the whole policy, whatever the model's defaults.
    model.generation_config.update(do_sample=True, top_k=1, eos_token_id=END_IDS)
    model.save_pretrained(directory)
    numbered_tokenizer(VOCAB).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("model"), transformers.LlamaConfig(**SIZES))


def peaked_rollout(vocab=4096, positions=256):
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, positions, 32), torch.randn(vocab, 32) / 8
    # A shared direction gives the ids very unequal frequencies, as in a language.
    hidden[..., 0], weight[:, 0] = 4, -torch.arange(1, vocab + 1).log()
    ids = torch.distributions.Categorical(logits=hidden @ weight.T).sample()
    mask = (torch.rand(2, positions) < 0.9).to(torch.uint8)
    ids[mask == 0], advantages = -100, torch.tensor([1.0, -0.5])
    return Rollout(hidden.bfloat16(), weight.bfloat16(), ids, mask, advantages)


def report(capsys, *arguments):
    """For each table, each row's cells from `dX work` on."""
    main([*map(str, arguments), "--rounds", "1"])
    tables = capsys.readouterr().out.split("\n\n")[1:-1]
    rows = [[re.split(r"\s\s+", row.strip()) for row in each.split("\n")[2:]] for each in tables]
    assert all(float(row[2]) > 0 for table in rows for row in table)
    return [{row[0]: [float(x) for x in row[3:] if x != "-"] for row in table} for table in rows]


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments)])
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_each_token_comes_with_the_state_that_it_was_drawn_from(model):
    sampler = Sampler(model, torch.float32, torch.device("cpu"))
    batch = sampler.complete(["5 6 7", "8"] * 16, 40)
    for prompt, ids, mask, hidden in zip(
        [[5, 6, 7], [8]] * 16, batch.token_ids, batch.mask, batch.hidden, strict=True
    ):
        drawn = ids[mask].tolist()
        assert set(END_IDS).isdisjoint(drawn[:-1]) and (drawn[-1] in END_IDS or mask.all())
        whole = sampler.model.base_model(torch.tensor([prompt + drawn[:-1]])).last_hidden_state
        assert_near(hidden[mask], whole[0, len(prompt) - 1 :])
    assert not batch.mask.all()
    best = (batch.hidden @ sampler.weight.T).argmax(-1)
    assert (best != batch.token_ids)[batch.mask].any()


def test_a_wider_head_keeps_the_logits():
    narrow = peaked_rollout(vocab=50)
    wide = narrow.widened(80)
    assert wide.weight.shape == (50, 80)
    assert_near(wide.hidden @ wide.weight.T, narrow.hidden @ narrow.weight.T, 1e-2)


def test_a_saved_rollout_gives_the_same_report(model, tmp_path, capsys):
    saved = tmp_path / "rollout.safetensors"
    first = report(capsys, model, "--tokens", 600, "--hidden-size", 48, "--save", saved)
    assert Rollout.load(saved).hidden.shape == (2, 512, 48)
    assert report(capsys, "--rollout", saved) == first


@on_each_device
def test_the_report_shows_what_a_tolerance_saves_and_costs(device, tmp_path, capsys):
    # On a GPU, only a wide head and many tokens repay the sorting.
    rollout = peaked_rollout(positions=4096).widened(4096) if device == "cuda" else peaked_rollout()
    rollout.save(tmp_path / "rollout")
    tables = report(
        capsys, "--rollout", tmp_path / "rollout", "--device", device, "--tolerance", 2e-3, 0.01
    )
    assert [len(table["exact"]) for table in tables] == [5, 5, 2, 2]
    for table in tables:
        assert list(table) == ["exact", "tolerance 0.002", "tolerance 0.01", "bf16 logits"]
        work, error = (
            {name: row[column] for name, row in table.items()}
            for column in (0, len(table["exact"]) // 2)
        )
        assert work["tolerance 0.01"] < work["exact"] == work["bf16 logits"] == 1
        assert 0 < error["exact"] < min(5e-3, error["bf16 logits"])
        assert error["tolerance 0.01"] < error["exact"] + 0.01


def test_prompts_as_windows_saves_them_give_the_same_rollout(model, tmp_path, capsys):
    for name, text in {"clean": b"5 6\n7\n", "windows": b"\xef\xbb\xbf5 6 \r\n\r\n7"}.items():
        (tmp_path / name).write_bytes(text)
        options = "--prompts", tmp_path / name, "--save", tmp_path / f"{name}.out"
        report(capsys, model, "--tokens", 32, *options)
    assert (tmp_path / "clean.out").read_bytes() == (tmp_path / "windows.out").read_bytes()


def test_bad_options_are_named(model, tmp_path, capsys):
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "wide").write_text("5 6", encoding="utf-16")
    for arguments, cause in [
        ([], "model --rollout is required"),
        ([model, "--prompts", tmp_path / "empty"], "holds no prompts"),
        ([model, "--prompts", tmp_path / "wide"], "is not UTF-8"),
        ([model, "--prompts", tmp_path / "absent"], "No such file"),
        ([model, "--tolerance", -1], "gradient_tolerance"),
        ([model, "--tokens", 0], "at least 1"),
        ([model, "--tokens", 8, "--hidden-size", 16], "cannot shrink from 32"),
        ([model, "--save", tmp_path / "absent/out"], "a folder that exists"),
        (["--rollout", tmp_path / "empty"], "cannot read the rollout"),
        (["--rollout", tmp_path / "empty", "--tokens", 8], "need a model"),
    ]:
        assert cause in refusal(capsys, *arguments)


def test_a_model_whose_logits_are_more_than_a_product_is_refused(tmp_path, capsys):
    config = transformers.GraniteConfig(**SIZES, logits_scaling=4.0)
    assert "scales" in refusal(capsys, saved_model(tmp_path, config))


def test_a_wrong_rollout_is_named(tmp_path, capsys):
    rollout, path = peaked_rollout(vocab=50), tmp_path / "rollout"
    for name, wrong, cause in [
        ("mask", None, "mask"),
        ("weight", rollout.weight.float(), "weight must be torch.bfloat16"),
        ("weight", rollout.weight[:, :8].clone(), "of shape [50, 32]"),
        ("token_ids", rollout.token_ids + 50, "outside [0, 50)"),
        ("advantages", torch.zeros(2), "no live token has an advantage"),
        ("hidden", rollout.hidden / 0, "hidden holds a NaN or an infinity"),
    ]:
        tensors = dataclasses.asdict(rollout) | {name: wrong}
        save_file({key: each for key, each in tensors.items() if each is not None}, path)
        assert cause in refusal(capsys, "--rollout", path)
