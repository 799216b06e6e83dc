"""Mixture-of-experts: usage statistics, expert removal, and experts that calibration never reaches."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from exported_runs import CALIBRATION, LENGTH, export_as, get_rejection_message, load_eval_sequences
from programs import TEXT, compress, load_model, run_cli_json
from test_gguf import assert_matches_espalier
from test_gguf import pytestmark as requires_llama_cpp
from test_recent_families import assert_exports_match_run
from tiny_models import MOE_FAMILIES, save_model


def compress_with(directory, *options, count=2, samples=4):
    eval_options = ["--eval", TEXT, "--length", LENGTH, "--eval-count", count]
    return compress(directory / "model", directory / "study.h5", *CALIBRATION[:-1], samples, *eval_options, *options)


def get_expert_layers(run, block, projection):
    return [layer for layer in run["layers"] if (layer["block"], layer["projection"]) == (block, projection)]


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_removed_experts_are_absent_from_every_export(family, tmp_path):
    save_model(family, tmp_path / "model")
    run = compress_with(tmp_path, "--expert-sparsity", "25%", "--bits", 4, "--symmetric")
    dense = assert_exports_match_run(tmp_path, run["perplexity"])
    config = json.loads((dense / "config.json").read_text())
    assert config.get("num_experts", config.get("num_local_experts")) == 6
    assert run["export_bytes"] == pytest.approx(
        sum(file.stat().st_size for file in (tmp_path / "packed").iterdir()), rel=0.01
    )

    experts = {layer["expert"]: layer for layer in run["layers"] if layer["block"] == 1 and layer["expert"] >= 0}
    ranking = sorted(experts.values(), key=lambda layer: layer["expert_saliency"])
    assert [layer["removed"] for layer in ranking] == [True] * 2 + [False] * 6


@requires_llama_cpp
@pytest.mark.parametrize("family", [family for family in MOE_FAMILIES if family != "qwen4-moe"])
def test_removed_experts_in_llama_cpp(family, tmp_path):
    save_model(family, tmp_path / "model")
    run = compress_with(tmp_path, "--expert-sparsity", 0.25, "--method", "magnitude", count=1)
    file, dense = export_as("gguf", tmp_path, "model.gguf"), export_as("dense", tmp_path)
    assert_matches_espalier(file, dense, run["perplexity"], tolerance=0.02)


def test_refined_offsets_removal(tmp_path):
    save_model("mixtral", tmp_path / "model")
    removed = compress_with(tmp_path, "--expert-sparsity", 0.5, "--method", "gptq", samples=32)
    assert all(layer["error"] == 0 for layer in removed["layers"])
    assert compress_with(tmp_path, "--expert-sparsity", 0.5, samples=32)["kl"] < removed["kl"]


@torch.no_grad()
def record_selections(model, sequences):
    """Returns each block's input to its experts, expert indices and weights."""
    selections = []
    for block in model.model.layers:
        block.mlp.experts.register_forward_pre_hook(lambda _, arguments: selections.append(arguments))
    model(sequences)
    return selections


@torch.no_grad()
def test_usage_and_router_change_match_transformers(tmp_path):
    model = save_model("mixtral", tmp_path / "model")
    sequences = load_eval_sequences(tmp_path / "model", 4)
    (tmp_path / "ids.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in sequences.tolist()))
    options = ["--calibration", tmp_path / "ids.jsonl", "--samples", 4, "--length", LENGTH, "--eval-count", 0]
    run = compress(tmp_path / "model", tmp_path / "study.h5", "--method", "rtn", "--expert-sparsity", 0.25, *options)

    inputs, indices, weights = record_selections(model, sequences)[1]
    experts = model.model.layers[1].mlp.experts
    for expert, layer in enumerate(get_expert_layers(run, 1, "experts.w2")):
        is_selected = indices == expert
        norms = experts.forward(inputs, indices, weights * is_selected).norm(dim=1)
        # Calibration may be in bfloat16.
        assert layer["expert_tokens"] == pytest.approx(is_selected.sum().item(), abs=5)
        assert layer["expert_saliency"] == pytest.approx(norms.mean().item(), rel=0.05)

    run = compress_with(tmp_path, "--method", "rtn", "--bits", 2)
    reference, compressed = (
        record_selections(load_model(directory), sequences[:1])
        for directory in (tmp_path / "model", export_as("dense", tmp_path))
    )
    is_kept = torch.stack(
        [(new[1][:, :, None] == old[1][:, None]).any(2) for old, new in zip(reference, compressed, strict=True)]
    )
    assert run["router_change"] == pytest.approx(1 - is_kept.double().mean().item(), abs=1e-3)


@pytest.mark.parametrize(
    "options", ["--bits 4", "--method gptq --bits 4", "--sparsity 0.3", "--method sparsegpt --sparsity 0.3"]
)
def test_unreached_expert_stays_close_to_its_weights(options, tmp_path):
    save_model("gpt-oss", tmp_path / "model")
    weights = load_file(tmp_path / "model/model.safetensors")
    weights["model.layers.0.mlp.router.bias"][3] = -1e4
    save_file(weights, tmp_path / "model/model.safetensors")
    run = compress_with(tmp_path, *options.split())
    assert get_expert_layers(run, 0, "experts.down_proj")[3]["expert_tokens"] == 0

    exported = load_file(export_as("dense", tmp_path) / "model.safetensors")
    for name in ["model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"]:
        assert 0 < (exported[name][3] - weights[name][3]).norm() < 0.4 * weights[name][3].norm()


def test_ablation_and_estimate(tmp_path):
    save_model("qwen3.5-moe", tmp_path / "model")
    compress_with(tmp_path, "--method", "rtn", "--bits", 2, "--layers", "*=skip", "--layers", "experts.*.up_proj=2bits")
    ablations = {entry["projection"]: entry for entry in run_cli_json("damage", tmp_path / "study.h5")["damage"]}
    assert ablations["experts.up_proj"]["kl_recovered"] == pytest.approx(ablations["experts.up_proj"]["kl"], rel=1e-3)
    assert ablations["experts.gate_proj"]["kl_recovered"] == 0

    sizes = [
        run_cli_json("estimate", tmp_path / "model", "--bits", 4, *options)["export_bytes"]
        for options in ([], ["--expert-sparsity", 0.5])
    ]
    assert sizes[1] < sizes[0]


@pytest.mark.parametrize(
    ("family", "fraction", "cause"),
    [
        ("llama-2", "0.25", "no experts"),
        ("mixtral", "0.01", "removes 0 of 8"),
        ("mixtral", "0.9", "leave the 2"),
        ("mixtral", "2:4", "a fraction"),
    ],
)
def test_invalid_expert_sparsity(family, fraction, cause, tmp_path):
    save_model(family, tmp_path / "model")
    assert cause in get_rejection_message(
        "compress", tmp_path / "model", "--project", tmp_path / "study.h5", "--expert-sparsity", fraction
    )


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        ("compressed-tensors", "--bits 4", "only symmetric"),
        ("compressed-tensors", "--bits 4 --symmetric --layers w2=8bits", "one quantization scheme for all experts"),
        ("gguf", "--bits 4 --symmetric --layers experts.1.w2=8bits", "one type for all experts"),
        ("gptq", "--bits 4 --symmetric", "does not support Mixtral"),
    ],
)
def test_export_rejects_what_its_loader_would_misread(format, options, cause, tmp_path):
    save_model("mixtral", tmp_path / "model")
    compress_with(tmp_path, "--method", "rtn", *options.split(), count=0)
    assert cause in get_rejection_message(
        "export", tmp_path / "study.h5", "--format", format, "--out", tmp_path / "out"
    )


def test_experts_and_attention_can_differ_in_bits(tmp_path):
    save_model("qwen3-moe", tmp_path / "model")
    run = compress_with(tmp_path, "--method", "rtn", "--target", "transformers", "--layers", "self_attn.*=8bits")
    assert_exports_match_run(tmp_path, run["perplexity"])
