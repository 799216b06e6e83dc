"""The whole product works for mixture-of-experts, hybrid and other recent families, on tiny random models."""

import pytest
import torch

from exported_runs import (
    CALIBRATION,
    LENGTH,
    compute_perplexity,
    compute_relative_error,
    create_evaluated_run,
    export_as,
    get_rejection_message,
    load_eval_sequences,
)
from programs import TEXT, compress, load_model, run_cli, run_cli_json, run_espalier_model
from test_gguf import assert_matches_espalier
from test_gguf import pytestmark as requires_llama_cpp
from tiny_models import RECENT_FAMILIES, YARN_ROPE, save_model, update_json

# Longer than one chunk of the delta rule, and with the token at which n-grams restart.
IDS = torch.randint(257, (70,), generator=torch.Generator().manual_seed(0)).index_fill(0, torch.tensor([9, 40]), 256)
GGUF_FAMILIES = [family for family in [*RECENT_FAMILIES, "gpt2"] if not family.startswith("qwen4")]


GGUF_CHANGES = {
    "gpt2": {"max_position_embeddings": 256},
    "ministral": {"sliding_window": 128},
    # Selects every expert: llama.cpp's 8-bit activations would change the selection of a few tokens.
    "gemma4-moe": {"top_k_experts": 8},
}


def assert_same_function(model, directory):
    """Compares the logits of a full pass and of incremental decoding, and the gradient at the first block's input."""
    blocks = next(
        module for name, module in model.get_decoder().named_modules() if name.split(".")[-1] in ("layers", "h")
    )
    inputs = []

    def isolate_input(_, arguments):
        inputs.append(arguments[0].detach().requires_grad_())
        return (inputs[-1], *arguments[1:])

    with blocks[0].register_forward_pre_hook(isolate_input):
        logits = model(IDS[None], use_cache=False).logits[0]
    (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(logits[:-1], IDS[1:]), inputs)

    actual = run_espalier_model(directory, IDS.tolist())
    torch.testing.assert_close(actual["logits"], logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(actual["decoded_logits"], logits, atol=1e-3, rtol=0)
    assert compute_relative_error(actual["gradient"], gradient[0]) < 1e-3


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *[(family, {}) for family in RECENT_FAMILIES],
        ("opt-350m", {}),
        ("qwen3-moe", {"norm_topk_prob": False, "mlp_only_layers": [0], "attention_bias": True}),
        ("qwen3.5", {"linear_key_head_dim": 16, "attention_bias": True}),
        ("gemma3", {"query_pre_attn_scalar": 100, "attention_bias": True}),
        ("gpt-oss", {"swiglu_limit": 0.5, "swiglu_alpha": 1.2, "rope_parameters": YARN_ROPE | {"truncate": False}}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
        ("phi3", {"original_max_position_embeddings": 100, "sliding_window": 9}),
        ("gpt-neox", {"use_parallel_residual": False, "attention_bias": False}),
        ("bloom", {"apply_residual_connection_post_layernorm": True}),
    ],
)
def test_logits_and_gradient(family, changes, tmp_path):
    assert_same_function(save_model(family, tmp_path, **changes), tmp_path)


@torch.no_grad()
def assert_exports_match_run(directory, perplexity):
    """Checks the dense, compressed-tensors and packed exports of directory/study.h5. Returns the dense one."""
    dense = export_as("dense", directory)
    sequences = load_eval_sequences(dense)
    logits = load_model(dense)(sequences).logits
    assert compute_perplexity(logits, sequences) == pytest.approx(perplexity, rel=1e-4)
    assert (
        compute_relative_error(load_model(export_as("compressed-tensors", directory))(sequences).logits, logits) < 1e-4
    )

    run_cli_json("export", export_as("packed", directory), "--format", "dense", "--out", directory / "unpacked")
    assert torch.equal(load_model(directory / "unpacked")(sequences).logits, logits)
    return dense


@pytest.mark.parametrize("family", RECENT_FAMILIES)
def test_refined_beats_rounding_and_exports_match(family, tmp_path):
    save_model(family, tmp_path / "model")
    # The calibration data is generated.
    options = ["--bits", 3, "--symmetric", "--samples", 32, "--length", LENGTH, "--eval", TEXT, "--eval-count", 2]
    rounded = compress(tmp_path / "model", tmp_path / "study.h5", "--method", "rtn", *options)
    refined = compress(tmp_path / "model", tmp_path / "study.h5", *options)
    assert refined["kl"] < rounded["kl"]
    assert_exports_match_run(tmp_path, refined["perplexity"])


@requires_llama_cpp
@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_gguf(family, tmp_path):
    save_model(family, tmp_path / "model", **GGUF_CHANGES.get(family, {}))
    options = ["--target", "llama.cpp", "--method", "gptq", "--bits", 8]
    perplexity = create_evaluated_run(tmp_path / "model", tmp_path, *options, count=1)
    assert_matches_espalier(export_as("gguf", tmp_path, "model.gguf"), export_as("dense", tmp_path), perplexity, 0.04)


def test_qwen4_rejects_sequences_that_its_indexer_would_shorten(tmp_path):
    save_model("qwen4", tmp_path / "model", indexer_budget=64)
    message = get_rejection_message(
        "compress", tmp_path / "model", "--project", tmp_path / "study.h5", *CALIBRATION, "--length", 65
    )
    assert "of 64" in message
    assert "indexer_budget" in message


def test_models_command_lists_every_family(tmp_path):
    families = run_cli_json("models")["families"]
    formats = {model_type: family["export_formats"] for family in families for model_type in family["model_types"]}
    assert {values["model_type"] for values in RECENT_FAMILIES.values()} | {"llama", "sam", "mistral3"} <= set(formats)
    assert formats["qwen4"] == ["dense", "compressed-tensors", "packed"]
    assert "gguf" in formats["gpt2"]
    assert "GraniteMoE" in run_cli("models").stdout

    save_model("llama-2", tmp_path)
    update_json(tmp_path / "config.json", model_type="mamba")
    assert "espalier-cli models" in get_rejection_message("evaluate", tmp_path)
