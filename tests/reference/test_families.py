"""Every model family matches transformers, for every checkpoint format, before and after compression."""

import pytest
import torch
from safetensors import safe_open
from transformers import AutoTokenizer

from programs import TEXT, compress, compute_transformers_perplexity, export_dense, get_espalier_logits, load_model
from tiny_models import CHAT_TEMPLATE, FAMILIES, convert_config_to_transformers_4, resave_as_bin, save_model

IDS = torch.randint(256, (70,), generator=torch.Generator().manual_seed(0))
SMALL_RUN = ["--samples", 8, "--length", 48, "--eval", TEXT, "--eval-count", 4]


@torch.no_grad()
def assert_same_logits(model, location):
    torch.testing.assert_close(
        get_espalier_logits(location, IDS.tolist()), model(IDS[None]).logits[0], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits(family, tied, tmp_path):
    assert_same_logits(save_model(family, tmp_path, tie_word_embeddings=tied), tmp_path)


def test_transformers_4_config_keys(tmp_path):
    model = save_model("llama-3", tmp_path)
    convert_config_to_transformers_4(tmp_path)
    assert_same_logits(model, tmp_path)


def test_sharded_safetensors(tmp_path):
    model = save_model("qwen2", tmp_path, shard_size="100kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same_logits(model, tmp_path)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files_load_and_stay_tied(zipped, shards, tmp_path):
    model = save_model("opt", tmp_path / "model")
    resave_as_bin(model.state_dict(), tmp_path / "model", zipped=zipped, shards=shards)
    assert_same_logits(model, tmp_path / "model")

    compress(tmp_path / "model", tmp_path / "study.h5", "--method", "magnitude", *SMALL_RUN)
    exported = load_model(export_dense(tmp_path / "study.h5", tmp_path / "out"))
    assert exported.lm_head.weight is exported.get_input_embeddings().weight
    assert torch.equal(exported.lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("protocol", [2, 4])
def test_pth_file_of_parameters_and_views(protocol, tmp_path):
    model = save_model("llama-2", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    state = {
        name: torch.stack([tensor.t(), tensor.t()])[1].t() if tensor.dim() == 2 else torch.nn.Parameter(tensor)
        for name, tensor in model.state_dict().items()
    }
    torch.save(state, tmp_path / "weights.pth", pickle_protocol=protocol)
    assert_same_logits(model, tmp_path / "weights.pth")


@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("opt", torch.float16, ["--sparsity", "0.5"]),
        ("opt-350m", torch.float32, ["--method", "gptq", "--bits", "3"]),
        ("gpt2", torch.float32, ["--sparsity", "2:4", "--bits", "4"]),
        ("llama-2", torch.float32, ["--method", "wanda", "--sparsity", "4:8"]),
        ("llama-3", torch.bfloat16, ["--method", "gptq", "--symmetric", "--group-size", "row"]),
        ("mistral", torch.float32, ["--method", "rtn", "--bits", "2", "--group-size", "16"]),
        ("qwen2", torch.float32, ["--method", "magnitude", "--sparsity", "70%"]),
        ("qwen3", torch.float32, ["--sparsity", "0.3", "--bits", "8"]),
    ],
)
def test_export_perplexity_matches_run(family, dtype, options, tmp_path):
    save_model(family, tmp_path / "model", dtype=dtype)
    run = compress(tmp_path / "model", tmp_path / "study.h5", *options, *SMALL_RUN)
    out = export_dense(tmp_path / "study.h5", tmp_path / "out")

    tolerance = 1e-4 if dtype == torch.float32 else 5e-3
    assert run["dense_perplexity"] == pytest.approx(
        compute_transformers_perplexity(tmp_path / "model", 48, 4), rel=tolerance
    )
    assert run["perplexity"] == pytest.approx(compute_transformers_perplexity(out, 48, 4), rel=tolerance)
    assert run["kl"] > 0

    model = load_model(out)
    for layer in run["layers"]:
        assert (model.get_parameter(layer["name"] + ".weight") == 0).double().mean() >= layer["sparsity"] - 1e-9
    with safe_open(out / "model.safetensors", "pt") as file:
        names = file.keys()
        assert {file.get_tensor(name).dtype for name in names} == {dtype}
    assert AutoTokenizer.from_pretrained(out).chat_template == CHAT_TEMPLATE
    assert (out / "generation_config.json").is_file()
