"""`--model`: which head it finds in a Hugging Face model's files."""

import json
import os
import re
import subprocess
import sys

import pytest
from conftest import BUILD, ROOT

HOST = ["--arch", "host"]
SIZES = {"vocab_size": 96, "hidden_size": 16}


def warmed(stderr, field="Gradient"):
    return set(re.findall(rf"\b{field}=(\w+)", stderr))


def dtypes_in(stderr):
    """Less fp32, in which the operations on hidden states keep their logits in any case."""
    return warmed(stderr, "Logit") - {"fp32"}


def prewarm(command, folder, *flags, code=0, **config):
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return command("prewarm", "--model", folder, *HOST, *flags, code=code).stderr


def write_weights(path, **dtypes):
    header = {
        name: {"dtype": d, "shape": [0], "data_offsets": [0, 0]} for name, d in dtypes.items()
    }
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"vocab_size": 96, "hidden_size": 16, "torch_dtype": "bfloat16"}, "Vocab=96 Logit=bf16"),
        (
            {"vocab_size": 96, "n_embd": 16, "dtype": "float32", "limit": [0, float("inf")]},
            "Vocab=96 Logit=fp32",
        ),
        (
            {
                "dtype": "float16",
                "vocab_size": 3,
                "vision_config": {"hidden_size": 1},
                "text_config": {
                    "vocab_size": 42,
                    "hidden_size": 8,
                    "dtype": None,
                    "final_logit_softcapping": 30.0,
                    "logit_scale": 0.0625,
                },
            },
            "Vocab=42 Logit=fp16 Softcap",
        ),
    ],
)
def test_model_configs(grpojit, tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = grpojit("prewarm", "--model", tmp_path, *HOST).stderr
    assert expected in report
    assert ("Softcap" in report) == ("Softcap" in expected)
    assert grpojit.json("prewarm", "--model", tmp_path / "config.json", *HOST)["compiled"] == 0


def test_a_wrong_model_config_names_the_field(grpojit, tmp_path):
    config = tmp_path / "config.json"
    prewarm = ["prewarm", "--model", config, *HOST]
    config.write_text('{"text_config": {"vocab_size": "many"}}')
    assert "text_config.vocab_size" in grpojit(*prewarm, code=2).stderr
    config.write_text('{"text_config": {"hidden_size": 8}}')
    assert "vocab_size is missing; give it with --vocab" in grpojit(*prewarm, code=2).stderr
    config.write_text('{"vocab_size": 96}')
    assert "hidden_size is missing; give it with --hidden" in grpojit(*prewarm, code=2).stderr


def test_flags_override_the_config_before_it_is_judged(grpojit, tmp_path):
    config = {"vocab_size": "many", "hidden_size": [1], "dtype": "float8_e4m3fn"}
    flags = ["--vocab", 96, "--hidden", 16]
    assert "give it with --dtype" in prewarm(grpojit, tmp_path, *flags, code=2, **config)
    report = prewarm(grpojit, tmp_path, *flags, "--dtype", "fp16")
    assert (warmed(report, "Vocab"), dtypes_in(report)) == ({"96"}, {"fp16"})
    assert "note" not in report


@pytest.mark.parametrize("config", [{}, {"torch_dtype": "auto"}, {"dtype": None}])
def test_with_no_dtype_and_no_weights_bf16_is_warmed_too(grpojit, tmp_path, config):
    report = prewarm(grpojit, tmp_path, **SIZES, **config)
    assert dtypes_in(report) == {"bf16"}
    assert "taking fp32 and bf16" in report


def test_an_fp32_model_is_also_warmed_for_bf16_autocast(grpojit, tmp_path):
    assert dtypes_in(prewarm(grpojit, tmp_path, **SIZES, dtype="float32")) == {"bf16"}
    assert dtypes_in(prewarm(grpojit, tmp_path, "--dtype", "fp32")) == set()


def test_the_weights_give_a_dtype_that_the_config_lacks(grpojit, tmp_path):
    weights = tmp_path / "model.safetensors"
    write_weights(weights, d="BF16", a="I64", b="F8_E4M3", c="F16")
    report = prewarm(grpojit, tmp_path, text_config=SIZES | {"dtype": "bfloat16"})
    assert dtypes_in(report) == {"fp16"}
    assert "note" not in report
    weights.write_text("version https://git-lfs.github.com/spec/v1")
    assert "not a safetensors file" in prewarm(grpojit, tmp_path)


def small_gemma(transformers):
    layer = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    layer["num_attention_heads"] = 2
    config = transformers.Gemma3Config(
        text_config=layer | {"vocab_size": 96, "num_key_value_heads": 1, "head_dim": 8},
        vision_config=layer | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    return transformers.Gemma3ForConditionalGeneration(config)


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
@pytest.mark.parametrize("outer_dtype", [None, "bfloat16"])
def test_the_dtype_is_the_one_that_transformers_loads(grpojit, tmp_path, shard_size, outer_dtype):
    transformers = pytest.importorskip("transformers")
    model = small_gemma(transformers).half()
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    config = json.loads((tmp_path / "config.json").read_text())
    # What a cast after loading leaves behind.
    config["text_config"]["dtype"] = "float32"
    report = prewarm(grpojit, tmp_path, **config | {"dtype": outer_dtype})
    loaded = type(model).from_pretrained(tmp_path, dtype="auto").lm_head.weight.dtype
    assert dtypes_in(report) == {{"torch.float16": "fp16", "torch.bfloat16": "bf16"}[str(loaded)]}


@pytest.mark.parametrize(
    ("vocab", "ranks", "shards"),
    [(96, 1, {96}), (512, 2, {256}), (301, 2, {151, 150, 256, 45}), (96, 2, {48, 96, 1})],
)
def test_tensor_parallel_warms_each_shard(grpojit, vocab, ranks, shards):
    report = grpojit("prewarm", "--vocab", vocab, "--tensor-parallel", ranks, *HOST).stderr
    assert warmed(report, "Vocab") == set(map(str, shards))


def test_a_hub_id_is_found_through_huggingface_hub(grpojit, tmp_path):
    pytest.importorskip("huggingface_hub")
    repository = tmp_path / "models--lab--tiny"
    commit = "0" * 40
    for name, text in [
        ("refs/main", commit),
        (f"snapshots/{commit}/config.json", json.dumps(SIZES | {"dtype": "float16"})),
    ]:
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    environment = grpojit.env | {
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.fspath(ROOT / "lib/python"),
    }
    program = f"import _grpojit as g; g.ROOT = g.Path({str(BUILD)!r}); g.main()"

    def through_python(*model):
        command = [sys.executable, "-c", program, "prewarm", *model, *HOST]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    for model in [["--model", "lab/tiny"], ["--model=lab/tiny"]]:
        assert dtypes_in(through_python(*model).stderr) == {"fp16"}
    absent = through_python("--model", "lab/absent")
    assert (absent.returncode, "lab/absent is no local path" in absent.stderr) == (2, True)
    assert "huggingface_hub" in grpojit("prewarm", "--model", "lab/tiny", code=2).stderr
